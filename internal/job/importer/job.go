package importer

import (
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/job"
	"muster/internal/job/constraint"
	"muster/internal/job/hcl"
	"muster/pb"
)

// Job is one command that another scheduler runs. Its text is literal: a ${name}
// in it reaches the process as it is.
type Job struct {
	Name string
	// Comments go at the top of the file.
	Comments []string

	// The job runs on a schedule, or after its parent succeeds. With neither, it runs only by hand.
	Periodic *pb.Periodic
	Parent   string

	// NodeValues are those that a node must have, by names such as meta.rack.
	NodeValues map[string]string
	// The job runs on every node that suits it, or else on Count of them. Zero is one.
	EveryNode bool
	Count     int
	Meta      map[string]string
	Retries   int
	// Timeout bounds a run, unless it is zero or less.
	Timeout time.Duration

	Argv    []string
	Env     map[string]string
	WorkDir string
	// InHome starts the command in its HOME, in place of WorkDir.
	InHome bool
	// User is empty for the agent's own.
	User string
}

// retryInterval is so long that attempts are not counted afresh during a run.
const retryInterval = 365 * 24 * time.Hour

// The job has one group with one task.
const (
	groupPath job.Path = "groups[0]"
	taskPath  job.Path = "groups[0].tasks[0]"
)

func (j *Job) write() hcl.Written {
	comments := hcl.Comments{"": j.Comments}
	task := j.task(comments)
	group := &pb.Group{Name: "main", Tasks: []*pb.Task{task}}
	if j.Timeout > 0 {
		group.MaxRunDuration = durationpb.New(j.Timeout)
	}

	draft := job.NewDraft(&pb.JobSpec{Name: j.Name, Type: pb.JobSpec_batch, Groups: []*pb.Group{group}})
	if j.EveryNode {
		draft.Spec.Type = pb.JobSpec_sysbatch
	}
	j.setTrigger(draft.Spec)
	j.setPlacement(group, draft.Settings)
	j.setRetries(group, task, draft.Settings)
	return hcl.Write(draft, comments)
}

func (j *Job) setTrigger(spec *pb.JobSpec) {
	switch {
	case j.Periodic != nil:
		spec.Periodic = proto.CloneOf(j.Periodic)
		// Neither cron nor Dkron makes up for a missed time.
		spec.Periodic.CatchUp = pb.Periodic_none
	case j.Parent != "":
		spec.After = &pb.After{Jobs: []string{j.Parent}, On: pb.Outcome_success}
	default:
		spec.Parameterized = &pb.Parameterized{}
	}
}

func (j *Job) setPlacement(g *pb.Group, settings job.Settings) {
	for i, key := range slices.Sorted(maps.Keys(j.NodeValues)) {
		g.Constraints = append(g.Constraints, &pb.Constraint{Attribute: "${" + key + "}", Value: j.NodeValues[key]})
		settings.Give(groupPath.Field("constraints").Index(i).Field("value"))
	}
	if j.Count > 1 {
		g.Count = uint32(j.Count)
		g.Constraints = append(g.Constraints, &pb.Constraint{Operator: constraint.DistinctHosts, JobWide: true})
	}
}

// setRetries allows one start more than there are retries. Restarts and reschedules
// multiply, so only one of the two gets any.
func (j *Job) setRetries(g *pb.Group, t *pb.Task, settings job.Settings) {
	settings.Give(taskPath.Field("restart.attempts"), groupPath.Field("reschedule.attempts"))
	t.Restart = &pb.Restart{}
	if !j.EveryNode {
		g.Reschedule = &pb.Reschedule{}
	}
	if j.Retries == 0 {
		return
	}

	attempts, interval, delay := uint32(j.Retries), durationpb.New(retryInterval), durationpb.New(time.Second)
	if j.EveryNode {
		t.Restart = &pb.Restart{Attempts: attempts, Interval: interval, Delay: delay}
	} else {
		g.Reschedule = &pb.Reschedule{Attempts: attempts, Interval: interval, Delay: delay, DelayFunction: pb.Reschedule_constant}
	}
}

// task returns the job's task, and adds any comment that it needs.
func (j *Job) task(comments hcl.Comments) *pb.Task {
	escaper := newEscaper(j)
	config := &pb.RawExec{Command: escaper.escape(j.Argv[0]), WorkDir: escaper.escape(j.WorkDir)}
	if j.InHome {
		config.WorkDir = "${HOME}"
	}
	for _, arg := range j.Argv[1:] {
		config.Args = append(config.Args, escaper.escape(arg))
	}

	t := &pb.Task{
		Name:   "main",
		User:   j.User,
		Driver: &pb.Task_RawExec{RawExec: config},
		Env:    map[string]string{},
		Meta:   map[string]string{},
	}
	maps.Copy(t.Meta, j.Meta)
	for name, value := range j.Env {
		t.Env[name] = escaper.escape(value)
	}
	if escaper.used {
		t.Meta[escaper.key] = "$"
		path := taskPath.Field("meta").Field(escaper.key)
		comments[path] = []string{"Stands for the $ of each ${name} below that the node must leave alone."}
	}
	return t
}
