package dispatcher

import (
	"muster/store"
)

// This file checks that data is left behind only by a command that says so.
// The story's job "db" has a volume, in most of its versions.

// disk is where a slot's data really is.
type disk struct {
	node string
	// abandoned says that a person has given it up, after the store's revision was since.
	abandoned bool
	since     int64
}

// abandon gives up the data that matches.
func (s *sim) abandon(matches func(index uint32, d *disk) bool) {
	for index, d := range s.disks {
		if matches(index, d) {
			d.abandoned, d.since = true, s.Revision
		}
	}
}

// checkDisk is called as a process starts.
func (s *sim) checkDisk(on *simAgent, c *simCopy) {
	if c.spec.Name != "db" || len(c.group().Volumes) == 0 {
		return
	}
	switch d := s.disks[c.Placed.Index]; {
	case d != nil && s.placedAt[c.Alloc] <= d.since: // it is from before the data was given up
	case d != nil && d.node != on.name && !d.abandoned:
		s.fail("%s starts on %s, and its data is on %s", c, on.name, d.node)
	case d != nil:
		d.node, d.abandoned = on.name, false
	default:
		s.disks[c.Placed.Index] = &disk{node: on.name}
	}
}

// checkHomes follows every write.
func (s *sim) checkHomes() {
	for index, d := range s.disks {
		if s.Node(d.node) == nil && !d.abandoned {
			s.fail("%s has been removed with the data of db[%d]", d.node, index)
		}
	}
	job := s.Job(keyOf("db"))
	if job == nil {
		return
	}
	for id, slot := range job.Slots {
		for _, a := range slot.Allocs {
			s.checkHome(a, s.disks[id.Index])
		}
	}
}

func (s *sim) checkHome(a *store.Alloc, d *disk) {
	if _, seen := s.placedAt[a.ID]; seen {
		return
	}
	s.placedAt[a.ID] = s.Revision
	if d != nil && !d.abandoned && len(a.Group().Volumes) > 0 && a.Placed.Node != d.node {
		s.fail("%s is placed away from its data, which is on %s", nameOf(a), d.node)
	}
}
