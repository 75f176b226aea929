package reconciler

import (
	"muster/internal/metrics"
	"muster/pb"
	"muster/store"
)

// countEndedRuns counts the runs that committed changes have ended. It also measures how
// late the scheduled ones started, because only a run's last record says when that was.
func countEndedRuns(meter *metrics.Leader, st *store.Store, changes []*store.Change) {
	if meter == nil {
		return
	}
	st.View(func(state *store.State) {
		for _, c := range changes {
			for _, runChange := range c.Runs {
				if run := runChange.Record; run != nil && !run.Live() {
					countEndedRun(meter, state.Job(c.Key), run)
				}
			}
		}
	})
}

// countEndedRun counts one run. job is nil if it has been purged since.
func countEndedRun(meter *metrics.Leader, job *store.Job, run *pb.Run) {
	meter.CountEndedRun(run)
	if run.Trigger == pb.Run_schedule && run.Started != nil && job != nil {
		meter.ObserveLateness(run.Started.AsTime().Sub(run.Due.AsTime()) - scheduleOffset(job))
	}
}
