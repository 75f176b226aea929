package nodeagent

import (
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/hostport"
	"muster/pb"
)

// This file holds the statuses on their way from the runners to the session.

// maxReportBytes is the size past which the statuses that are left wait for the next report.
const maxReportBytes = 256 << 10

// setStatus takes an alloc's new status from its runner.
func (s *allocSet) setStatus(id string, status *pb.Status) {
	s.mu.Lock()
	defer s.mu.Unlock()

	entry := s.allocs[id]
	entry.status = status
	if status.Ended() {
		entry.runner = nil
	}
	if status.Ended() || entry.needsLink() {
		loop.Notify(s.collectable)
	}
	s.queueStatus(id, status)
}

// queueStatus does nothing between sessions, since each begins with every status. The caller holds s.mu.
func (s *allocSet) queueStatus(id string, status *pb.Status) {
	if s.unsent != nil {
		s.unsent[id] = status
		loop.Notify(s.hasUnsent)
	}
}

// openOutbox queues every status that the leader may lack, which is how a report is
// resent until it has been committed. It returns the ids of all the allocs that the node holds.
func (s *allocSet) openOutbox() (held []string) {
	s.mu.Lock()
	defer s.mu.Unlock()

	s.unsent = map[string]*pb.Status{}
	for id, entry := range s.allocs {
		// The leader needs no more news of an alloc that has ended and that it has let go of.
		settled := entry.runner == nil && entry.held.Released
		if entry.status != nil && !settled {
			s.unsent[id] = entry.status
		}
		held = append(held, id)
	}
	return held
}

func (s *allocSet) closeOutbox() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unsent = nil
}

// takeUnsent returns as many statuses as fit in a report, and whether more are waiting.
func (s *allocSet) takeUnsent() (statuses map[string]*pb.Status, more bool) {
	s.mu.Lock()
	defer s.mu.Unlock()

	statuses = map[string]*pb.Status{}
	size := 0
	for id, status := range s.unsent {
		if size > maxReportBytes {
			return statuses, true
		}
		statuses[id] = status
		size += len(id) + proto.Size(status)
		delete(s.unsent, id)
	}
	return statuses, false
}

// busyPortsFor returns the dynamic ports that are in use, if one of the statuses has the leader choose a port again.
func busyPortsFor(statuses map[string]*pb.Status) []uint32 {
	for _, status := range statuses {
		if status.Declined() {
			return hostport.InUse(pb.FirstDynamicPort, pb.LastDynamicPort)
		}
	}
	return nil
}
