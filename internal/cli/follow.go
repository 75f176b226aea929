package cli

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"

	"muster/internal/base/textfmt"
	"muster/pb"
)

const (
	// noRoomPatience is how long work must fit nowhere before that is the answer.
	// Just after an election, for one, the nodes are still reconnecting.
	noRoomPatience = time.Second
	// troubleShown is how many allocs a follower asks for.
	troubleShown = 5
)

// watch receives a stream in the background, so that its reader can wait for
// other things too. ended gets the stream's error. stop waits for it to end.
func watch[T any](ctx context.Context, c *client, open func(context.Context) (grpc.ServerStreamingClient[T], error),
) (messages <-chan *T, ended <-chan error, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	received, result := make(chan *T), make(chan error, 1)
	go func() {
		defer close(result)
		result <- receive(ctx, c, func() (grpc.ServerStreamingClient[T], error) { return open(ctx) }, func(message *T) error {
			select {
			case received <- message:
			case <-ctx.Done():
			}
			return nil
		})
	}()
	return received, result, func() {
		cancel()
		<-result
	}
}

// patience receives when --timeout has passed, if it was given.
func (in *invocation) patience() <-chan time.Time {
	if d := in.Duration("timeout"); d > 0 {
		return time.After(d)
	}
	return nil
}

func (in *invocation) timedOut(what, shownBy string) error {
	return exitf(exitTimeout, "%s is not done after %s, and goes on; `muster %s` shows it", what, textfmt.Duration(in.Duration("timeout")), shownBy)
}

// follow shows a change's progress until it has an outcome.
func (in *invocation) follow(c *client, change *pb.JobChange) error {
	statuses, ended, stop := watch(in.ctx, c, func(ctx context.Context) (grpc.ServerStreamingClient[pb.JobStatus], error) {
		return c.WatchJob(ctx, &pb.GetJobRequest{Job: change.Job, MaxAllocs: troubleShown})
	})
	defer stop()

	display := newProgress(in.err)
	defer display.clear()
	var noRoom <-chan time.Time
	name, timeout := change.Job.Name, in.patience()
	for latest := new(pb.JobStatus); ; {
		select {
		case latest = <-statuses:
		case <-noRoom:
			return exitf(exitNoRoom, "%s\nThe job is accepted, and goes on when there is room.", waitingLine(name, findNoRoom(latest)))
		case <-timeout:
			return in.timedOut(name, "status "+name)
		case err := <-ended:
			if in.ctx.Err() != nil {
				display.clear()
				in.say("No longer following. The change goes on; `muster status %s` shows it.", name)
			}
			return err
		}
		if job := latest.Job; job.State != pb.Job_stopped && (job.Type == pb.JobSpec_batch || job.Type == pb.JobSpec_sysbatch) {
			stop()
			return in.tellBatch(c, change, latest)
		}
		if result, err := outcome(change.Receipt, latest); result != "" || err != nil {
			if display.clear(); err == nil {
				in.print("%s: %s", name, result)
			} else if alloc := failedAlloc(change.Receipt, latest.Deployment); alloc != "" {
				in.printLastOutput(c, alloc)
			}
			if w := findNoRoom(latest); w != nil && err == nil {
				in.say("warning: %s", waitingLine(name, w))
			}
			return err
		}
		display.show(latest)
		if findNoRoom(latest) == nil {
			noRoom = nil
		} else if noRoom == nil {
			noRoom = time.After(noRoomPatience)
		}
	}
}

func findNoRoom(s *pb.JobStatus) *pb.Waiting {
	if i := slices.IndexFunc(s.Waiting, func(w *pb.Waiting) bool {
		return w.Kind == pb.Waiting_no_room || w.Kind == pb.Waiting_no_room_to_replace && s.Deployment.Active()
	}); i >= 0 {
		return s.Waiting[i]
	}
	return nil
}

// outcome says how a change has ended, or returns neither a result nor an error if it has not.
func outcome(receipt *pb.Receipt, s *pb.JobStatus) (result string, err error) {
	job, d, change := s.Job, s.Deployment, receipt.Change
	switch rollback := d.GetRollback(); {
	case receipt.WithinRollout && job.Change == change && d.GetState() != pb.Deployment_succeeded:
		return scaled(receipt, s), nil
	case receipt.WithinRollout && rollback.GetChange() == change && d.State == pb.Deployment_succeeded:
		return when(job.AllocsStopping == 0, fmt.Sprintf("scaled; version %d failed meanwhile, and was rolled back", rollback.Version)), nil
	case job.Change == change && job.State == pb.Job_stopped:
		silent := when(job.AllocsUnknown > 0, fmt.Sprintf(", but for %s on silent nodes, which stop when those are back", textfmt.Count(job.AllocsUnknown, "alloc")))
		return when(job.AllocsLive == job.AllocsUnknown, "stopped"+silent), nil
	case rollback != nil && rollback.Change == change:
		return "", rolledBack(job, d)
	case job.Change != change && (d.GetChange() != change || d.Active() || d.State == pb.Deployment_cancelled):
		return "", fmt.Errorf("another change to %s took over; `muster events %[1]s` shows whose", job.Name)
	case d.GetChange() != change:
		return "", nil
	}
	switch d.State {
	case pb.Deployment_succeeded:
		return when(job.AllocsStopping == 0, fmt.Sprintf("version %d is running, %s healthy", d.Version, textfmt.Count(totals(d).Healthy, "alloc"))), nil
	case pb.Deployment_failed:
		return "", fmt.Errorf("version %d of %s failed: %s\n`muster logs %[2]s` shows all of its output, and `muster restart %[2]s` tries again", d.Version, job.Name, d.Cause)
	case pb.Deployment_awaiting_promotion:
		return "", exitf(exitPromotion, "the canaries of version %d are healthy and await `muster promote %s`", d.Version, job.Name)
	}
	return "", nil
}

// scaled is outcome for a scale during a rollout, which is done when the new count runs, whatever becomes of the rollout.
func scaled(receipt *pb.Receipt, s *pb.JobStatus) string {
	d := s.Deployment
	settling := slices.ContainsFunc(d.GetGroups(), func(g *pb.GroupProgress) bool { return g.Unsettled > 0 })
	if d.GetChange() != receipt.Change || d.ScaledVersion < receipt.Version || settling || s.Job.AllocsStopping > 0 {
		return ""
	}
	switch d.State {
	case pb.Deployment_failed:
		return fmt.Sprintf("scaled; the rollout of version %d stays failed", d.Version)
	case pb.Deployment_awaiting_promotion:
		return fmt.Sprintf("scaled; the canaries of version %d still await `muster promote %s`", d.Version, s.Job.Name)
	}
	return fmt.Sprintf("scaled; the rollout of version %d goes on", d.Version)
}

// failedAlloc returns the alloc that failed a change's deployment, or "".
func failedAlloc(receipt *pb.Receipt, d *pb.Deployment) string {
	switch {
	case d.GetRollback() != nil && d.Rollback.Change == receipt.Change:
		return d.Rollback.FailedAlloc
	case d.GetChange() == receipt.Change:
		return d.GetFailedAlloc()
	}
	return ""
}

// rolledBack returns nil while the rollback is still under way.
func rolledBack(job *pb.Job, d *pb.Deployment) error {
	failure := fmt.Sprintf("version %d of %s failed: %s", d.Rollback.Version, job.Name, d.Rollback.Cause)
	switch {
	case d.Active() || d.State == pb.Deployment_succeeded && job.AllocsStopping > 0:
		return nil
	case d.State == pb.Deployment_succeeded:
		return fmt.Errorf("%s\nrolled back to the last stable spec, which now runs as version %d", failure, d.Version)
	default:
		return fmt.Errorf("%s\nthe rollback, version %d, has %s too: %s", failure, d.Version, d.State, d.Cause)
	}
}

func totals(d *pb.Deployment) *pb.GroupProgress {
	var sum pb.GroupProgress
	for _, g := range d.GetGroups() {
		sum.Wanted, sum.Updated, sum.Healthy = sum.Wanted+g.Wanted, sum.Updated+g.Updated, sum.Healthy+g.Healthy
		sum.OutOfReach += g.OutOfReach
	}
	return &sum
}
