// Package monitor turns crashes, restarts and changes of health into events and webhooks.
//
// One goroutine follows the store's feed, and has package health judge what has changed. A job's trouble
// is told of when it gains a kind of problem, and again when the job is whole. A change must
// first have lasted for a moment, and each job is told of at a bounded rate, so flapping costs little.
// What has been told is in the store, with the event and the webhook that tell it.
package monitor

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"golang.org/x/time/rate"

	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

const (
	// settleTime is how long a change of health must last to be told of.
	settleTime = 3 * time.Second
	// passInterval is the least time between two passes.
	passInterval = 500 * time.Millisecond
	// clusterInterval is how often the members and the clocks are looked at, since no feed tells of those.
	clusterInterval = 5 * time.Second

	// After a burst, each job and the cluster get one event in this time for changes of health, and a job another for restarts.
	eventInterval = time.Minute
	eventBurst    = 8
)

// Config is what the monitor needs.
type Config struct {
	Store *store.Store
	// ClusterStatus returns a status that has the warnings about etcd and the clocks.
	ClusterStatus func() *pb.ClusterStatus
	Log           *slog.Logger
}

type monitor struct {
	Config
	jobs    map[store.JobKey]*jobWatch
	due     map[store.JobKey]time.Time // when each job that waits for a time is to be looked at again
	cluster clusterWatch
}

// Run monitors until the leadership ends.
func Run(config Config) error {
	ctx := config.Store.Context()
	feed := config.Store.JobFeed()
	defer feed.Close()
	m := &monitor{
		Config:  config,
		jobs:    map[store.JobKey]*jobWatch{},
		due:     map[store.JobKey]time.Time{},
		cluster: clusterWatch{troubled: store.Set[string]{}},
	}
	m.Store.View(m.skipPastRestarts)

	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-feed.Wake():
		case <-timer.C:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		var changed *store.Delta
		feed.Take(func(_ *store.State, delta *store.Delta) { changed = delta })
		next := m.pass(ctx, changed)
		loop.Sleep(ctx, passInterval)
		timer.Reset(time.Until(next))
	}
}

// pass looks at what has changed or is due, and returns when the next thing is.
func (m *monitor) pass(ctx context.Context, changed *store.Delta) time.Time {
	now := time.Now()
	for key := range changed.Jobs {
		m.due[key] = now
	}
	next := m.checkCluster(changed.Nodes)
	for key, due := range m.due {
		if !due.After(now) && ctx.Err() == nil {
			due = m.checkJob(key)
		}
		if due.IsZero() {
			delete(m.due, key)
			continue
		}
		m.due[key] = due
		next = earliest(next, due)
	}
	return next
}

// failed logs a write that has failed, and returns when to try it again.
func (m *monitor) failed(err error) time.Time {
	if !errors.Is(err, store.ErrDeposed) {
		m.Log.Warn("cannot record a change of health", "error", err)
	}
	return time.Now().Add(eventInterval)
}

// earliest passes over a time that is zero.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// pacer says when news may be told. The zero value is ready for use.
type pacer struct {
	since   time.Time     // since when there has been news, or zero
	limiter *rate.Limiter // nil until the first
}

// turn takes whether there is news now, and how long that must last. It reports whether to tell it now, and else
// when to ask again, which is the zero time if there is no news.
func (p *pacer) turn(hasNews bool, mustLast time.Duration, now time.Time) (tell bool, again time.Time) {
	if !hasNews {
		p.since = time.Time{}
		return false, time.Time{}
	}
	if p.since.IsZero() {
		p.since = now
	}
	if settled := p.since.Add(mustLast); now.Before(settled) {
		return false, settled
	}

	if p.limiter == nil {
		p.limiter = rate.NewLimiter(rate.Every(eventInterval), eventBurst)
	}
	if !p.limiter.AllowN(now, 1) {
		missing := 1 - p.limiter.TokensAt(now)
		return false, now.Add(time.Duration(missing * float64(eventInterval)))
	}
	p.since = time.Time{}
	return true, time.Time{}
}
