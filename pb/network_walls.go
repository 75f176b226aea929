package pb

import "slices"

// This file says who may connect to whom on the private network.

// Resident returns an alloc of the group as the private network sees it, but for its address.
func (g *Group) Resident(namespace, job string, placed *Placed) *Resident {
	return &Resident{Namespace: namespace, Job: job, Group: g.Name, Peers: g.Network.GetPeers(), Openings: g.Openings(placed)}
}

// Resident returns the instance's alloc as far as it is reached through the instance's service.
func (i *Instance) Resident() *Resident {
	return &Resident{
		Address:   i.PrivateAddress,
		Namespace: i.Namespace,
		Job:       i.Job,
		Group:     i.Group,
		Peers:     i.Peers,
		Openings:  []*Opening{{Port: i.PrivatePort, Namespaces: i.OpenTo}},
	}
}

// PortsOpenTo returns the ports of the alloc that another may connect to. Zero stands for every one.
func (r *Resident) PortsOpenTo(from *Resident) []uint32 {
	isNeighbour := r.Namespace == from.Namespace
	mayCall := len(from.Peers) == 0 || (isNeighbour && from.names(r))
	if !mayCall {
		return nil
	}
	if isNeighbour && (len(r.Peers) == 0 || r.names(from)) {
		return []uint32{0}
	}

	var ports []uint32
	for _, opening := range r.Openings {
		if slices.Contains(opening.Namespaces, from.Namespace) {
			ports = append(ports, opening.Port)
		}
	}
	return ports
}

// Admits reports whether another alloc may connect to some port of this one.
func (r *Resident) Admits(from *Resident) bool { return len(r.PortsOpenTo(from)) > 0 }

// names reports whether an alloc of the same namespace is of this one's group, or of one of its peers.
func (r *Resident) names(other *Resident) bool {
	if other.Job == r.Job && (other.Group == r.Group || slices.Contains(r.Peers, other.Group)) {
		return true
	}
	return slices.Contains(r.Peers, other.Job+"/"+other.Group) || slices.Contains(r.Peers, other.Job+"/*")
}
