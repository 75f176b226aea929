package chaos

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"muster/internal/testing/rig"
	"muster/pb"
)

// checkService checks that no acknowledged version is lost, and that each slot has one process, of the current version.
func (s *scenario) checkService(spec job, updates []submitted) {
	// Had an acknowledged version been lost, its number would be missing, or given out again.
	var acknowledged uint32
	for _, u := range updates {
		if u.name != spec.name || u.receipt == nil {
			continue
		}
		if u.receipt.Version <= acknowledged {
			s.t.Errorf("version %d of %s was acknowledged after version %d", u.receipt.Version, u.name, acknowledged)
		}
		acknowledged = u.receipt.Version
	}
	current := callUntilAnswered(s, spec.name, func(ctx context.Context, c pb.ControlClient) (*pb.GetVersionResponse, error) {
		return c.GetVersion(ctx, &pb.GetVersionRequest{Job: &pb.JobRef{Name: spec.name}})
	}).Version
	if current.Version < acknowledged {
		s.t.Errorf("%s is at version %d, and version %d was acknowledged", spec.name, current.Version, acknowledged)
	}

	n, _ := strconv.Atoi(current.Spec.Groups[0].Tasks[0].Env["EDITION"])
	want := cmp.Or(withEdition(spec, n).count, len(s.Nodes))

	s.awaitJob(spec.name, fmt.Sprintf("%d copies of edition %d", want, n), func(j *pb.JobStatus) bool {
		running := rig.Running(j)
		live := s.live(spec.name)
		// A task that a full disk kept from starting fails its deployment, and the old copies then stay.
		failed := j.Deployment.GetState() == pb.Deployment_failed
		for _, process := range live {
			outdated := process.edition != strconv.Itoa(n) && !failed
			reported := slices.ContainsFunc(running, func(a *pb.Alloc) bool {
				return a.Id == process.alloc && int(a.Tasks[0].Pid) == process.pid
			})
			if outdated || !reported {
				return false
			}
		}
		return int(j.Job.AllocsLive) == want && len(running) == want && len(live) == want
	})
	s.t.Logf("%s: %d versions, %d starts", spec.name, current.Version+1, len(s.starts(spec.name)))
}

// checkBatches checks that each batch job that was acknowledged or has started exists, and has one run.
func (s *scenario) checkBatches(batches []submitted) {
	list := callUntilAnswered(s, "the jobs", func(ctx context.Context, c pb.ControlClient) (*pb.ListJobsResponse, error) {
		return c.ListJobs(ctx, &pb.ListJobsRequest{})
	})
	exists := map[string]bool{}
	for _, j := range list.Jobs {
		exists[j.Name] = true
	}

	outcomes := map[pb.Run_State]int{}
	acknowledged := 0
	for _, b := range batches {
		if b.receipt != nil {
			acknowledged++
		}
		if !exists[b.name] {
			if b.receipt != nil || len(s.starts(b.name)) > 0 {
				s.t.Errorf("%s is gone: its receipt was {%s}, and its starts %+v", b.name, b.receipt, s.starts(b.name))
			}
			continue
		}
		runs := s.checkRuns(b.job, outcomes)
		if len(runs) != 1 {
			s.t.Errorf("%s has %d runs", b.name, len(runs))
		}
	}
	s.t.Logf("batch: %d submitted, %d acknowledged: %v", len(batches), acknowledged, outcomes)
	if outcomes[pb.Run_succeeded] == 0 {
		s.t.Error("no batch job got through")
	}
}

// checkSchedule checks that a schedule has one record for each second.
func (s *scenario) checkSchedule(spec job) {
	outcomes := map[pb.Run_State]int{}
	runs := s.checkRuns(spec, outcomes)
	slices.SortFunc(runs, func(a, b *pb.Run) int { return a.Due.AsTime().Compare(b.Due.AsTime()) })
	for i := 1; i < len(runs); i++ {
		// One record may stand for a span of due times.
		last := cmp.Or(runs[i-1].LastDue, runs[i-1].Due)
		if runs[i].Due.AsTime().Sub(last.AsTime()) != time.Second {
			s.t.Errorf("%s: after {%s} comes {%s}", spec.name, runs[i-1], runs[i])
		}
	}
	s.t.Logf("%s: %v", spec.name, outcomes)
	if outcomes[pb.Run_succeeded] == 0 {
		s.t.Errorf("no run of %s got through", spec.name)
	}
}

// checkRuns waits for a job's runs to end, checks their records against the journal, and adds them to outcomes.
func (s *scenario) checkRuns(spec job, outcomes map[pb.Run_State]int) []*pb.Run {
	liveRuns := func() []*pb.Run {
		return slices.DeleteFunc(s.runs(spec.name), func(r *pb.Run) bool { return !r.Live() })
	}
	await(s.t, "the end of the runs of "+spec.name, liveRuns, func(live []*pb.Run) bool { return len(live) == 0 })
	s.awaitOnly(spec.name)

	neverRetried := spec.group == noRetry && spec.restart == ""
	byDue := map[string][]taskStart{}
	for _, c := range s.starts(spec.name) {
		for _, earlier := range byDue[c.due] {
			if neverRetried || earlier.runAttempt == c.runAttempt || earlier.run != c.run {
				s.t.Errorf("%s ran twice: %+v and %+v", spec.name, earlier, c)
			}
		}
		byDue[c.due] = append(byDue[c.due], c)
	}

	runs := s.runs(spec.name)
	for _, run := range runs {
		due := run.Due.AsTime().Format(time.RFC3339)
		starts := byDue[due]
		delete(byDue, due)
		outcomes[run.State]++
		switch {
		case run.State == pb.Run_succeeded && len(starts) == 0:
			s.t.Errorf("%s never ran, and its record is {%s}", spec.name, run)
		case run.State != pb.Run_succeeded && run.Cause == "":
			s.t.Errorf("a run of %s does not say why it did not succeed: %s", spec.name, run)
		case len(starts) == 0: // It never ran, and its record says why.
		case starts[0].run != run.Id || run.Slots == 0:
			s.t.Errorf("%s ran as %+v, and its record is {%s}", spec.name, starts, run)
		}
	}
	for _, starts := range byDue {
		s.t.Errorf("%s ran with no record: %+v", spec.name, starts)
	}
	return runs
}
