package hcl

import (
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/job"
	"muster/pb"
)

// Command is what `muster run -- COMMAND` was given.
type Command struct {
	Name string
	// Type is the name of one of the four types of job.
	Type  string
	Count uint32
	// Cron and Retries are for batch work.
	Cron    string
	Retries uint32
	// With an Image the task is a container, and Argv may be empty.
	Image string
	Argv  []string
}

// Text returns the job file that the command stands for.
func (c Command) Text() string { return Write(c.draft(), nil).Text }

func (c Command) draft() job.Draft {
	task := c.task()
	group := &pb.Group{Name: "main", Count: c.Count, Tasks: []*pb.Task{task}}
	spec := &pb.JobSpec{Name: c.Name, Type: pb.JobSpec_Type(pb.JobSpec_Type_value[c.Type]), Groups: []*pb.Group{group}}
	if c.Cron != "" {
		spec.Periodic = &pb.Periodic{Crons: []string{c.Cron}}
	}
	draft := job.NewDraft(spec)
	draft.Settings.Give("groups[0].count", "groups[0].reschedule.attempts", "groups[0].tasks[0].restart.attempts")
	if len(c.Argv) > 0 {
		draft.Settings.Give(job.Path("groups[0].tasks[0]").Field(task.DriverName()).Field("command"))
	}

	// The interval is long enough for the attempts never to be counted afresh.
	interval, delay := durationpb.New(87600*time.Hour), durationpb.New(time.Second)
	update := &pb.Update{MinHealthyTime: durationpb.New(time.Second), ProgressDeadline: durationpb.New(0)}
	switch spec.Type {
	case pb.JobSpec_batch:
		task.Restart = &pb.Restart{Attempts: 0}
		group.Reschedule = &pb.Reschedule{Attempts: c.Retries, Interval: interval, Delay: delay}
	case pb.JobSpec_sysbatch:
		task.Restart = &pb.Restart{Attempts: c.Retries, Interval: interval, Delay: delay}
	case pb.JobSpec_system:
		// All nodes are updated at once.
		update.Stagger = durationpb.New(0)
		draft.Settings.Give("groups[0].update.max_parallel")
		group.Update = update
	default:
		group.Update = update
	}
	return draft
}

func (c Command) task() *pb.Task {
	var program string
	var args []string
	if len(c.Argv) > 0 {
		program, args = c.Argv[0], c.Argv[1:]
	}

	task := &pb.Task{Name: "main"}
	if c.Image != "" {
		task.Driver = &pb.Task_Docker{Docker: &pb.Docker{Image: c.Image, Command: program, Args: args}}
	} else {
		task.Driver = &pb.Task_RawExec{RawExec: &pb.RawExec{Command: program, Args: args, OrExec: true}}
	}
	return task
}
