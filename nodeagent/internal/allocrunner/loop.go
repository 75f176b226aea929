package allocrunner

import (
	"context"
	"sync"
	"time"

	"github.com/jonboulle/clockwork"

	"muster/internal/base/loop"
)

// eventLoop is the plumbing of a runner's loop: its helpers, the events that they
// post, and the deadline at which it is next to wake. It knows nothing of allocs.
type eventLoop struct {
	clock   clockwork.Clock
	events  chan func()
	poked   chan struct{}
	stopped chan struct{} // closed when the loop takes no more events

	ctx     context.Context // of the helpers; it ends when the loop stops
	cancel  context.CancelFunc
	helpers sync.WaitGroup

	timer    clockwork.Timer // nil until the first deadline
	deadline time.Time       // the earliest that this pass has asked for, or zero
}

func newEventLoop(clock clockwork.Clock) *eventLoop {
	return &eventLoop{
		clock:   clock,
		events:  make(chan func()),
		poked:   make(chan struct{}, 1),
		stopped: make(chan struct{}),
	}
}

func (l *eventLoop) start(ctx context.Context) { l.ctx, l.cancel = context.WithCancel(ctx) }

// stop tells the helpers to end, and does not wait for them.
func (l *eventLoop) stop() {
	l.cancel()
	close(l.stopped)
	if l.timer != nil {
		l.timer.Stop()
	}
}

// sleep handles one event, or returns after a poke or at the deadline. It reports whether the loop is to go on.
func (l *eventLoop) sleep() bool {
	var expired <-chan time.Time
	if l.timer != nil {
		l.timer.Stop()
	}
	if !l.deadline.IsZero() {
		expired = l.setTimer(l.clock.Until(l.deadline))
		l.deadline = time.Time{}
	}

	select {
	case event := <-l.events:
		event()
	case <-l.poked:
	case <-expired:
	case <-l.ctx.Done():
		return false
	}
	return true
}

func (l *eventLoop) setTimer(d time.Duration) <-chan time.Time {
	if l.timer == nil {
		l.timer = l.clock.NewTimer(d)
	} else {
		l.timer.Reset(d)
	}
	return l.timer.Chan()
}

// wakeAt has the loop make another pass no later than at.
func (l *eventLoop) wakeAt(at time.Time) {
	if l.deadline.IsZero() || at.Before(l.deadline) {
		l.deadline = at
	}
}

// dueOrWake reports whether a time has come. If it has not, the loop wakes for it.
func (l *eventLoop) dueOrWake(at, now time.Time) bool {
	if at.After(now) {
		l.wakeAt(at)
		return false
	}
	return true
}

// notify has the loop make another pass. Any goroutine may call it.
func (l *eventLoop) notify() { loop.Notify(l.poked) }

// post has the loop run event, unless ctx has ended by then. It is for helpers,
// and ctx must be l.ctx or derived from it.
func (l *eventLoop) post(ctx context.Context, event func()) {
	unlessCanceled := func() {
		if ctx.Err() == nil {
			event()
		}
	}
	select {
	case l.events <- unlessCanceled:
	case <-ctx.Done():
	}
}

// call runs f on the loop and waits for it, unless the loop stops or ctx ends first. Any other goroutine may call it.
func (l *eventLoop) call(ctx context.Context, f func()) {
	done := make(chan struct{})
	event := func() {
		defer close(done)
		f()
	}
	select {
	case l.events <- event:
		<-done
	case <-l.stopped:
	case <-ctx.Done():
	}
}
