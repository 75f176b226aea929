package store

import (
	"net/netip"
	"slices"

	"muster/pb"
)

// Node is a node's record with what runs on it.
type Node struct {
	Name   string
	Record *pb.NodeRecord
	// Online says that the node has a live session. Only the leader knows, and
	// it is never stored.
	Online bool
	// BusyPorts lists, in order, the dynamic ports that the node has last said are in use,
	// by any program. It may be out of date. Only the leader knows, and it is never stored.
	BusyPorts []uint32
	// Assigned is the node's assignment set, by id.
	Assigned map[string]*Alloc
	// Used sums the wanted allocs and the orphans. One that was told to stop is not
	// counted, because the agent holds a newcomer back until the room is really free.
	Used Usage
	// SizeClasses counts the wanted allocs, so that what could be evicted is known
	// without looking at them.
	SizeClasses map[SizeClass]int
	// PrivateAllocs counts the wanted allocs that are on the private network.
	PrivateAllocs int
	Events        []Event

	revision int64          // at which Record was written
	routes   []netip.Prefix // those of Record, as parsed
	movable  int            // assigned allocs that are not of system jobs
	// ports holds the wanted allocs by port. A port has several if they are on
	// different addresses, or while the mirror is loaded.
	ports map[uint32][]*Alloc

	// newest is the assigned alloc that changed last, and heads the list of them all.
	newest    *Alloc
	changeSeq uint64 // counts the changes to assigned allocs
}

// Usage is an amount of what a node has to give.
type Usage struct {
	CPU    int64 // MHz
	Memory int64 // MiB
	Disk   int64 // MiB
	Cores  int64
}

// SizeClass is all that matters of an alloc when one is chosen to be evicted.
type SizeClass struct {
	Priority int
	Usage
}

// Plus returns u with n times v added.
func (u Usage) Plus(n int64, v Usage) Usage {
	return Usage{
		CPU:    u.CPU + n*v.CPU,
		Memory: u.Memory + n*v.Memory,
		Disk:   u.Disk + n*v.Disk,
		Cores:  u.Cores + n*v.Cores,
	}
}

// UsageOf returns what a placement takes from its node.
func UsageOf(p *pb.Placed) Usage {
	return Usage{CPU: int64(p.Cpu), Memory: int64(p.Memory), Disk: int64(p.Disk), Cores: int64(len(p.Cores))}
}

func (n *Node) exists() bool { return n.Record != nil }

// Capacity returns what the node has with nothing on it.
func (n *Node) Capacity() Usage {
	info := n.Record.GetInfo()
	return Usage{
		CPU:    int64(info.GetCapacity().GetCpu()),
		Memory: int64(info.GetCapacity().GetMemory()),
		Disk:   int64(info.GetDisk()),
		Cores:  int64(len(info.GetCores())),
	}
}

// Free returns the capacity that wanted allocs leave.
func (n *Node) Free() Usage { return n.Capacity().Plus(-1, n.Used) }

// Ready reports whether the leader has heard from the node within its timeout.
func (n *Node) Ready() bool { return n.Record.State == pb.NodeRecord_ready }

// Stalled reports whether the node is ready, and has said that its disk does not answer. It may be offline for that alone.
func (n *Node) Stalled() bool {
	return n.Ready() && n.Record.AwayUntil == nil && n.Record.DiskPressure == pb.DiskStalled
}

// HasInfo reports whether the node has said what it offers. One that has only just joined has not.
func (n *Node) HasInfo() bool { return n.Record.Info.GetTimeout() != nil }

// PortHolders returns the node's wanted allocs that hold the port.
func (n *Node) PortHolders(port uint32) []*Alloc { return n.ports[port] }

// PortsHeld returns how many ports the node's wanted allocs hold.
func (n *Node) PortsHeld() int { return len(n.ports) }

// Drained reports whether the node is set to drain, and all but its system jobs have left.
func (n *Node) Drained() bool { return n.Record.Drain != nil && n.movable == 0 }

// closedToWork reports whether a person has cordoned or drained the node.
func (n *Node) closedToWork() bool { return n.Record.Drain != nil || n.Record.Cordoned }

// countAssigned adds an alloc to the node's set (sign = +1) or takes it out (sign = -1).
func (n *Node) countAssigned(a *Alloc, sign int) {
	if sign > 0 {
		n.addAssigned(a)
	} else {
		n.removeAssigned(a)
	}
	if !a.IsSystem() {
		n.movable += sign
	}
}

func (n *Node) addAssigned(a *Alloc) {
	n.Assigned[a.ID] = a
	n.changeSeq++
	a.changeSeq = n.changeSeq

	a.older = n.newest
	if a.older != nil {
		a.older.newer = a
	}
	n.newest = a
}

func (n *Node) removeAssigned(a *Alloc) {
	delete(n.Assigned, a.ID)
	if a.older != nil {
		a.older.newer = a.newer
	}
	if a.newer != nil {
		a.newer.older = a.older
	} else {
		n.newest = a.older
	}
	a.older, a.newer = nil, nil
}

// countWanted adds an alloc's room and ports to the node's (sign = +1) or takes them out (sign = -1).
func (n *Node) countWanted(a *Alloc, sign int) {
	n.Used = n.Used.Plus(int64(sign), a.Usage())
	addCount(n.SizeClasses, a.SizeClass(), sign)
	if a.Placed.PrivateNetwork {
		n.PrivateAllocs += sign
	}
	for _, port := range a.Placed.Ports {
		if sign > 0 {
			n.ports[port] = append(n.ports[port], a)
			continue
		}
		n.ports[port] = slices.DeleteFunc(n.ports[port], func(holder *Alloc) bool { return holder == a })
		if len(n.ports[port]) == 0 {
			delete(n.ports, port)
		}
	}
}
