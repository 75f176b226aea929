// Package reconciler decides what should run where. Its core, the Planner, is
// pure: a state, a time and a random source go in, and a Plan comes out. Run is
// the small loop that feeds it from the store's watch and commits its plans.
//
// The way through the core:
//
//	planner.go     which jobs to look at, and with agenda.go and shortage.go in what order
//	assess.go      what one slot needs: of a service in service.go, of a run in work.go
//	survey.go      the slots of a job, indexed by what they need
//	pass.go        what to do about one job now
//	deployment.go  how far its rollout has come, and rollout.go the next step
//	gate.go        which version a slot may get, and pace.go how many may be down
//	launch.go      which runs begin, and run.go which have ended
//	home.go        slots with data on a node
//	placement/     where an alloc goes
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
	// longestSleep bounds how late a deadline is noticed when the clock is set.
	longestSleep = 10 * time.Second
)

// Run reconciles until the store's term ends.
func Run(st *store.Store, meter *metrics.Leader, log *slog.Logger) error {
	ctx := st.Term()
	feed := st.Feed()
	defer feed.Close()

	var seed [32]byte
	crand.Read(seed[:])
	rng := rand.New(rand.NewChaCha8(seed))

	planner := NewPlanner()
	timer := time.NewTimer(0)
	defer timer.Stop()
	for complained := (time.Time{}); ; {
		select {
		case <-feed.Wake():
		case <-timer.C:
		case <-ctx.Done():
			return context.Cause(ctx)
		}

		var plan Plan
		feed.Take(func(state *store.State, delta *store.Delta) {
			now := time.Now()
			plan = planner.Plan(state, delta, now.Round(0), rng)
			meter.Planned(time.Since(now))
		})

		// Commit returns when the mirror shows the plan, so the next one starts
		// from it, and takes in all that has queued meanwhile.
		err := st.Commit(plan.Changes...)
		planner.Done(plan, err, time.Now().Round(0))
		switch {
		case err == nil:
			countRuns(meter, st, plan.Changes)
			if len(plan.Notes) > 0 {
				st.Note(plan.Notes...)
			}
		case errors.Is(err, store.ErrDeposed):
			return err
		case errors.Is(err, store.ErrConflict):
			meter.Stale()
		case time.Since(complained) > time.Minute:
			log.Error("cannot commit a plan", "jobs", len(plan.Changes), "first", plan.Changes[0].Key, "error", err)
			complained = time.Now()
		}
		if errors.Is(err, store.ErrFull) { // what ends or collects work goes on, and makes room
			_ = st.Commit(slices.DeleteFunc(plan.Changes, (*store.Change).Grows)...)
			loop.Sleep(ctx, pauseWhileFull)
		}

		if at, ok := planner.Next(); ok {
			timer.Reset(min(time.Until(at), longestSleep))
		}
	}
}
