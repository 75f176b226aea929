package jobspec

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

// TrialCommand is the hidden command that calls RunTrial.
const TrialCommand = "trial"

// trials bounds how many run at once, and so their memory.
var trials = make(chan struct{}, 2)

// ParseUntrusted is Parse for a process that must outlive any file. One that
// computes is first tried in a child process, which can end if it costs too much.
func ParseUntrusted(ctx context.Context, source *pb.Source) (*Job, error) {
	r, err := readerOf(source)
	if err != nil {
		return nil, err
	}
	body := r.parse(r.source.Filename, r.source.Text)
	if body != nil && !r.plain(body) {
		if err := trial(ctx, source); err != nil {
			return nil, err
		}
	}
	return r.job(body)
}

func trial(ctx context.Context, source *pb.Source) error {
	request, err := proto.Marshal(source)
	if err != nil {
		return err
	}
	select {
	case trials <- struct{}{}:
		defer func() { <-trials }()
	case <-ctx.Done():
		return ctx.Err()
	}
	child := exec.CommandContext(ctx, "/proc/self/exe", TrialCommand) // still this build if the file has been replaced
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
		return &Error{problems}
	}
	return nil
}

// RunTrial is the child of ParseUntrusted. It reads a Source and writes what is
// wrong with it. The process must then end.
func RunTrial(in io.Reader, out io.Writer) error {
	request, err := ReadLimited(in)
	if err != nil {
		return err
	}
	source := &pb.Source{}
	if err := proto.Unmarshal(request, source); err != nil {
		return err
	}
	r, err := readerOf(source)
	if err != nil {
		return err
	}
	var problems []Problem
	_, err = r.watch(r.read)
	if bad, ok := errors.AsType[*Error](err); ok {
		problems = bad.Problems
	}
	return json.NewEncoder(out).Encode(problems)
}
