package dispatcher

import "muster/store"

// This file checks that data is left behind only by a command that says so. The
// job "db" has a volume in most of its versions.

// slotData says where the data of one slot of "db" really is.
type slotData struct {
	node        string
	abandoned   bool  // a user has given it up, and the slot has not started since
	abandonedAt int64 // the store's revision when it was last given up
}

// observeAbandoned records that a user has given up the data that matches.
func (s *sim) observeAbandoned(matches func(index uint32, data *slotData) bool) {
	for index, data := range s.observed.dbData {
		if matches(index, data) {
			data.abandoned = true
			data.abandonedAt = s.store.Revision
		}
	}
}

func (s *sim) observeSlotAbandoned(index uint32) {
	s.observeAbandoned(func(i uint32, _ *slotData) bool { return i == index })
}

// checkStartsWithData checks that a process of "db" starts where its data is.
func (s *sim) checkStartsWithData(on *simAgent, alloc *simAlloc) {
	if alloc.spec.Name != "db" || len(alloc.group().Volumes) == 0 {
		return
	}
	data := s.observed.dbData[alloc.Placed.Index]
	switch {
	case data == nil:
		s.observed.dbData[alloc.Placed.Index] = &slotData{node: on.name}
	case s.observed.placedAt[alloc.Alloc] <= data.abandonedAt:
		// The alloc was placed before the data was given up.
	case data.node != on.name && !data.abandoned:
		s.fatalf("%s starts on %s, and its data is on %s", alloc, on.name, data.node)
	default:
		data.node = on.name
		data.abandoned = false
	}
}

// checkHomes checks that no node is removed with data that is still wanted, and
// that no alloc is placed away from such data.
func (s *sim) checkHomes() {
	for index, data := range s.observed.dbData {
		if s.store.Node(data.node) == nil && !data.abandoned {
			s.fatalf("%s has been removed with the data of db[%d]", data.node, index)
		}
	}

	job := s.job("db")
	if job == nil {
		return
	}
	for id, slot := range job.Slots {
		for _, a := range slot.Allocs {
			s.checkPlacedWithData(a, s.observed.dbData[id.Index])
		}
	}
}

// checkPlacedWithData checks an alloc the first time that it is seen.
func (s *sim) checkPlacedWithData(a *store.Alloc, data *slotData) {
	if _, seen := s.observed.placedAt[a.ID]; seen {
		return
	}
	s.observed.placedAt[a.ID] = s.store.Revision

	needsData := data != nil && !data.abandoned && len(a.Group().Volumes) > 0
	if needsData && a.Placed.Node != data.node {
		s.fatalf("%s is placed away from its data, which is on %s", describeAlloc(a), data.node)
	}
}
