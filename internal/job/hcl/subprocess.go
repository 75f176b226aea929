package hcl

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// SubprocessCommand is the hidden command that the child of ParseUntrusted runs.
const SubprocessCommand = "trial"

// subprocessSlots bounds how many children run at once, and so their memory.
var subprocessSlots = make(chan struct{}, 2)

// ParseUntrusted is Parse for a process that must survive any file. A file that
// computes values is first read in a child process, which exits if that costs too much.
func ParseUntrusted(ctx context.Context, source *pb.Source) (*File, error) {
	r, err := newSourceReader(source)
	if err != nil {
		return nil, err
	}

	body := r.parse(r.source.Filename, r.source.Text)
	if body != nil && !r.isTrivial(body) {
		if err := checkInSubprocess(ctx, source); err != nil {
			return nil, err
		}
	}
	return r.evaluateFile(body)
}

// checkInSubprocess has a child process read source, and returns what it found wrong.
func checkInSubprocess(ctx context.Context, source *pb.Source) error {
	request, err := proto.Marshal(source)
	if err != nil {
		return err
	}
	select {
	case subprocessSlots <- struct{}{}:
		defer func() { <-subprocessSlots }()
	case <-ctx.Done():
		return ctx.Err()
	}

	// This path leads to the running build, even if its file has been replaced.
	child := exec.CommandContext(ctx, "/proc/self/exe", SubprocessCommand)
	child.Stdin = bytes.NewReader(request)
	answer, err := child.Output()
	var problems []Problem
	if err == nil {
		err = json.Unmarshal(answer, &problems)
	}

	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		return fmt.Errorf("trying %s in a process of its own: %w", source.Filename, err)
	case len(problems) > 0:
		return &Error{Problems: problems}
	}
	return nil
}

// RunSubprocess is the child of ParseUntrusted. It reads a Source, and writes what is
// wrong with it. The process must then exit.
func RunSubprocess(in io.Reader, out io.Writer) error {
	request, err := ReadLimited(in)
	if err != nil {
		return err
	}
	source := &pb.Source{}
	if err := proto.Unmarshal(request, source); err != nil {
		return err
	}
	r, err := newSourceReader(source)
	if err != nil {
		return err
	}

	var problems []Problem
	_, err = r.withinLimits(r.read)
	if invalid, ok := errors.AsType[*Error](err); ok {
		problems = invalid.Problems
	}
	return json.NewEncoder(out).Encode(problems)
}
