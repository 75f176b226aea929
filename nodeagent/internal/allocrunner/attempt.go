package allocrunner

import (
	"context"
	"errors"

	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/taskenv"
	"muster/pb"
)

// attempt is one try at starting a task. One helper owns it, and passes it from hook to hook.
type attempt struct {
	*taskSnapshot
	number      uint32
	showWaiting func(string) // posts to the loop
	waitingFor  string       // what was last shown

	// The hooks fill these in, each for those that come after it.
	user      *pb.User
	secretEnv *taskenv.Env // env with the variables that templates set; nil for a task with no templates
	volumes   []*pb.Mount
	task      *driver.Task // what the driver is to start
}

// currentEnv returns the environment as the hooks have made it so far.
func (a *attempt) currentEnv() *taskenv.Env {
	if a.secretEnv != nil {
		return a.secretEnv
	}
	return a.env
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
	env := a.currentEnv()
	if _, ok := errors.AsType[fatalError](err); ok {
		return nil, env.RedactError(err)
	}
	if ctx.Err() != nil {
		return nil, nil
	}
	if err != nil {
		setback := &pb.Exit_Setback{Setback: driver.Cause(env.RedactError(err))}
		return &pb.Process{Attempt: a.number, Exit: &pb.Exit{How: setback}}, nil
	}

	process, err := a.start(runnerCtx)
	switch how := process.GetExit().GetHow().(type) {
	case *pb.Exit_StartError:
		how.StartError = env.Redact(how.StartError)
	case *pb.Exit_Setback:
		how.Setback = env.Redact(how.Setback)
	}
	return process, env.RedactError(err)
}

func (a *attempt) start(ctx context.Context) (process *pb.Process, err error) {
	if !a.driver.FastStart {
		return a.driver.Start(ctx, a.task)
	}
	a.config.Starts.RunUrgent(func() { process, err = a.driver.Start(ctx, a.task) })
	return process, err
}
