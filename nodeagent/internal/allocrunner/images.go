package allocrunner

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/internal/job"
	"muster/nodeagent/internal/allocdir"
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

// PullImages pulls the images of a group whose allocs have yet to be placed, one after another, and tells waiting
// what it waits for. If they differ by the alloc's index, it pulls those of every index. A [driver.RefusedError] stays one.
func PullImages(ctx context.Context, config *Config, alloc *Alloc, waiting func(string)) error {
	for _, first := range imageSnapshots(config, alloc) {
		var firstImage *pb.Task
		for index := range max(alloc.Group.Count, 1) {
			s := newSnapshot(config, withIndex(alloc, index), alloc.Group.Task(first.spec.Name), 1)
			env, err := s.previewImageEnv(ctx, waiting)
			if err != nil {
				return err
			}
			if env == nil || proto.Equal(s.imageSpec(env), firstImage) {
				break
			}
			firstImage = cmp.Or(firstImage, s.imageSpec(env))
			if err := s.pullImage(ctx, env, waiting); err != nil {
				return err
			}
		}
	}
	return nil
}

func withIndex(alloc *Alloc, index uint32) *Alloc {
	assignment := proto.CloneOf(alloc.Assignment)
	assignment.Placed.Index = index
	return &Alloc{Assignment: assignment, Job: alloc.Job, Group: alloc.Group}
}

// previewImageEnv returns the variables for the task's image, whose name or password may come from a template.
// It returns nil if only the alloc can find them out, as when another of its tasks writes that template.
func (s *taskSnapshot) previewImageEnv(ctx context.Context, waiting func(string)) (*taskenv.Env, error) {
	if isResolved(s.imageSpec(s.env)) {
		return s.env, nil
	}

	readsFile := slices.ContainsFunc(s.spec.Templates, func(t *pb.Template) bool { return t.Env && t.Source != "" })
	if readsFile && len(s.spec.Artifacts) > 0 {
		scratch, err := allocdir.NewScratch(s.config.DataDir)
		if err != nil {
			return nil, err
		}
		defer func() { _ = scratch.Remove() }() // What is left goes when the agent next starts.
		s.dir = scratch.Task(s.spec.Name)
		if err := s.dir.Build(allocdir.Access{}); err != nil {
			return nil, err
		}
		if err := s.fetchArtifacts(ctx, scratch.Notes(s.spec.Name), waiting); err != nil {
			return nil, err
		}
	}

	waiting("waiting for the leader to send what its templates read")
	config := template.Config{Watch: s.config.Watch, Limiter: s.config.memory.templateLimiter(), Clock: s.config.Clock}
	env, complete, err := template.PreviewEnv(ctx, config, templateTask(s))
	if err != nil {
		return nil, err
	}
	if !complete && !isResolved(s.imageSpec(env)) {
		return nil, nil
	}
	return env, nil
}

func (s *taskSnapshot) pullImage(ctx context.Context, env *taskenv.Env, waiting func(string)) error {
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
