package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/term"

	"muster/internal/job/jobspec"
)

// interruptible ends a wait for input at Ctrl-C. The read itself cannot be called off, and lasts until the exit.
func interruptible(ctx context.Context, read func() ([]byte, error)) ([]byte, error) {
	var content []byte
	done := make(chan error, 1)
	go func() {
		var err error
		content, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return content, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// readFile reads a file, or standard input for "-", and returns what to call it.
func (in *invocation) readFile(path string) (name string, content []byte, err error) {
	if name = path; path == "-" {
		name = "standard input"
		if term.IsTerminal(int(in.stdin.Fd())) {
			in.say("Reading standard input, until Ctrl-D.")
		}
	}
	content, err = interruptible(in.ctx, func() ([]byte, error) {
		if path == "-" {
			return jobspec.ReadLimited(in.stdin)
		}
		return jobspec.ReadFile(path)
	})
	if err != nil && in.ctx.Err() == nil {
		err = exitf(exitUsage, "%v", err)
	}
	return name, content, err
}

// checkNew refuses a path that something has. Any other fault shows when it is written.
func checkNew(path, advice string) error {
	if _, err := os.Lstat(path); err == nil {
		return exitf(exitUsage, "%s is in the way; %s", path, advice)
	}
	return nil
}

// cannot says what could not be done to a path, without the name of the system call.
func cannot(verb, path string, err error) error {
	return fmt.Errorf("cannot %s %s: %w", verb, path, cmp.Or(errors.Unwrap(err), err))
}

// readJob reads a job file, and prints its warnings.
func (in *invocation) readJob(path string) (*jobspec.Job, error) {
	path, content, err := in.readFile(path)
	if err != nil {
		return nil, err
	}
	file, err := jobspec.Read(path, content, jobspec.Inputs{
		Namespace: in.String("namespace"), Dir: filepath.Dir(path), Watch: true,
		Environ: os.Environ(), VarFiles: in.StringSlice("var-file"), Vars: in.StringSlice("var"),
	})
	if err != nil {
		return nil, err
	}
	for _, warning := range file.Warnings {
		in.say("warning: %s", warning)
	}
	return file, nil
}

// readText is readFile for text, however an editor has saved it.
func (in *invocation) readText(path string) (name, text string, err error) {
	name, content, err := in.readFile(path)
	if err != nil {
		return name, "", err
	} else if len(content) > jobspec.MaxSize {
		return name, "", exitf(exitUsage, "%s is larger than the limit of 1 MiB; split it", name)
	}
	text, err = jobspec.Text(name, content)
	return name, text, err
}
