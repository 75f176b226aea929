package dispatcher

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/base/throttle"
	"muster/pb"
	"muster/store"
)

// These are among the reasons for which a session ends.
var (
	errSuperseded = errors.New("the node has opened a newer session")
	errRemoved    = errors.New("the node has been removed from the cluster")
	errGoodbye    = errors.New("goodbye")
)

// session is one agent's stream. Its three goroutines run receiveLoop, sendLoop
// and commitLoop, and talk through the channels here.
type session struct {
	d      *Dispatcher
	state  *sessionState
	stream pb.Dispatcher_SessionServer
	ctx    context.Context // ended by state.end, with the reason as its cause

	opened   chan struct{}          // closed when the opening reports are committed
	toCommit chan *pb.AgentMessage  // the messages that must be written, in order
	leases   chan *pb.Heartbeat     // a heartbeat to answer once a quorum confirms this leadership
	outbox   chan *pb.LeaderMessage // everything to send, apart from updates of the set

	hasNetwork  bool
	sentNetwork *pb.NetworkSettings // owned by sendLoop
}

// Session implements pb.DispatcherServer.
func (d *Dispatcher) Session(stream pb.Dispatcher_SessionServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	hello := first.GetHello()
	timeout := hello.GetInfo().GetTimeout().AsDuration()
	if timeout <= 0 {
		return status.Error(codes.InvalidArgument, "a session begins with a hello that has the node's timeout")
	}

	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	s := &session{
		d:          d,
		stream:     stream,
		ctx:        ctx,
		opened:     make(chan struct{}),
		toCommit:   make(chan *pb.AgentMessage, 4),
		leases:     make(chan *pb.Heartbeat, 1),
		outbox:     make(chan *pb.LeaderMessage, 16),
		hasNetwork: hello.Info.HasPrivateNetwork(),
	}
	who := caller.Of(ctx)
	d.store.View(func(state *store.State) {
		if isEnrolled(state, who) {
			s.state = newSessionState(state, who.Node, hello, end)
		}
	})
	if s.state == nil {
		return status.Errorf(codes.PermissionDenied, "the cluster has no node %q with this certificate", who.Node)
	}

	stop := context.AfterFunc(d.store.Context(), func() { end(store.ErrDeposed) })
	defer stop()
	d.addSession(s)
	defer d.removeSession(s)
	d.tracker.attach(s.state, time.Now())
	defer d.tracker.detach(s.state)

	// These two may be blocked in the stream, which closes only when this
	// function returns. So it cannot wait for them.
	go func() { end(s.receiveLoop()) }()
	go func() { end(s.sendLoop(timeout)) }()
	end(s.commitLoop(hello))

	cause := context.Cause(ctx)
	if errors.Is(cause, errGoodbye) {
		return nil
	}
	return status.Error(codes.Unavailable, cause.Error())
}

// isEnrolled reports whether the cluster has the calling node. The id is compared
// too, because the name of a node that was removed can be given to another.
func isEnrolled(state *store.State, who caller.Caller) bool {
	node := state.Node(who.Node)
	return node != nil && node.Record.Id == who.NodeID
}

func (d *Dispatcher) addSession(s *session) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.sessions[s.state] = s
}

func (d *Dispatcher) removeSession(s *session) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.sessions, s.state)
}

// sessionOf returns a node's current session, or nil.
func (d *Dispatcher) sessionOf(node string) *session {
	current := d.tracker.currentSession(node)
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.sessions[current]
}

// receiveLoop handles what needs no write, and passes the rest to commitLoop.
func (s *session) receiveLoop() error {
	for {
		message, err := s.stream.Recv()
		if err != nil {
			return err
		}
		lag := s.d.tracker.recordMessage(s.state, message.GetApplied(), time.Now())
		if lag > 0 {
			s.d.metrics.ObserveDelivery(lag)
		}

		switch m := message.Message.(type) {
		case *pb.AgentMessage_Heartbeat:
			s.handleHeartbeat(m.Heartbeat)
		case *pb.AgentMessage_PullStatus:
			s.notePull(m.PullStatus)
		case *pb.AgentMessage_Report, *pb.AgentMessage_Condition, *pb.AgentMessage_Goodbye:
			select {
			case s.toCommit <- message:
			case <-s.ctx.Done():
			}
		}
	}
}

// handleHeartbeat answers a heartbeat at once, with no lease. If it asks for
// one, commitLoop sends a second answer that grants it.
func (s *session) handleHeartbeat(heartbeat *pb.Heartbeat) {
	s.enqueueHeartbeat(&pb.Heartbeat{})
	if sent := heartbeat.GetTime(); sent != nil {
		s.d.tracker.recordClock(s.state.node, sent.AsTime(), time.Now())
	}
	if report := heartbeat.GetUsage(); report != nil {
		s.d.UsageTable.Put(s.state.node, report, time.Now())
	}
	if heartbeat.GetLease() == 0 {
		return
	}
	select {
	case s.leases <- heartbeat:
	default: // One request is waiting already, and the node will ask again.
	}
}

// enqueue hands a message to sendLoop, or drops it if the session ends first.
func (s *session) enqueue(message *pb.LeaderMessage) {
	select {
	case s.outbox <- message:
	case <-s.ctx.Done():
	}
}

func (s *session) enqueueHeartbeat(heartbeat *pb.Heartbeat) {
	s.enqueue(&pb.LeaderMessage{Message: &pb.LeaderMessage_Heartbeat{Heartbeat: heartbeat}})
}

// sendLoop sends the outbox and the updates of the set. It holds the set back
// until the opening reports are committed, so that the node is given work only
// once the leader knows what it has.
func (s *session) sendLoop(timeout time.Duration) error {
	// Each of these is a reason to send an update, and is nil while it does not apply.
	var (
		opened       <-chan struct{} = s.opened
		setChanged   <-chan struct{}
		delayOver    <-chan time.Time
		limiterReset <-chan struct{}
	)
	for {
		select {
		case message := <-s.outbox:
			if err := s.stream.Send(message); err != nil {
				return err
			}
			continue
		case <-opened:
			opened = nil
		case <-setChanged:
		case <-delayOver:
		case <-limiterReset:
		case <-s.ctx.Done():
			return nil
		}

		delay, err := s.sendUpdates()
		if err != nil {
			return err
		}
		if delay > 0 {
			// The delay must leave the node time to acknowledge within its timeout.
			setChanged = nil
			delayOver = time.After(min(delay, timeout/4))
			limiterReset = s.d.limiter.nextReset()
		} else {
			setChanged = s.state.setChanged
			delayOver = nil
			limiterReset = nil
		}
	}
}

// sendUpdates sends what the node lacks of its set and its pulls, and returns how long to
// wait before sending more.
func (s *session) sendUpdates() (delay time.Duration, err error) {
	throttle.Yield()
	var updates []*pb.SetUpdate
	var pulls []*pb.LeaderMessage
	s.d.store.View(func(state *store.State) {
		updates = s.d.tracker.nextUpdates(s.state, state, time.Now())
		pulls = s.state.pulls.advance(state, s.state.node)
	})

	for _, update := range updates {
		if err := s.stream.Send(&pb.LeaderMessage{Message: &pb.LeaderMessage_Update{Update: update}}); err != nil {
			return 0, err
		}
		delay = s.d.limiter.record(time.Now())
	}
	// A pull ends after the node has the alloc that it was for, so something needs the images all along.
	for _, message := range pulls {
		if err := s.stream.Send(message); err != nil {
			return 0, err
		}
	}
	return delay, s.sendNetworkSettings()
}
