package job

import (
	"slices"

	"muster/pb"
)

// This file decides where a service is advertised, and what its checks dial, when a
// document leaves that open. The spec stores the result, so a node has nothing to guess.

// autoAddressMode returns what "auto" means for a service that a task declares. A container in a network
// of the user's own is advertised at its address there, unless the service names another. So is
// an alloc on the private network, if the service's port is not one that its node publishes.
func autoAddressMode(g *pb.Group, svc *pb.Service, declaredBy *pb.Task) pb.AddressMode {
	isPublished := slices.ContainsFunc(g.Ports, func(p *pb.Port) bool { return p.Name == svc.Port })
	if g.OnPrivateNetwork() && !isPublished && svc.Address == "" {
		return pb.AddressMode_container
	}
	if declaredBy == nil || svc.Address != "" {
		return pb.AddressMode_host
	}
	ownAddress := driverOf(declaredBy).ownAddress
	if ownAddress == nil || !ownAddress(declaredBy.DriverConfig()) {
		return pb.AddressMode_host
	}
	return pb.AddressMode_container
}

// completeCheckAddress has a check with no address_mode of its own dial what its service advertises.
func (s scope) completeCheckAddress(svc *pb.Service, c *pb.Check) {
	if c.Type == pb.Check_script || s.isSet("address_mode") {
		return
	}
	c.AddressMode = svc.AddressMode
	c.Address = svc.Address
}

// reopenAddresses gives each address_mode that would otherwise be worked out to something else.
func (d Draft) reopenAddresses(path Path, g *pb.Group, svc *pb.Service) {
	if svc.AddressMode != autoAddressMode(g, svc, g.Task(svc.Task)) {
		d.Settings.Give(path.Field("address_mode"))
	}
	for i, c := range svc.Checks {
		if c.Type == pb.Check_script {
			continue
		}
		if c.AddressMode == svc.AddressMode && c.Address == svc.Address {
			c.AddressMode = pb.AddressMode_host
		} else {
			d.Settings.Give(path.Field("checks").Index(i).Field("address_mode"))
		}
		c.Address = ""
	}
}
