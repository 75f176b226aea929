package nodeagent

import (
	"context"
	"sync"
	"time"

	"github.com/jonboulle/clockwork"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/allocrunner"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

const (
	// A pull that the registry has not refused outright has pullTries tries, pullRetryDelay apart, before
	// it counts as failed. One that has failed is tried again each failedPullDelay, for as long as it is wanted.
	pullTries       = 3
	pullRetryDelay  = 5 * time.Second
	failedPullDelay = time.Minute
	// pullProgressDelay holds back what a pull waits for, so that a quick one has only its end to report.
	pullProgressDelay = 300 * time.Millisecond
	// pullLinger is how long a pull outlasts its session. A new leader asks for it again well within that.
	pullLinger = 2 * time.Minute
)

// puller pulls the images of allocs that the node is about to be given, while those that they
// replace still run. It keeps nothing on disk: each session asks for all the pulls that are wanted.
type puller struct {
	clock     clockwork.Clock
	hasUnsent chan struct{} // receives when unsent may have a member

	// serve sets these, before the first session.
	config *allocrunner.Config
	spawn  func(work func(context.Context)) // runs work in a goroutine that ends with the agent

	mu     sync.Mutex // guards the fields below, and each pull
	pulls  map[string]*pull
	unsent map[*pull]struct{} // those whose status the leader lacks
}

// pull is one pb.Pull, from the leader's request until its end.
type pull struct {
	status   *pb.PullStatus
	cancel   context.CancelFunc
	progress clockwork.Timer // is set while a report of progress is being held back
	linger   clockwork.Timer // is set while no session has asked for the pull
}

func newPuller(clock clockwork.Clock) *puller {
	return &puller{clock: clock, hasUnsent: make(chan struct{}, 1), pulls: map[string]*pull{}, unsent: map[*pull]struct{}{}}
}

// start begins a pull, or has its status sent again if the node has it already.
func (p *puller) start(req *pb.Pull) {
	p.mu.Lock()
	defer p.mu.Unlock()

	if known := p.pulls[req.Id]; known != nil {
		if known.linger != nil {
			known.linger.Stop()
			known.linger = nil
		}
		p.queue(known)
		return
	}

	wanted, cancel := context.WithCancel(context.Background())
	added := &pull{status: &pb.PullStatus{Id: req.Id}, cancel: cancel}
	p.pulls[req.Id] = added
	p.spawn(func(agentCtx context.Context) {
		defer context.AfterFunc(agentCtx, cancel)()
		p.run(wanted, added, req)
	})
}

// run tries a pull until it succeeds or ctx ends.
func (p *puller) run(ctx context.Context, pull *pull, req *pb.Pull) {
	group := req.Spec.Group(req.Group)
	if group == nil {
		p.conclude(pull, pb.PullStatus_failed, "the leader has asked for a group that its job does not have")
		return
	}
	assignment := &pb.Assignment{Alloc: req.Id, Placed: &pb.Placed{Group: group.Name}}
	alloc := &allocrunner.Alloc{Assignment: assignment, Job: req.Spec, Group: group}

	for try := 1; ; try++ {
		err := allocrunner.PullImages(ctx, p.config, alloc, func(what string) { p.showProgress(pull, what) })
		if ctx.Err() != nil {
			return
		}
		if err == nil {
			p.conclude(pull, pb.PullStatus_pulled, "")
			return
		}

		delay := pullRetryDelay
		if try >= pullTries || driver.IsRefusal(err) {
			p.conclude(pull, pb.PullStatus_failed, driver.Cause(err))
			delay = failedPullDelay
		} else {
			p.showProgress(pull, driver.Cause(err)+"; trying again")
		}
		if !sleep(ctx, p.clock, delay) {
			return
		}
	}
}

// showProgress says what a pull waits for, unless it has failed before.
func (p *puller) showProgress(pull *pull, what string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if pull.status.State != pb.PullStatus_pulling {
		return
	}

	pull.status = &pb.PullStatus{Id: pull.status.Id, Cause: what}
	if pull.progress != nil {
		return
	}
	pull.progress = p.clock.AfterFunc(pullProgressDelay, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		pull.progress = nil
		if pull.status.State == pb.PullStatus_pulling {
			p.queue(pull)
		}
	})
}

func (p *puller) conclude(pull *pull, state pb.PullStatus_State, cause string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	pull.status = &pb.PullStatus{Id: pull.status.Id, State: state, Cause: cause}
	p.queue(pull)
}

// queue has a pull's status sent, unless the pull has been ended. The caller holds p.mu.
func (p *puller) queue(pull *pull) {
	if p.pulls[pull.status.Id] == pull {
		p.unsent[pull] = struct{}{}
		loop.Notify(p.hasUnsent)
	}
}

// takeUnsent returns one status that the leader lacks, or nil.
func (p *puller) takeUnsent() *pb.PullStatus {
	p.mu.Lock()
	defer p.mu.Unlock()
	for pull := range p.unsent {
		delete(p.unsent, pull)
		loop.Notify(p.hasUnsent) // There may be more.
		return pull.status
	}
	return nil
}

// end gives a pull up, and lets go of its images.
func (p *puller) end(id string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.endLocked(id)
}

func (p *puller) endLocked(id string) {
	if pull := p.pulls[id]; pull != nil {
		pull.cancel()
		delete(p.pulls, id)
		delete(p.unsent, pull)
	}
}

// sessionEnded lets each pull go on for pullLinger, and then ends it unless a later session has asked for it.
func (p *puller) sessionEnded() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for id, pull := range p.pulls {
		if pull.linger != nil {
			continue
		}
		var timer clockwork.Timer
		timer = p.clock.AfterFunc(pullLinger, func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			if p.pulls[id] == pull && pull.linger == timer {
				p.endLocked(id)
			}
		})
		pull.linger = timer
	}
}

// has reports whether a pull has yet to be ended.
func (p *puller) has(id string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pulls[id] != nil
}
