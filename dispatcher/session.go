package dispatcher

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/caller"
	"muster/internal/base/throttle"
	"muster/pb"
	"muster/store"
)

// session is one agent's stream. One goroutine receives, one sends, and the
// handler's own commits, so that a slow commit delays no heartbeat.
type session struct {
	*Dispatcher
	*link
	stream pb.Dispatcher_SessionServer
	ctx    context.Context

	reported chan struct{}          // closed when the opening reports are committed
	commits  chan *pb.AgentMessage  // what must be written, in order
	leases   chan *pb.Heartbeat     // to answer once a quorum vouches for this leader
	outbox   chan *pb.LeaderMessage // all but the set
}

var (
	errSuperseded = errors.New("the node has opened a newer session")
	errRemoved    = errors.New("the node has been removed from the cluster")
	errGoodbye    = errors.New("goodbye")
)

// Session implements pb.DispatcherServer.
func (d *Dispatcher) Session(stream pb.Dispatcher_SessionServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	who, hello := caller.Of(stream.Context()), first.GetHello()
	if hello.GetInfo().GetTimeout().AsDuration() <= 0 {
		return status.Error(codes.InvalidArgument, "a session begins with a hello that has the node's timeout")
	}
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	s := &session{
		Dispatcher: d, stream: stream, ctx: ctx,
		reported: make(chan struct{}), commits: make(chan *pb.AgentMessage, 4), leases: make(chan *pb.Heartbeat, 1),
		outbox: make(chan *pb.LeaderMessage, 16),
	}
	d.store.View(func(state *store.State) {
		if n := state.Node(who.Node); n != nil && n.Record.Id == who.NodeID {
			s.link = newLink(state, who.Node, hello, end)
		}
	})
	if s.link == nil {
		return status.Errorf(codes.PermissionDenied, "the cluster has no node %q with this certificate", who.Node)
	}

	defer context.AfterFunc(d.store.Term(), func() { s.end(store.ErrDeposed) })()
	defer d.register(s)()
	d.roster.attach(s.link, time.Now())
	defer d.roster.detach(s.link)
	// These two may be blocked in the stream, which only our return closes.
	go func() { s.end(s.receive()) }()
	go func() { s.end(s.send(hello.Info.Timeout.AsDuration())) }()
	s.end(s.commit(hello))

	if err := context.Cause(s.ctx); !errors.Is(err, errGoodbye) {
		return status.Error(codes.Unavailable, err.Error())
	}
	return nil
}

// register lets ReadLogs find the session, until the function that it returns is called.
func (d *Dispatcher) register(s *session) func() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.sessions[s.link] = s
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.sessions, s.link)
	}
}

func (s *session) receive() error {
	for {
		message, err := s.stream.Recv()
		if err != nil {
			return err
		}
		if lag := s.roster.hear(s.link, message.GetApplied(), time.Now()); lag > 0 {
			s.meter.Delivered(lag)
		}
		switch m := message.Message.(type) {
		case *pb.AgentMessage_Heartbeat:
			s.post(&pb.LeaderMessage{Message: &pb.LeaderMessage_Heartbeat{Heartbeat: &pb.Heartbeat{}}})
			if read := m.Heartbeat.GetTime(); read != nil {
				s.roster.readClock(s.link, read.AsTime(), time.Now())
			}
			if m.Heartbeat.GetLease() != 0 {
				select {
				case s.leases <- m.Heartbeat:
				default: // one is waiting, and the next will come
				}
			}
		case *pb.AgentMessage_Report, *pb.AgentMessage_Condition, *pb.AgentMessage_Goodbye:
			select {
			case s.commits <- message:
			case <-s.ctx.Done():
			}
		}
	}
}

func (s *session) post(message *pb.LeaderMessage) {
	select {
	case s.outbox <- message:
	case <-s.ctx.Done():
	}
}

// commit writes what the node says, and acknowledges it only after that.
func (s *session) commit(hello *pb.Hello) (err error) {
	// No lease comes before the node is ready: until then its allocs may be replaced as if it were silent.
	var leases <-chan *pb.Heartbeat
	live := store.Set[string]{} // by the opening reports
	for opening := true; err == nil; {
		var message *pb.AgentMessage
		select {
		case message = <-s.commits:
		case beat := <-leases:
			if err = s.store.Confirm(s.ctx); err == nil {
				s.post(&pb.LeaderMessage{Message: &pb.LeaderMessage_Heartbeat{Heartbeat: beat}})
			}
			continue
		case <-s.ctx.Done():
			return nil
		}
		switch m := message.Message.(type) {
		case *pb.AgentMessage_Goodbye:
			return errors.Join(errGoodbye, s.nodeEdits.Do(grantLeave(s.node, time.Now())))
		case *pb.AgentMessage_Condition:
			err = s.nodeEdits.Do(nodeEdit{s.node, func(record *pb.NodeRecord) string { return setCondition(record, m.Condition) }})
		case *pb.AgentMessage_Report:
			if opening {
				addLive(live, m.Report.Statuses)
			}
			if err = s.commitReport(m.Report); err == nil && opening && !m.Report.More {
				if err = s.finishOpening(hello, live); err == nil {
					opening, leases, live = false, s.leases, nil
					close(s.reported)
				}
			}
		}
	}
	return err
}

func addLive(live store.Set[string], statuses map[string]*pb.Status) {
	for id, status := range statuses {
		if !status.Ended() {
			live.Add(id)
		}
	}
}

// finishOpening commits what follows from the opening reports being complete.
func (s *session) finishOpening(hello *pb.Hello, live store.Set[string]) error {
	var ended []store.Report
	s.store.View(func(state *store.State) { ended = state.Vanished(s.node, live) })
	if len(ended) > 0 {
		if err := s.statuses.Do(ended...); err != nil {
			return err
		}
	}
	return s.nodeEdits.Do(admit(s.node, hello, time.Now()))
}

func (s *session) commitReport(report *pb.Report) error {
	var reports []store.Report
	for id, status := range report.Statuses {
		reports = append(reports, store.Report{Node: s.node, Alloc: id, Status: status})
	}
	err := s.statuses.Do(reports...)
	if err == nil {
		throttle.Queue()
		s.post(&pb.LeaderMessage{Message: &pb.LeaderMessage_Committed{Committed: report.Number}})
	}
	return err
}

const statusesPerTxn = 2000

// commitStatuses writes the reports of several sessions, in as few transactions as they fit.
func (d *Dispatcher) commitStatuses(reports []store.Report) error {
	const bytesPerTxn = 1 << 20
	for len(reports) > 0 {
		n := 0
		for size := 0; n < min(len(reports), statusesPerTxn) && size < bytesPerTxn; n++ {
			size += proto.Size(reports[n].Status)
		}
		if err := d.store.PutStatuses(reports[:n]); err != nil {
			return err
		}
		reports = reports[n:]
	}
	return nil
}

// send holds the set back until the node has reported, so that it is given
// work only once the leader knows what it has.
func (s *session) send(timeout time.Duration) error {
	var stale, lulled <-chan struct{}
	var rested <-chan time.Time
	for reported := s.reported; ; {
		select {
		case message := <-s.outbox:
			if err := s.stream.Send(message); err != nil {
				return err
			}
			continue
		case <-reported:
		case <-stale:
		case <-rested:
		case <-lulled:
		case <-s.ctx.Done():
			return nil
		}
		rest, err := s.sync()
		if err != nil {
			return err
		}
		if reported, stale, rested, lulled = nil, s.stale, nil, nil; rest > 0 {
			stale, rested, lulled = nil, time.After(min(rest, timeout/4)), s.pace.nextLull()
		}
	}
}

// sync sends what the node lacks, and returns how long to wait before the next time.
func (s *session) sync() (rest time.Duration, err error) {
	throttle.Queue()
	var updates []*pb.SetUpdate
	s.store.View(func(state *store.State) { updates = s.roster.sync(s.link, state, time.Now()) })
	for _, update := range updates {
		if err := s.stream.Send(&pb.LeaderMessage{Message: &pb.LeaderMessage_Update{Update: update}}); err != nil {
			return 0, err
		}
		rest = s.pace.charge(time.Now())
	}
	return rest, nil
}
