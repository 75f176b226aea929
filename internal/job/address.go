package job

import (
	"cmp"

	"muster/pb"
)

// This file decides where a service is advertised, and what its checks dial, when a
// document leaves that open. The spec stores the result, so a node has nothing to guess.

// autoAddressMode returns what "auto" means for a service that a task declares. A container in a network of the
// user's own is advertised at its address there, unless the service names another. So is an alloc
// that can only be on the private network, or is behind the ingress, if the service's port is not one that its node publishes.
func autoAddressMode(g *pb.Group, svc *pb.Service, declaredBy *pb.Task) pb.AddressMode {
	if (g.NeedsPrivateNetwork() || len(svc.Ingress) > 0) && g.HasOwnPort(svc.Port) && svc.Address == "" {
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

// autoCheckMode returns what a check with no address_mode of its own dials. That is what
// its service advertises, unless the port is one that a bridge group does not publish.
func autoCheckMode(g *pb.Group, svc *pb.Service, port string) pb.AddressMode {
	task := g.Task(svc.Task)
	if g.HasOwnPort(port) && svc.Address == "" && task.JoinsGroupNetwork() {
		return pb.AddressMode_container
	}
	return svc.AddressMode
}

func (s scope) completeCheckAddress(g *pb.Group, svc *pb.Service, c *pb.Check) {
	if c.Type == pb.Check_script || s.isSet("address_mode") {
		return
	}
	c.AddressMode = autoCheckMode(g, svc, c.Port)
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
		if c.AddressMode == autoCheckMode(g, svc, cmp.Or(c.Port, svc.Port)) && c.Address == svc.Address {
			c.AddressMode = pb.AddressMode_host
		} else {
			d.Settings.Give(path.Field("checks").Index(i).Field("address_mode"))
		}
		c.Address = ""
	}
}
