package web

import (
	"cmp"
	"slices"
	"strconv"

	"muster/pb"
)

// jobView is a job's page. Of the fields after Tab, each tab fills its own.
type jobView struct {
	*pb.JobStatus
	Who     viewer
	Buttons []button
	Tab     string

	Problems []problem
	Timeline *timeline
	Allocs   list[*pb.Alloc]
	RunRows  list[runRow]
	Versions list[versionRow]
	Log      logView
	Events   list[*pb.EventEntry]
	File     *pb.GetVersionResponse
}

// Batch reports whether the job's work comes in runs.
func (j *jobView) Batch() bool {
	return j.Job.Type == pb.JobSpec_batch || j.Job.Type == pb.JobSpec_sysbatch
}

// Rollout returns the deployment, if it still says something.
func (j *jobView) Rollout() *pb.Deployment {
	if j.Job.State == pb.Job_stopped {
		return nil
	}
	return j.Deployment
}

func (j *jobView) ref() *pb.JobRef { return &pb.JobRef{Namespace: j.Job.Namespace, Name: j.Job.Name} }

// reasonsShown is how many allocs a problem names.
const reasonsShown = 3

func jobPage(tab func(*visit, *jobView) error) builder {
	return func(v *visit) (page, error) {
		s, err := v.control.GetJob(v.ctx, &pb.GetJobRequest{Job: &pb.JobRef{Namespace: v.path("namespace"), Name: v.path("job")}, MaxAllocs: reasonsShown})
		if err != nil {
			return page{}, err
		}
		j := &jobView{JobStatus: s, Who: v.who}
		j.Buttons = v.offer(jobTarget(s.Job), j.actions()...)
		return page{s.Job.Name, "/jobs", "job", j}, tab(v, j)
	}
}

// actions returns those that make sense in the job's state.
func (j *jobView) actions() (all []*action) {
	switch job := j.Job; {
	case job.State == pb.Job_stopped:
		return []*action{start}
	case job.Paused:
		all = []*action{resume, trigger}
	case len(j.NextDue) > 0:
		all = []*action{trigger, pause}
	case j.Batch():
		all = []*action{trigger}
	case job.Type == pb.JobSpec_service:
		all = []*action{scale, restart}
	default:
		all = []*action{restart}
	}
	if j.Deployment.GetState() == pb.Deployment_awaiting_promotion {
		all = slices.Insert(all, 0, promote)
	}
	return append(all, stop)
}

func allocsTab(v *visit, j *jobView) (err error) {
	j.Problems = v.jobProblems(j.JobStatus)
	for i := range j.Problems {
		j.Problems[i].Buttons = nil // they are at the top of the page
	}
	if j.Batch() {
		runs, err := v.control.ListRuns(v.ctx, &pb.ListRunsRequest{Job: j.ref(), PageSize: timelineRuns})
		if err != nil {
			return err
		}
		j.Timeline = newTimeline(runs.Runs, j.NextDue)
		j.RunRows = list[runRow]{Items: v.runRows(j.Runs)}
	}
	req := v.find()
	req.Owner = &pb.FindRequest_Job{Job: j.ref()}
	j.Allocs, err = v.findAllocs(req)
	return err
}

type runRow struct {
	*pb.Run
	Buttons []button
}

func (v *visit) runRows(runs []*pb.Run) (rows []runRow) {
	for _, r := range runs {
		row := runRow{Run: r}
		if r.Live() && r.Cause == "" {
			row.Buttons = v.offer(target{"run": {r.Id}}, cancelRun)
		}
		rows = append(rows, row)
	}
	return rows
}

func runsTab(v *visit, j *jobView) error {
	req := v.find()
	runs, err := v.control.ListRuns(v.ctx, &pb.ListRunsRequest{Job: j.ref(), PageSize: req.Offset + req.Limit})
	shown := cut(v, req, runs.GetRuns()).Items
	j.Tab, j.RunRows = "runs", listOf(v, req, v.runRows(shown), uint32(len(runs.GetRuns()))+runs.GetRunsOmitted())
	return err
}

type versionRow struct {
	*pb.VersionSummary
	Changes []change
	Buttons []button
}

const versionsShown = 20

func versionsTab(v *visit, j *jobView) error {
	history, err := v.control.GetHistory(v.ctx, &pb.GetHistoryRequest{Job: j.ref(), Diff: true})
	req := v.find()
	req.Limit = versionsShown
	var rows []versionRow
	for _, version := range cut(v, req, history.GetVersions()).Items {
		row := versionRow{VersionSummary: version, Changes: changesOf(version.Diff)}
		if !version.Current {
			to := jobTarget(j.Job)
			to["version"] = []string{strconv.Itoa(int(version.Version))}
			row.Buttons = v.offer(to, revert)
		}
		rows = append(rows, row)
	}
	j.Tab, j.Versions = "versions", listOf(v, req, rows, uint32(len(history.GetVersions())))
	return err
}

func logsTab(_ *visit, j *jobView) error {
	j.Tab, j.Log = "logs", newLogView(j.ref(), cmp.Or(j.Job.AllocsLive, uint32(len(j.JobStatus.Allocs))+j.AllocsOmitted), true)
	return nil
}

func eventsTab(v *visit, j *jobView) (err error) {
	req := v.find()
	j.Tab, req.Owner = "events", &pb.FindRequest_Job{Job: j.ref()}
	j.Events, err = v.findEvents(req)
	return err
}

func fileTab(v *visit, j *jobView) (err error) {
	j.Tab = "file"
	j.File, err = v.control.GetVersion(v.ctx, &pb.GetVersionRequest{Job: j.ref(), Version: v.param("version")})
	return err
}
