package store

import "muster/pb"

// A Note is something that only the leader knows and that is never stored. Notes
// are how the dispatcher and the reconciler tell each other through the State.
type Note func(*State, *Delta)

// NoteOnline says whether nodes have a live session.
func NoteOnline(online bool, nodes ...string) Note {
	return func(s *State, d *Delta) {
		for _, name := range nodes {
			s.setOnline(name, online, d)
		}
	}
}

// NoteUnacknowledged says that allocs were not acknowledged in time. Their nodes go
// offline with that, or the work would go straight back to them.
func NoteUnacknowledged(ids ...string) Note {
	return func(s *State, d *Delta) {
		for _, id := range ids {
			a := s.Alloc(id)
			if a == nil || a.Status != nil {
				continue
			}
			a.Unacknowledged = true
			s.setOnline(a.Placed.Node, false, d)
			d.markSlot(a.Job.Key, a.Slot())
		}
	}
}

// NoteBusyPorts says which dynamic ports are in use on a node. They are in order.
func NoteBusyPorts(node string, ports []uint32) Note {
	return func(s *State, _ *Delta) {
		if n := s.Node(node); n != nil {
			n.BusyPorts = ports
		}
	}
}

// NoteWaiting says why a job's slots have no alloc.
func NoteWaiting(key JobKey, waiting []*pb.Waiting) Note {
	return func(s *State, _ *Delta) {
		if j := s.Job(key); j != nil {
			j.Waiting = waiting
			s.nextGeneration(j)
		}
	}
}

func (s *State) setOnline(node string, online bool, d *Delta) {
	if n := s.Node(node); n != nil && n.Online != online {
		n.Online = online
		d.markNode(node)
	}
}

// forgetNotes drops all that only the last leader knew.
func (s *State) forgetNotes() {
	for _, n := range s.nodes {
		n.Online = false
		n.BusyPorts = nil
		for _, a := range n.Assigned {
			a.Unacknowledged = false
		}
	}
	for _, j := range s.jobs {
		j.Waiting = nil
	}
	s.pulls = newPullIndex()
	clear(s.hosts.troubles)
}
