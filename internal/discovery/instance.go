package discovery

import (
	"cmp"
	"fmt"
	"slices"

	"muster/pb"
	"muster/store"
)

// Offers returns the services that an alloc offers. It offers none from the
// moment at which it is told to stop, or its node falls silent.
func Offers(a *store.Alloc) []*pb.Offer {
	if len(a.Status.GetServices()) == 0 || !a.Wanted() || a.State() != pb.Alloc_running {
		return nil
	}
	return a.Status.Services
}

// instancesOf returns an instance for each service that an alloc offers.
func instancesOf(state *store.State, a *store.Alloc) []*pb.Instance {
	offers := Offers(a)
	node := state.Node(a.Placed.Node)
	if len(offers) == 0 || node == nil {
		return nil
	}

	// The offers index the services of the version that the node reports,
	// because it may not have heard yet that the alloc has moved to another.
	reported := a.Job.Versions[a.Status.Version].GetSpec().Group(a.Placed.Group)
	group := cmp.Or(reported, a.Group())
	services := group.GetServices()
	canary := a.Placed.Purpose == pb.Placed_canary && a.Placed.Change > a.Job.Record.GetPromoted()

	var instances []*pb.Instance
	for _, offer := range offers {
		if int(offer.Index) >= len(services) {
			continue
		}
		declared := services[offer.Index]
		service := cmp.Or(offer.Resolved, declared)
		cause := failingCheck(declared, a.Status)
		instance := &pb.Instance{
			Id:         pb.InstanceID(a.ID, offer.Index),
			Name:       service.Name,
			Namespace:  a.Job.Key.Namespace,
			Job:        a.Job.Key.Name,
			Alloc:      a.ID,
			NodeName:   node.Name,
			NodeId:     node.Record.Id,
			Datacenter: node.Record.Info.GetDatacenter(),
			Address:    offer.Address,
			Port:       offer.Port,
			Tags:       service.Tags,
			Meta:       service.Meta,
			Weight:     max(1, service.Weight),
			Healthy:    cause == "",
			Cause:      cause,
			Ingress:    declared.Ingress,
			Canary:     canary,
		}
		addPrivateFields(instance, state.PrivateAddress(a), a.Placed, group, int(offer.Index))
		if canary && len(service.CanaryTags) > 0 {
			instance.Tags = service.CanaryTags
		}
		if canary && len(service.CanaryMeta) > 0 {
			instance.Meta = service.CanaryMeta
		}
		instances = append(instances, instance)
	}
	return instances
}

// addPrivateFields says how the private network reaches an instance of the group's service at an index. address is its alloc's, or empty.
func addPrivateFields(instance *pb.Instance, address string, placed *pb.Placed, group *pb.Group, index int) {
	service := group.Services[index]
	instance.Group = group.Name
	instance.Index = placed.Index
	// An address on a container engine's network means nothing on another node. Nor does a port there that is not published.
	isAtNode := service.AddressMode == pb.AddressMode_host && !group.HasOwnPort(service.Port)
	instance.Unpublished = service.AddressMode == pb.AddressMode_host && !isAtNode
	if address != "" || isAtNode {
		instance.PrivatePort = group.InnerPort(service.Port, placed)
	}
	if address != "" {
		instance.PrivateAddress = address
		instance.OpenTo = service.OpenTo
		instance.Peers = group.Network.GetPeers()
		instance.ClusterPorts = group.ClusterPortsOf(index)
	}
}

// failingCheck describes the first of a service's checks that does not pass.
// It returns "" if they all pass.
func failingCheck(service *pb.Service, status *pb.Status) string {
	for _, check := range service.Checks {
		passes := func(c *pb.CheckStatus) bool { return c.Name == check.Name && c.Passing }
		if !slices.ContainsFunc(status.Checks, passes) {
			return fmt.Sprintf("check %q does not pass", check.Name)
		}
	}
	return ""
}
