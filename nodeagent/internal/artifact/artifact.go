// Package artifact fetches a task's artifacts. Each is downloaded, checked and
// unpacked in a staging directory that the task cannot see, and only then copied
// to its destination. Every write goes through an os.Root, so no name or link
// can lead elsewhere.
package artifact

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// Owner is the user and the group that files are given to.
type Owner struct{ UID, GID int }

// Request is one artifact to fetch.
type Request struct {
	// Spec has every ${name} resolved. Its own destination is not used.
	Spec *pb.Artifact
	// Root is the directory that nothing is written outside of, and Destination is a path in it.
	Root        *os.Root
	Destination string
	// Owner may be nil, which leaves the files to the agent's user.
	Owner *Owner
	// Scratch is the path of a directory that Fetch makes, and removes again.
	Scratch string
	Limits  Limits
}

// Fetch puts an artifact in place. Its errors show no password or token of the source.
func Fetch(ctx context.Context, req Request) error {
	tooSlow := fmt.Errorf("it took longer than the limit of %s", textfmt.Duration(req.Limits.Time))
	ctx, cancel := context.WithTimeoutCause(ctx, req.Limits.Time, tooSlow)
	defer cancel()
	defer os.RemoveAll(req.Scratch)
	if err := req.fetch(ctx); err != nil {
		return fmt.Errorf("artifact %s: %w", DisplayName(req.Spec.Source), cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

// DisplayName returns a source without its query and its credentials, so that it may be shown.
func DisplayName(source string) string {
	source, _, _ = strings.Cut(source, "?")
	if scheme, rest, ok := strings.Cut(source, "://"); ok {
		source = scheme + "://" + rest[strings.LastIndex(rest, "@")+1:]
	}
	return textfmt.Truncate(source, 120)
}

// fetch stages the artifact, and then copies the part that is wanted to its destination.
func (req Request) fetch(ctx context.Context) error {
	stagingDir := filepath.Join(req.Scratch, "tree")
	if err := errors.Join(os.RemoveAll(req.Scratch), os.Mkdir(req.Scratch, 0o700), os.Mkdir(stagingDir, 0o755)); err != nil {
		return err
	}
	staging, err := os.OpenRoot(stagingDir)
	if err != nil {
		return err
	}
	defer staging.Close()

	if req.Spec.Git {
		err = req.stageGit(ctx, stagingDir)
	} else {
		err = req.stageHTTP(ctx, staging)
	}
	if err != nil {
		return err
	}

	wanted, err := openSubdirectory(staging, req.Spec.Subdirectory)
	if err != nil {
		return err
	}
	defer wanted.Close()
	w := &writer{ctx: ctx, root: req.Root, limits: req.Limits, owner: req.Owner}
	if req.Spec.Mode == pb.Artifact_file {
		return w.copyOnlyFile(wanted, req.Destination)
	}
	return w.copyTree(wanted, req.Destination)
}

// openSubdirectory opens the one directory that matches a glob pattern. The empty pattern matches staging itself.
func openSubdirectory(staging *os.Root, pattern string) (*os.Root, error) {
	pattern = path.Clean("./" + pattern)
	matches, err := fs.Glob(staging.FS(), pattern)
	if err != nil || len(matches) != 1 {
		top, _ := fs.Glob(staging.FS(), "*")
		return nil, fmt.Errorf("the subdirectory %q must match one directory, and matches %d; at the top are %s",
			pattern, len(matches), textfmt.JoinFirst(top, 5))
	}
	dir, err := staging.OpenRoot(matches[0])
	if err != nil {
		return nil, fmt.Errorf("the subdirectory %q is not a directory of the artifact", pattern)
	}
	return dir, nil
}
