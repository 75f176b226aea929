package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/pb"
)

const (
	// A node sends this many heartbeats within its timeout, and gives up on a
	// leader that has let missedHeartbeats go unanswered.
	heartbeats       = 5
	missedHeartbeats = 3

	reportBytes     = 256 << 10
	goodbyePatience = time.Second
)

// stayConnected holds one session after another until ctx ends.
func (a *agent) stayConnected(ctx context.Context) {
	const shortest, longest = 10 * time.Millisecond, 500 * time.Millisecond
	pause, complained := shortest, false
	for lastGood := time.Now(); ; pause = min(2*pause, longest) {
		s := &session{agent: a, applied: make(chan uint64, 1), committed: make(chan struct{}, 1)}
		err := s.run(ctx)
		if ctx.Err() != nil {
			return
		}
		if s.established {
			pause, complained, lastGood = shortest, false, time.Now()
		}
		// An election is no news. Being out of touch for longer is.
		if !complained && time.Since(lastGood) > a.Info.Timeout.AsDuration() {
			a.Log.Warn("no session with the leader; tasks keep running", "error", err)
			complained = true
		}
		select {
		case <-time.After(pause/2 + rand.N(pause)):
		case <-ctx.Done():
			return
		}
	}
}

// session is one stream to the leader. One goroutine sends and one receives.
type session struct {
	*agent
	client pb.DispatcherClient
	stream pb.Dispatcher_SessionClient

	applied     chan uint64   // the newest update that is on disk
	committed   chan struct{} // the report in flight is committed
	established bool          // a set has been applied
}

func (s *session) run(ctx context.Context) error {
	conn, err := s.Leader(ctx)
	if err != nil {
		return err
	}
	if s.pauses.take() {
		s.catchUp(ctx)
	}
	// The stream outlasts ctx for a moment, to say goodbye.
	streamCtx, end := context.WithCancelCause(context.WithoutCancel(ctx))
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer end(nil)
	defer context.AfterFunc(ctx, func() { time.AfterFunc(goodbyePatience, func() { end(nil) }) })()

	patience := s.Info.Timeout.AsDuration() * missedHeartbeats / heartbeats
	silence := time.AfterFunc(patience, func() { end(fmt.Errorf("the leader was silent for %s", textfmt.Duration(patience))) })
	defer silence.Stop()

	s.client = pb.NewDispatcherClient(conn)
	if s.stream, err = s.client.Session(streamCtx); err != nil {
		return err
	}
	helpers.Go(func() {
		// After io.EOF from Send, the receiver learns the cause.
		if err := s.send(ctx); err != nil && !errors.Is(err, io.EOF) {
			end(err)
		}
	})
	end(s.receive(&helpers, func() { silence.Reset(patience) }))
	return context.Cause(streamCtx)
}

func (s *session) receive(helpers *sync.WaitGroup, heard func()) error {
	var number uint64
	var gathered *pb.SetUpdate
	for {
		message, err := s.stream.Recv()
		if err != nil {
			return err
		}
		heard()
		switch m := message.Message.(type) {
		case *pb.LeaderMessage_Heartbeat:
			if lease := m.Heartbeat.GetLease(); lease != 0 {
				s.renew(time.Duration(lease))
			}
		case *pb.LeaderMessage_Committed:
			loop.Poke(s.committed)
		case *pb.LeaderMessage_Logs:
			helpers.Go(func() { s.sendLogs(s.stream.Context(), s.client, m.Logs) })
		case *pb.LeaderMessage_Visit:
			helpers.Go(func() { s.attend(s.stream.Context(), s.client, m.Visit) })
		case *pb.LeaderMessage_Update:
			if number++; m.Update.Number != number {
				return fmt.Errorf("update %d came in place of %d; asking for a full set", m.Update.Number, number)
			}
			if gathered == nil {
				gathered = m.Update
			} else {
				proto.Merge(gathered, m.Update)
			}
			if m.Update.More {
				continue
			}
			if err := s.apply(gathered, !s.established); err != nil {
				return err
			}
			gathered, s.established = nil, true
			select {
			case <-s.applied: // not sent yet, and covered by the newer number
			default:
			}
			s.applied <- number
		}
	}
}

func (s *session) send(ctx context.Context) error {
	hello := s.greet()
	if s.shortestTether() > 0 {
		loop.Poke(s.beatNow)
	}
	defer s.closeOutbox()
	err := s.stream.Send(&pb.AgentMessage{Message: &pb.AgentMessage_Hello{Hello: hello}})

	beat, condition := time.NewTimer(s.pulse()), hello.Condition
	defer beat.Stop()
	var number uint64
	// One report is in flight at a time, and the next takes all that has piled up.
	opening, inFlight := true, false
	for err == nil {
		var message pb.AgentMessage
		if !inFlight {
			if statuses, more := s.takeUnsent(); opening || len(statuses) > 0 {
				number, opening, inFlight = number+1, opening && more, true
				message.Message = &pb.AgentMessage_Report{Report: &pb.Report{Number: number, Statuses: statuses, More: opening}}
			}
		}
		if message.Message == nil {
			select {
			case <-s.news:
				continue
			case <-s.committed:
				inFlight = false
				continue
			case n := <-s.applied:
				message.Message = &pb.AgentMessage_Applied{Applied: n}
			case <-s.drivers.changed:
				return errors.New("the node's drivers have changed, which a new session tells")
			case <-s.beatNow:
				beat.Reset(0)
				continue
			case <-beat.C:
				if now := s.condition(condition); !proto.Equal(now, condition) {
					condition, message.Message = now, &pb.AgentMessage_Condition{Condition: now}
					beat.Reset(0)
				} else {
					message.Message = &pb.AgentMessage_Heartbeat{Heartbeat: s.heartbeat()}
					beat.Reset(s.pulse())
				}
			case <-s.stream.Context().Done():
				return nil
			case <-ctx.Done():
				return s.stream.Send(&pb.AgentMessage{Message: &pb.AgentMessage_Goodbye{Goodbye: &pb.Goodbye{}}})
			}
		}
		err = s.stream.Send(&message)
	}
	return err
}

// greet also queues every status that the leader may lack. That is how a
// report is resent until it has been committed.
func (a *agent) greet() *pb.Hello {
	hello := &pb.Hello{Info: a.offer(), Condition: a.condition(nil)}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.unsent = map[string]*pb.Status{}
	for id, al := range a.allocs {
		if al.status != nil && (!al.held.Released || al.runner != nil) {
			a.unsent[id] = al.status
		}
		hello.Kept = append(hello.Kept, id)
	}
	return hello
}

func (a *agent) closeOutbox() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.unsent = nil
}

// takeUnsent returns as many statuses as fit in a report, and whether more wait.
func (a *agent) takeUnsent() (statuses map[string]*pb.Status, more bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	statuses = map[string]*pb.Status{}
	size := 0
	for id, status := range a.unsent {
		if size > reportBytes {
			return statuses, true
		}
		statuses[id] = status
		size += len(id) + proto.Size(status)
		delete(a.unsent, id)
	}
	return statuses, false
}
