package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/job/hcl"
)

// These are the exit codes. The last three are those of timeout(1) and the
// shell, so that they are unlikely to be a task's own.
const (
	exitFailed         = 1
	exitUsage          = 2   // The arguments or the job file are wrong.
	exitNoRoom         = 3   // The job is accepted, but fits nowhere.
	exitAwaitPromotion = 4   // The canaries are healthy, and wait for `muster promote`.
	exitTimeout        = 124 // The --timeout has passed, and the work goes on.
	exitNotRun         = 125 // A task or a command gave no exit code of its own.
	exitInterrupted    = 130
)

// exitError is an error with its own exit code. An empty message prints nothing.
type exitError struct {
	code    int
	message string
}

func (e *exitError) Error() string { return e.message }

func exitf(code int, format string, args ...any) error {
	return &exitError{code: code, message: fmt.Sprintf(format, args...)}
}

// flagError says that a flag has a bad value. The name is kept apart from the
// problem, so that a value from the config file can be reported as that file
// spells it.
type flagError struct {
	flag string
	// problem completes a sentence that begins with the flag's name.
	problem string
}

func (e *flagError) Error() string { return "--" + e.flag + " " + e.problem }

func flagErrorf(flag, format string, args ...any) error {
	return &flagError{flag: flag, problem: fmt.Sprintf(format, args...)}
}

// argsError reports arguments that do not have a command's form, and shows the
// form with an example.
func argsError(fullName string, c *command, problem string) error {
	form := strings.TrimSpace(fullName + " " + c.args)
	return exitf(exitUsage, "%s; the form is: %s\n%s", problem, form, c.exampleText())
}

// argsErrorf is argsError for the command that is running.
func (in *invocation) argsErrorf(format string, args ...any) error {
	return argsError(in.Command.HelpName, in.command, fmt.Sprintf(format, args...))
}

// exitStatus returns the exit code for a command's error, and the message to print.
func exitStatus(ctx context.Context, err error) (code int, message string) {
	if exit, ok := errors.AsType[*exitError](err); ok {
		return exit.code, err.Error()
	}
	if _, ok := errors.AsType[*flagError](err); ok {
		return exitUsage, err.Error()
	}
	if _, ok := errors.AsType[*hcl.Error](err); ok {
		return exitUsage, err.Error()
	}
	if ctx.Err() != nil {
		return exitInterrupted, ""
	}

	s := status.Convert(err)
	if s.Code() == codes.InvalidArgument {
		return exitUsage, s.Message()
	}
	return exitFailed, s.Message()
}

// ignoreInterrupt drops the error of a command that was given --follow and then
// interrupted, because Ctrl-C is how such a command normally ends.
func (in *invocation) ignoreInterrupt(err error) error {
	if in.ctx.Err() != nil && in.Bool("follow") {
		return nil
	}
	return err
}
