package store

import (
	"errors"
	"sync"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
)

// launchPlan returns a plan that writes the job's schedule, as a trigger does.
func launchPlan(st *Store) *Change {
	return draft(st, etl, func(_ *State, c *Change) { c.Launch(&pb.Run{Trigger: pb.Run_after, Due: pb.Time(time.Now())}) })
}

// failPlan commits a plan that a trigger has made stale.
func failPlan(t *testing.T, st *Store) {
	t.Helper()
	plan := launchPlan(st)
	_, err := trigger(t.Context(), st, &pb.Run{})
	expect.NoError(t, err)
	commits := countCommits(st)
	if err := st.Commit(plan); !errors.Is(err, ErrConflict) || commits.Load() > 0 {
		t.Fatalf("a stale plan gave %v after %d commits", err, commits.Load())
	}
}

func testStalePlan(t *testing.T, st *Store) {
	st.reservation.timeout = expect.Timeout
	failPlan(t, st)

	var receipt *pb.Receipt
	var err error
	var waiting sync.WaitGroup
	waiting.Go(func() { receipt, err = trigger(t.Context(), st, &pb.Run{}) })
	awaitQueue(t, st, etlLock, 2)
	planErr := st.Commit(launchPlan(st))
	waiting.Wait()
	expect.NoError(t, errors.Join(planErr, err))
	st.View(func(s *State) {
		if n := s.Run(receipt.Run).Number; n != 3 {
			t.Errorf("the waiting trigger got run %d, want the one after the plan's", n)
		}
	})
}

func testReservationExpiry(t *testing.T, st *Store) {
	st.reservation.timeout = time.Millisecond
	failPlan(t, st)
	_, err := trigger(t.Context(), st, &pb.Run{})
	expect.NoError(t, err)
}

func TestAChangeNeverOverwritesAnEventWhenTheClockIsBehind(t *testing.T) {
	m, now := NewMemory(), time.Unix(1e9, 0)
	c := m.Change(web, now, "")
	_, err := c.Submit("id", specOf(web, 1), nil)
	expect.NoError(t, errors.Join(err, m.Commit(c)))

	first, second := m.Change(web, now.Add(-time.Minute), ""), m.Change(web, now.Add(-time.Second), "")
	first.Log(pb.Event_job, "first")
	second.Log(pb.Event_job, "second")
	expect.NoError(t, m.Commit(first))
	if err := m.Commit(second); !errors.Is(err, ErrConflict) {
		t.Errorf("got %v, with %d events on record", err, len(m.Job(web).Events))
	}
}
