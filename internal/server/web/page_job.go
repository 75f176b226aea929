package web

import (
	"cmp"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// versionsLimit is how many versions are shown at a time.
const versionsLimit = 20

// jobView is the data of the template "job".
type jobView struct {
	*pb.JobStatus
	User    user
	Buttons []button
	// Tab is the last part of the page's path, and is empty for the status.
	Tab string

	// Each tab fills those of these fields that it shows.
	ProblemList []problemView
	Usage       *usageView
	Timeline    *timeline
	AllocList   list[*pb.Alloc]
	RunList     list[runRow]
	Versions    list[versionRow]
	Log         logView
	Events      list[*pb.EventEntry]
	File        *pb.GetVersionResponse
	Comparison  comparison
	// EditAction is where the editor sends its text for a plan.
	EditAction string
}

// IsBatch reports whether the job's work comes in runs.
func (v *jobView) IsBatch() bool {
	return v.Job.Type == pb.JobSpec_batch || v.Job.Type == pb.JobSpec_sysbatch
}

// Rollout returns the deployment to show. A stopped job has none, as its last one is out of date.
func (v *jobView) Rollout() *pb.Deployment {
	if v.Job.State == pb.Job_stopped {
		return nil
	}
	return v.Deployment
}

func (v *jobView) jobRef() *pb.JobRef {
	return &pb.JobRef{Namespace: v.Job.Namespace, Name: v.Job.Name}
}

// actions returns the actions that make sense in the job's state.
func (v *jobView) actions() []*action {
	if v.Job.State == pb.Job_stopped {
		return []*action{startAction}
	}

	var actions []*action
	if v.Deployment.GetState() == pb.Deployment_awaiting_promotion {
		actions = append(actions, promoteAction)
	}
	switch {
	case v.Job.Paused:
		actions = append(actions, resumeAction, triggerAction)
	case v.Job.LaunchesItself && v.Job.State != pb.Job_complete:
		actions = append(actions, triggerAction, pauseAction)
	case v.IsBatch():
		actions = append(actions, triggerAction)
	case v.Job.Type == pb.JobSpec_service:
		actions = append(actions, scaleAction, restartAction)
	default:
		actions = append(actions, restartAction)
	}
	return append(actions, stopAction)
}

// jobPage returns the builder of one tab of a job's page. It fetches what all
// tabs show, and has fillTab add the rest.
func jobPage(fillTab func(*request, *jobView) error) pageBuilder {
	return func(r *request) (page, error) {
		job := &pb.JobRef{Namespace: r.pathValue("namespace"), Name: r.pathValue("job")}
		s, err := r.control.GetJob(r.ctx, &pb.GetJobRequest{Job: job, MaxAllocs: 1})
		if err != nil {
			return page{}, err
		}

		view := &jobView{JobStatus: s, User: r.user}
		view.Buttons = r.buttons(jobTarget(s.Job), view.actions()...)
		if err := fillTab(r, view); err != nil {
			return page{}, err
		}
		return page{Title: s.Job.Name, Section: "/jobs", template: "job", data: view}, nil
	}
}

func statusTab(r *request, view *jobView) (err error) {
	view.ProblemList = problemViews(view.Problems)
	view.Usage, err = r.jobUsage(view.Job)
	if err != nil {
		return err
	}

	if view.IsBatch() {
		found, err := r.control.ListRuns(r.ctx, &pb.ListRunsRequest{Job: view.jobRef(), PageSize: maxTimelineRuns})
		if err != nil {
			return err
		}
		view.Timeline = newTimeline(found.Runs, view.NextDue, time.Now())
		view.RunList = list[runRow]{Items: r.newRunRows(view.Runs)}
	}

	query := r.listQuery()
	query.Owner = &pb.FindRequest_Job{Job: view.jobRef()}
	view.AllocList, err = r.findAllocs(query)
	return err
}

func runsTab(r *request, view *jobView) (err error) {
	view.Tab = "runs"
	query := r.listQuery()
	query.Owner = &pb.FindRequest_Job{Job: view.jobRef()}
	view.RunList, err = r.findRuns(query)
	return err
}

// versionRow is a version with what it changed, and its buttons.
type versionRow struct {
	*pb.VersionSummary
	Changes []settingDiff
	Buttons []button
}

func versionsTab(r *request, view *jobView) error {
	view.Tab = "versions"
	history, err := r.control.GetHistory(r.ctx, &pb.GetHistoryRequest{Job: view.jobRef(), Diff: true})
	if err != nil {
		return err
	}
	query := r.listQuery()
	query.Limit = versionsLimit

	var rows []versionRow
	for _, version := range applyOffsetAndLimit(query, history.Versions) {
		row := versionRow{VersionSummary: version, Changes: newSettingDiffs(version.Diff)}
		if !version.Current {
			target := jobTarget(view.Job)
			target.Set("version", formatUint(version.Version))
			row.Buttons = r.buttons(target, revertAction)
		}
		rows = append(rows, row)
	}
	view.Comparison = newComparison(history)
	view.Versions = newList(r, query, rows, uint32(len(history.Versions)))
	return nil
}

func logsTab(_ *request, view *jobView) error {
	view.Tab = "logs"
	allocs := view.Job.AllocsLive
	if allocs == 0 {
		allocs = uint32(len(view.Allocs)) + view.AllocsOmitted // The output is that of the ended ones.
	}
	view.Log = newLogView(view.jobRef(), allocs, true)
	return nil
}

func eventsTab(r *request, view *jobView) (err error) {
	view.Tab = "events"
	query := r.listQuery()
	query.Owner = &pb.FindRequest_Job{Job: view.jobRef()}
	view.Events, err = r.findEvents(query)
	return err
}

func fileTab(r *request, view *jobView) (err error) {
	view.Tab = "file"
	view.File, err = r.control.GetVersion(r.ctx, &pb.GetVersionRequest{Job: view.jobRef(), Version: r.formValue("version")})
	return err
}

func editTab(r *request, view *jobView) error {
	if !r.user.CanOperate() {
		return status.Errorf(codes.PermissionDenied, "this needs a token with the role operator, and this one has %s", r.user.Role)
	}
	err := fileTab(r, view)
	view.Tab = "edit"
	view.EditAction = "/ask/" + runFileAction.name + "?" + jobTarget(view.Job).Encode()
	return err
}

// comparison is the choice of two versions, and how their files differ.
type comparison struct {
	// Versions are those to choose from, newest first.
	Versions []uint32
	From, To uint32
	Lines    []diffLine
}

// newComparison chooses the newest two.
func newComparison(history *pb.History) comparison {
	var c comparison
	for _, version := range history.Versions {
		c.Versions = append(c.Versions, version.Version)
	}
	if len(c.Versions) > 0 {
		c.From, c.To = c.Versions[min(1, len(c.Versions)-1)], c.Versions[0]
	}
	return c
}

func compareTab(r *request, view *jobView) error {
	view.Tab = "compare"
	history, err := r.control.GetHistory(r.ctx, &pb.GetHistoryRequest{Job: view.jobRef()})
	if err != nil {
		return err
	}
	c := newComparison(history)
	old, err := r.control.GetVersion(r.ctx, &pb.GetVersionRequest{Job: view.jobRef(), Version: cmp.Or(r.formValue("old"), formatUint(c.From))})
	if err != nil {
		return err
	}
	next, err := r.control.GetVersion(r.ctx, &pb.GetVersionRequest{Job: view.jobRef(), Version: cmp.Or(r.formValue("new"), formatUint(c.To))})
	if err != nil {
		return err
	}
	c.From, c.To, c.Lines = old.Version.Version, next.Version.Version, diffTexts(old.File, next.File)
	view.Comparison = c
	return nil
}
