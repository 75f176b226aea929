package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jonboulle/clockwork"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/pb"
)

const (
	// A node sends this many heartbeats within its timeout, and gives up on a
	// leader that has let maxMissedHeartbeats go unanswered.
	heartbeatsPerTimeout = 5
	maxMissedHeartbeats  = 3

	// goodbyeTimeout is how long the stream outlasts an agent that is shutting down.
	goodbyeTimeout = time.Second

	// The wait between two sessions doubles between these bounds.
	minReconnectDelay = 10 * time.Millisecond
	maxReconnectDelay = 500 * time.Millisecond
)

var errOfferChanged = errors.New("the node's drivers or volumes have changed, which a new session tells")

// stayConnected holds one session after another until ctx ends.
func (a *agent) stayConnected(ctx context.Context) {
	delay := minReconnectDelay
	lastConnected := a.Clock.Now()
	warned := false
	for {
		s := &session{agent: a, applied: make(chan uint64, 1), committed: make(chan struct{}, 1)}
		err := s.run(ctx)
		a.pulls.sessionEnded()
		if ctx.Err() != nil {
			return
		}
		// A node whose disk has stalled applies nothing, and must still be back at once.
		if s.anyApplied.Load() || a.updates.isStalled(maxReconnectDelay) {
			delay = minReconnectDelay
			lastConnected = a.Clock.Now()
			warned = false
		}

		// An election is not worth a warning. Being out of touch for longer is.
		if !warned && a.Clock.Since(lastConnected) > a.Info.Timeout.AsDuration() {
			a.Log.Warn("no session with the leader; tasks keep running", "error", err)
			warned = true
		}
		if !sleep(ctx, a.Clock, delay/2+rand.N(delay)) {
			return
		}
		delay = min(2*delay, maxReconnectDelay)
	}
}

// session is one stream to the leader. One goroutine sends on it, and one receives.
type session struct {
	*agent
	client pb.DispatcherClient
	stream pb.Dispatcher_SessionClient
	hangUp context.CancelCauseFunc

	anyApplied atomic.Bool // an update of this session has been applied

	// The receiver and the queue of updates tell the sender through these.
	applied   chan uint64   // the number of the newest update that is on disk
	committed chan struct{} // the report in flight is committed

	// These are the receiver's own.
	lastUpdate uint64        // the number of the last update that came
	partial    *pb.SetUpdate // the chunks so far of an update that is not complete
	hasFullSet bool          // a set has come, so further updates are diffs
}

// run returns why the session ended.
func (s *session) run(ctx context.Context) error {
	conn, err := s.Leader(ctx)
	if err != nil {
		return err
	}
	if s.stalls.takeStall() {
		s.catchUp(ctx)
	}

	// The stream outlasts ctx for a moment, to say goodbye.
	streamCtx, hangUp := context.WithCancelCause(context.WithoutCancel(ctx))
	s.hangUp = hangUp
	var sending sync.WaitGroup
	defer sending.Wait()
	defer hangUp(nil)
	stopGoodbye := context.AfterFunc(ctx, func() {
		s.Clock.AfterFunc(goodbyeTimeout, func() { hangUp(nil) })
	})
	defer stopGoodbye()

	maxSilence := s.Info.Timeout.AsDuration() * maxMissedHeartbeats / heartbeatsPerTimeout
	silence := s.Clock.AfterFunc(maxSilence, func() {
		hangUp(fmt.Errorf("the leader was silent for %s", textfmt.Duration(maxSilence)))
	})
	defer silence.Stop()

	s.client = pb.NewDispatcherClient(conn)
	s.stream, err = s.client.Session(streamCtx)
	if err != nil {
		return err
	}
	sending.Go(func() {
		// After io.EOF from Send, it is the receiver that learns the cause.
		if err := s.send(ctx); err != nil && !errors.Is(err, io.EOF) {
			hangUp(err)
		}
	})

	for err == nil {
		var message *pb.LeaderMessage
		message, err = s.stream.Recv()
		if err == nil {
			silence.Reset(maxSilence)
			err = s.handle(message)
		}
	}
	hangUp(err)
	return context.Cause(streamCtx)
}

// handle acts on one message from the leader. An error ends the session.
func (s *session) handle(message *pb.LeaderMessage) error {
	switch m := message.Message.(type) {
	case *pb.LeaderMessage_Heartbeat:
		if request := m.Heartbeat.GetLease(); request != 0 {
			s.lease.renew(request)
		}
	case *pb.LeaderMessage_Committed:
		loop.Notify(s.committed)
	case *pb.LeaderMessage_Logs:
		s.requests.Go(func() { s.sendLogs(s.stream.Context(), s.client, m.Logs) })
	case *pb.LeaderMessage_Visit:
		s.requests.Go(func() { s.answerTaskRequest(s.stream.Context(), s.client, m.Visit) })
	case *pb.LeaderMessage_Pull:
		s.pulls.start(m.Pull)
	case *pb.LeaderMessage_EndPull:
		s.pulls.end(m.EndPull)
	case *pb.LeaderMessage_Network:
		s.network.SetSettings(m.Network)
	case *pb.LeaderMessage_Update:
		return s.handleUpdate(m.Update)
	}
	return nil
}

// handleUpdate gathers the chunks of an update, and queues it once it is complete.
func (s *session) handleUpdate(chunk *pb.SetUpdate) error {
	s.lastUpdate++
	if chunk.Number != s.lastUpdate {
		return fmt.Errorf("update %d came in place of %d; asking for a full set", chunk.Number, s.lastUpdate)
	}
	if s.partial == nil {
		s.partial = chunk
	} else {
		proto.Merge(s.partial, chunk)
	}
	if chunk.More {
		return nil
	}

	s.updates.add(queuedUpdate{session: s, update: s.partial, number: s.lastUpdate, full: !s.hasFullSet})
	s.partial = nil
	s.hasFullSet = true
	return nil
}

// acknowledge has the sender tell the leader that an update is applied. Only the queue of updates calls it.
func (s *session) acknowledge(number uint64, orphansChanged bool) {
	s.anyApplied.Store(true)
	if orphansChanged {
		loop.Notify(s.heartbeatNow) // the node's condition goes out with a heartbeat
	}

	select {
	case <-s.applied: // it has not been sent yet, and the newer number covers it
	default:
	}
	s.applied <- number
}

// send says hello, and then sends messages until the stream or ctx ends.
func (s *session) send(ctx context.Context) error {
	hello := &pb.Hello{Info: s.description(), Condition: s.condition(), Kept: s.allocs.openOutbox()}
	defer s.allocs.closeOutbox()
	if s.lease.shortestLimit() > 0 {
		loop.Notify(s.heartbeatNow)
	}
	if err := s.stream.Send(&pb.AgentMessage{Message: &pb.AgentMessage_Hello{Hello: hello}}); err != nil {
		return err
	}

	sender := &sender{session: s, heartbeat: s.Clock.NewTimer(s.heartbeatDelay()), sentCondition: hello.Condition, opening: true}
	defer sender.heartbeat.Stop()
	for {
		message, err := sender.next(ctx)
		if message == nil {
			return err
		}
		if err := s.stream.Send(message); err != nil {
			return err
		}
		if message.GetGoodbye() != nil {
			return nil
		}
	}
}

// heartbeatDelay returns the time until the next heartbeat. An alloc's stop_on_client_after shortens it.
func (s *session) heartbeatDelay() time.Duration {
	timeout := s.Info.Timeout.AsDuration()
	if limit := s.lease.shortestLimit(); limit > 0 {
		timeout = min(timeout, limit)
	}
	// Heartbeats carry the samples of use, so there must be one between any two of those.
	return loop.UntilNextTick(min(timeout/heartbeatsPerTimeout, pb.UsageInterval*3/5))
}

// sender is the state of a session's sending goroutine.
type sender struct {
	*session
	heartbeat     clockwork.Timer
	sentCondition *pb.Condition
	sentUsage     usageCursor

	lastReport uint64 // the number of the last report that was sent
	inFlight   bool   // that report has yet to be committed
	opening    bool   // the statuses with which the session opens have not all been sent
}

// next waits for the next message to send. It returns nil if the session is over.
func (s *sender) next(ctx context.Context) (*pb.AgentMessage, error) {
	for {
		if report := s.nextReport(); report != nil {
			return &pb.AgentMessage{Message: &pb.AgentMessage_Report{Report: report}}, nil
		}

		select {
		case <-s.allocs.hasUnsent:
		case <-s.committed:
			s.inFlight = false
		case <-s.heartbeatNow:
			s.heartbeat.Reset(0)
		case <-s.heartbeat.Chan():
			return s.nextHeartbeat(), nil
		case number := <-s.applied:
			return &pb.AgentMessage{Message: &pb.AgentMessage_Applied{Applied: number}}, nil
		case <-s.pulls.hasUnsent:
			if status := s.pulls.takeUnsent(); status != nil {
				return &pb.AgentMessage{Message: &pb.AgentMessage_PullStatus{PullStatus: status}}, nil
			}
		case <-s.offerChanged:
			return nil, errOfferChanged
		case <-s.stream.Context().Done():
			return nil, nil
		case <-ctx.Done():
			return &pb.AgentMessage{Message: &pb.AgentMessage_Goodbye{Goodbye: &pb.Goodbye{}}}, nil
		}
	}
}

// nextReport returns nil if none is to be sent now. One report is in flight at a time, and the
// next takes all that has piled up. The opening one is sent even if it is empty, since the leader waits for it.
func (s *sender) nextReport() *pb.Report {
	if s.inFlight {
		return nil
	}
	statuses, more := s.allocs.takeUnsent()
	if len(statuses) == 0 && !s.opening {
		return nil
	}

	s.lastReport++
	s.inFlight = true
	s.opening = s.opening && more
	return &pb.Report{Number: s.lastReport, Statuses: statuses, More: s.opening, BusyPorts: busyPortsFor(statuses)}
}

// nextHeartbeat returns a heartbeat. If the node's condition has changed it returns that, and the heartbeat follows at once.
func (s *sender) nextHeartbeat() *pb.AgentMessage {
	if condition := s.condition(); !proto.Equal(condition, s.sentCondition) {
		s.sentCondition = condition
		s.heartbeat.Reset(0)
		return &pb.AgentMessage{Message: &pb.AgentMessage_Condition{Condition: condition}}
	}

	s.heartbeat.Reset(s.heartbeatDelay())
	heartbeat := &pb.Heartbeat{Time: pb.Time(s.Clock.Now()), Lease: s.lease.request(), Usage: s.meter.nextReport(&s.sentUsage)}
	return &pb.AgentMessage{Message: &pb.AgentMessage_Heartbeat{Heartbeat: heartbeat}}
}

// condition returns what is wrong with the node. It does not touch the disk.
func (a *agent) condition() *pb.Condition {
	condition := &pb.Condition{DiskPressure: a.diskPressure(), Orphans: a.allocs.orphans(), NetworkTrouble: a.network.Trouble()}
	if a.RenewalFailure != nil {
		condition.RenewalFailure = a.RenewalFailure()
	}
	return condition
}
