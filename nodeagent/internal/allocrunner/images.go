package allocrunner

import (
	"context"

	"muster/internal/job"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/taskenv"
	"muster/nodeagent/internal/template"
	"muster/pb"
)

// This file deals with the images of an alloc from outside its runner, which need not exist.

// imageSnapshots returns the tasks of an alloc whose drivers keep images, as they are for their first attempts.
func imageSnapshots(config *Config, alloc *Alloc) []*taskSnapshot {
	var snapshots []*taskSnapshot
	for _, task := range alloc.Group.Tasks {
		if _, ok := config.driverOf(task).Driver.(driver.ImageStore); ok {
			snapshots = append(snapshots, newSnapshot(config, alloc, task, 1))
		}
	}
	return snapshots
}

func (s *taskSnapshot) imageStore() driver.ImageStore { return s.driver.Driver.(driver.ImageStore) }

// imageSpec returns the settings of the task's image, with each ${name} expanded that env knows.
func (s *taskSnapshot) imageSpec(env *taskenv.Env) *pb.Task {
	return taskenv.Resolve(env, s.imageStore().ImageSpec(s.spec))
}

func isResolved(spec *pb.Task) bool {
	resolved := true
	job.EachText(spec, func(_ job.Path, text string) { resolved = resolved && !job.IsUnresolved(text) })
	return resolved
}

// ImageTasks returns the image settings of an alloc's tasks. Each ${name} in them is expanded, unless a template sets it.
func ImageTasks(config *Config, alloc *Alloc) []*pb.Task {
	var tasks []*pb.Task
	for _, s := range imageSnapshots(config, alloc) {
		tasks = append(tasks, s.imageSpec(s.env))
	}
	return tasks
}

// PullImages pulls the images of an alloc that has yet to be placed, one after another, and
// tells waiting what it waits for. It writes no file. A [driver.RefusedError] stays one.
func PullImages(ctx context.Context, config *Config, alloc *Alloc, waiting func(string)) error {
	for _, s := range imageSnapshots(config, alloc) {
		if err := s.pullImage(ctx, waiting); err != nil {
			return err
		}
	}
	return nil
}

func (s *taskSnapshot) pullImage(ctx context.Context, waiting func(string)) error {
	// The image's name, or the password for its registry, may come from a template.
	env := s.env
	if !isResolved(s.imageSpec(env)) {
		waiting("waiting for the leader to send what its templates read")
		config := template.Config{Watch: s.config.Watch, Limiter: s.config.memory.templateLimiter(), Clock: s.config.Clock}
		var complete bool
		var err error
		env, complete, err = template.PreviewEnv(ctx, config, templateTask(s))
		if err != nil {
			return err
		}
		if !complete && !isResolved(s.imageSpec(env)) {
			return nil // Only the alloc can find out what to pull.
		}
	}

	task := &driver.Task{
		Ref:       &pb.TaskRef{Alloc: s.alloc.ID(), Task: s.spec.Name},
		Spec:      s.imageSpec(env),
		Namespace: s.alloc.Job.Namespace,
		Job:       s.alloc.Job.Name,
		Group:     s.alloc.Group.Name,
	}
	err := s.imageStore().Pull(ctx, task, func(what string) { waiting(env.Redact(what)) })
	if driver.IsRefusal(err) {
		return driver.RefusedError{Err: env.RedactError(err)}
	}
	return env.RedactError(err)
}
