package allocrunner

import (
	"context"
	"errors"
	"fmt"

	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/taskenv"
	"muster/pb"
)

// attempt is one try at starting a task. One helper owns it, and passes it from hook to hook.
type attempt struct {
	*taskSnapshot
	number       uint32
	showWaiting  func(string) // posts to the loop
	showHeldBack func(bool)   // likewise
	waitingFor   string       // what was last shown

	// The hooks fill these in, each for those that come after it.
	user      *pb.User
	rendered  bool         // the task has templates, and their files are there
	secretEnv *taskenv.Env // env with the variables that those set, until dropLargeSecrets
	volumes   []*pb.Mount
	size      int          // of the variables and settings, once they are resolved
	task      *driver.Task // what the driver is to start, still without its variables and arguments
}

// currentEnv returns the environment as the hooks have made it so far.
func (a *attempt) currentEnv() *taskenv.Env {
	switch {
	case a.secretEnv != nil:
		return a.secretEnv
	case a.rendered:
		return a.fullEnv()
	}
	return a.env
}

// dropLargeSecrets is called before the attempt may have to wait. What the templates
// have set is from then on read again when it is needed, unless it is small.
func (a *attempt) dropLargeSecrets() {
	if a.secretEnv != nil && a.secretEnv.SecretBytes() > smallStart {
		a.secretEnv = nil
	}
}

// measure notes how many bytes the task's variables and settings come to, and refuses too many.
// It must be called before any of them is resolved as a whole.
func (a *attempt) measure() error {
	a.size = a.currentEnv().Size(&pb.Group{
		Network: a.alloc.Group.Network,
		Tasks:   []*pb.Task{{Driver: a.spec.Driver, Artifacts: a.spec.Artifacts}},
	})
	if a.size > taskenv.MaxSize {
		return fatalError{fmt.Errorf("with each ${name} resolved, the task's variables and settings are larger than "+
			"the limit of %d MiB; put large data in a template", taskenv.MaxSize>>20)}
	}
	return nil
}

// redactError is the RedactError of the current environment, which it does not load for no error.
func (a *attempt) redactError(err error) error {
	if err == nil {
		return nil
	}
	return a.currentEnv().RedactError(err)
}

// setWaiting says what the start waits for. That shows in the alloc's status if the start is slow.
func (a *attempt) setWaiting(what string) {
	if what != a.waitingFor {
		a.waitingFor = what
		a.showWaiting(a.currentEnv().Redact(what))
	}
}

// run runs the hooks, which end early if ctx does, and then starts the task, which only
// runnerCtx can interrupt. It returns nil if the start was given up, and an error if this
// node cannot run the task at all. A failure that another try may cure is the process's exit.
func (a *attempt) run(ctx, runnerCtx context.Context, hooks *hookList) (*pb.Process, error) {
	err := hooks.prepare(ctx, a)
	if _, ok := errors.AsType[fatalError](err); ok {
		return nil, a.redactError(err)
	}
	if ctx.Err() != nil {
		return nil, nil
	}
	if err != nil {
		setback := &pb.Exit_Setback{Setback: driver.Cause(a.redactError(err))}
		return &pb.Process{Attempt: a.number, Exit: &pb.Exit{How: setback}}, nil
	}

	release, ok := a.awaitMemory(ctx)
	if !ok {
		return nil, nil
	}
	defer release()

	env := a.currentEnv()
	process, err := a.start(runnerCtx, env)
	switch how := process.GetExit().GetHow().(type) {
	case *pb.Exit_StartError:
		how.StartError = env.Redact(how.StartError)
	case *pb.Exit_Setback:
		how.Setback = env.Redact(how.Setback)
	}
	return process, env.RedactError(err)
}

// awaitMemory waits until the node has room for the task's variables and arguments. It returns false if ctx ends first.
func (a *attempt) awaitMemory(ctx context.Context) (release func(), ok bool) {
	if a.size > smallStart {
		a.showWaiting("waiting for other tasks with large variables or arguments to start")
	}
	return a.config.memory.acquire(ctx, a.spec.DriverName(), a.size)
}

// start gives the driver a copy of the task with all that may be large, so that nothing holds that once the task runs.
func (a *attempt) start(ctx context.Context, env *taskenv.Env) (process *pb.Process, err error) {
	task := *a.task
	task.Spec = resolveForDriver(env, a.spec)
	task.Env = env.List()
	for _, command := range commandsOf(task.Spec) {
		a.makeExecutable(task.Spec, env, command)
	}

	if !a.driver.FastStart {
		return a.driver.Start(ctx, &task)
	}
	a.config.Starts.RunUrgent(func() { process, err = a.driver.Start(ctx, &task) })
	return process, err
}
