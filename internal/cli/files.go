package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/term"

	"muster/internal/job"
	"muster/internal/job/hcl"
)

// readInterruptibly calls read, but returns at once when ctx ends. The read
// itself cannot be cancelled, and lasts until the process exits.
func readInterruptibly(ctx context.Context, read func() ([]byte, error)) ([]byte, error) {
	type result struct {
		content []byte
		err     error
	}
	done := make(chan result, 1)
	go func() {
		content, err := read()
		done <- result{content: content, err: err}
	}()

	select {
	case r := <-done:
		return r.content, r.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// readFile reads a file, or standard input for "-". The name is what messages call it.
func (in *invocation) readFile(path string) (name string, content []byte, err error) {
	name = path
	read := func() ([]byte, error) { return hcl.ReadFile(path) }
	if path == "-" {
		name = "standard input"
		read = func() ([]byte, error) { return hcl.ReadLimited(in.stdin) }
		if term.IsTerminal(int(in.stdin.Fd())) {
			in.notef("Reading standard input, until Ctrl-D.")
		}
	}

	content, err = readInterruptibly(in.ctx, read)
	if err != nil && in.ctx.Err() == nil {
		return "", nil, exitf(exitUsage, "%v", err)
	}
	return name, content, err
}

// readTextFile is readFile for text, in whichever encoding an editor has saved it.
func (in *invocation) readTextFile(path string) (name, text string, err error) {
	name, content, err := in.readFile(path)
	if err != nil {
		return "", "", err
	}
	if len(content) > job.MaxSize {
		return "", "", exitf(exitUsage, "%s is larger than the limit of 1 MiB; split it", name)
	}
	text, err = hcl.DecodeText(name, content)
	return name, text, err
}

// readJobFile reads a job file with the variables that the flags and the
// environment give it, and prints its warnings.
func (in *invocation) readJobFile(path string) (*hcl.File, error) {
	name, content, err := in.readFile(path)
	if err != nil {
		return nil, err
	}
	job, err := hcl.Read(name, content, hcl.Inputs{
		Namespace: in.String("namespace"),
		Dir:       filepath.Dir(name),
		LimitCost: true,
		Environ:   os.Environ(),
		VarFiles:  in.StringSlice("var-file"),
		Vars:      in.StringSlice("var"),
	})
	if err != nil {
		return nil, err
	}
	for _, warning := range job.Warnings {
		in.warnf("%s", warning)
	}
	return job, nil
}

// checkNotExist refuses a path that is taken. Any other fault shows when the file is written.
func checkNotExist(path, advice string) error {
	if _, err := os.Lstat(path); err == nil {
		return exitf(exitUsage, "%s is in the way; %s", path, advice)
	}
	return nil
}

// fileError says what could not be done to a path, without the name of the system call.
func fileError(verb, path string, err error) error {
	return fmt.Errorf("cannot %s %s: %w", verb, path, cmp.Or(errors.Unwrap(err), err))
}
