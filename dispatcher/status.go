package dispatcher

import (
	"errors"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/throttle"
	"muster/pb"
	"muster/store"
)

// A transaction of statuses takes no more once it has reached either of these.
const (
	maxStatusesPerTxn    = 2000
	maxStatusBytesPerTxn = 1 << 20
)

// commitLoop writes what the node says, in order, and grants its leases.
func (s *session) commitLoop(hello *pb.Hello) error {
	opening := true
	live := store.Set[string]{} // the allocs that have not ended, by the opening reports
	// leases stays nil until the node is ready, because until then its allocs
	// may be replaced as if it were silent.
	var leases <-chan *pb.Heartbeat

	for {
		var message *pb.AgentMessage
		select {
		case message = <-s.toCommit:
		case heartbeat := <-leases:
			if err := s.d.store.ConfirmLeadership(s.ctx); err != nil {
				return err
			}
			s.enqueueHeartbeat(heartbeat)
			continue
		case <-s.ctx.Done():
			return nil
		}

		switch m := message.Message.(type) {
		case *pb.AgentMessage_Goodbye:
			err := s.d.nodeEdits.Do(markAway(s.state.node, time.Now()))
			return errors.Join(errGoodbye, err)

		case *pb.AgentMessage_Condition:
			if err := s.d.nodeEdits.Do(updateCondition(s.state.node, m.Condition)); err != nil {
				return err
			}

		case *pb.AgentMessage_Report:
			if err := s.commitReport(m.Report); err != nil {
				return err
			}
			if !opening {
				continue
			}
			addLive(live, m.Report.Statuses)
			if m.Report.More {
				continue
			}
			if err := s.finishOpening(hello, live); err != nil {
				return err
			}
			opening = false
			live = nil
			leases = s.leases
			close(s.opened)
		}
	}
}

// addLive adds the allocs whose statuses say that they have not ended.
func addLive(live store.Set[string], statuses map[string]*pb.Status) {
	for id, status := range statuses {
		if !status.Ended() {
			live.Add(id)
		}
	}
}

// finishOpening commits what follows from the opening reports being complete:
// the end of what the node no longer has, and then that the node is ready.
func (s *session) finishOpening(hello *pb.Hello, live store.Set[string]) error {
	var ended []store.StatusReport
	s.d.store.View(func(state *store.State) { ended = state.EndedRemnants(s.state.node, live) })
	if len(ended) > 0 {
		if err := s.d.statuses.Do(ended...); err != nil {
			return err
		}
	}
	return s.d.nodeEdits.Do(markReady(s.state.node, hello, time.Now()))
}

// commitReport writes a report's statuses, and only then acknowledges it.
func (s *session) commitReport(report *pb.Report) error {
	// This comes first, since a status may lead to a placement at once.
	if busy := report.BusyPorts; len(busy) > 0 && len(busy) <= pb.DynamicPorts {
		s.d.store.Note(store.NoteBusyPorts(s.state.node, busy))
	}

	var reports []store.StatusReport
	for id, status := range report.Statuses {
		reports = append(reports, store.StatusReport{Node: s.state.node, Alloc: id, Status: status})
	}
	if err := s.d.statuses.Do(reports...); err != nil {
		return err
	}

	// All the sessions that shared the transaction have woken together.
	throttle.Yield()
	s.enqueue(&pb.LeaderMessage{Message: &pb.LeaderMessage_Committed{Committed: report.Number}})
	return nil
}

// commitStatuses writes the reports of several sessions, in as few transactions as they fit.
func (d *Dispatcher) commitStatuses(reports []store.StatusReport) error {
	d.hideSecrets(reports)
	for len(reports) > 0 {
		n, size := 0, 0
		for n < min(len(reports), maxStatusesPerTxn) && size < maxStatusBytesPerTxn {
			size += proto.Size(reports[n].Status)
			n++
		}
		if err := d.store.PutStatuses(reports[:n]); err != nil {
			return err
		}
		reports = reports[n:]
	}
	return nil
}
