package reconciler

import (
	"context"
	crand "crypto/rand"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"time"

	"muster/internal/base/loop"
	"muster/internal/metrics"
	"muster/store"
)

const (
	// pauseWhileFull spaces the attempts while the store is at its quota.
	pauseWhileFull = time.Second
	// maxSleep bounds how late a deadline is noticed after the clock has been set.
	maxSleep = 10 * time.Second
	// errorLogInterval is the least time between two logs of a failed commit.
	errorLogInterval = time.Minute
)

// reconciler is the loop around a Planner. It holds all of the package's I/O, and its clock.
type reconciler struct {
	store   *store.Store
	meter   *metrics.Leader
	log     *slog.Logger
	planner *Planner
	rng     *rand.Rand

	lastErrorLog time.Time
}

// Run reconciles until the store's leadership ends. meter may be nil.
func Run(st *store.Store, meter *metrics.Leader, log *slog.Logger) error {
	var seed [32]byte
	crand.Read(seed[:])

	r := &reconciler{store: st, meter: meter, log: log, planner: NewPlanner(), rng: rand.New(rand.NewChaCha8(seed))}
	return r.run(st.Context())
}

func (r *reconciler) run(ctx context.Context) error {
	feed := r.store.Feed()
	defer feed.Close()
	timer := time.NewTimer(0)
	defer timer.Stop()

	for {
		select {
		case <-feed.Wake():
		case <-timer.C:
		case <-ctx.Done():
			return context.Cause(ctx)
		}

		plan := r.plan(feed)
		if err := r.commit(ctx, plan); err != nil {
			return err
		}
		if at, ok := r.planner.Next(); ok {
			timer.Reset(min(time.Until(at), maxSleep))
		}
	}
}

// plan makes a plan from all that has changed since the last one.
func (r *reconciler) plan(feed *store.Feed) Plan {
	var plan Plan
	feed.Take(func(state *store.State, delta *store.Delta) {
		start := time.Now()
		plan = r.planner.Plan(state, delta, wallClock(start), r.rng)
		r.meter.ObservePlan(time.Since(start))
	})
	return plan
}

// commit writes a plan, and returns when the mirror shows it. It returns an error only
// if the leadership has ended. After any other failure the planner tries again.
func (r *reconciler) commit(ctx context.Context, plan Plan) error {
	err := r.store.Commit(plan.Changes...)
	r.planner.Done(plan, err, wallClock(time.Now()))

	switch {
	case err == nil:
		countEndedRuns(r.meter, r.store, plan.Changes)
		if len(plan.Notes) > 0 {
			r.store.Note(plan.Notes...)
		}
	case errors.Is(err, store.ErrDeposed):
		return err
	case errors.Is(err, store.ErrConflict):
		r.meter.CountStalePlan()
	case errors.Is(err, store.ErrFull):
		r.logFailure(plan, err)
		// The changes that only end or delete work still go through, and make room.
		_ = r.store.Commit(slices.DeleteFunc(plan.Changes, (*store.Change).Grows)...)
		loop.Sleep(ctx, pauseWhileFull)
	default:
		r.logFailure(plan, err)
	}
	return nil
}

func (r *reconciler) logFailure(plan Plan, err error) {
	if time.Since(r.lastErrorLog) <= errorLogInterval {
		return
	}
	r.log.Error("cannot commit a plan", "jobs", len(plan.Changes), "first", plan.Changes[0].Key, "error", err)
	r.lastErrorLog = time.Now()
}

// wallClock drops a time's monotonic reading, which would hide from the planner that
// the clock has been set.
func wallClock(t time.Time) time.Time { return t.Round(0) }
