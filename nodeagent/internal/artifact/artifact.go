// Package artifact fetches a task's artifacts. Each is downloaded, checked and
// unpacked out of the task's sight, and only then copied to its destination.
// Every write goes through an os.Root, so no name or link can lead elsewhere.
package artifact

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// Limits bound one artifact.
type Limits struct {
	Bytes int64 // of the download, and of what it unpacks to
	Files int
	Time  time.Duration
	Stall time.Duration // for which a server may send nothing
}

// LimitsFor returns the limits for an artifact on the disk that dir is on. It
// takes up to three times its size for a moment, and must not fill the disk.
func LimitsFor(dir string) Limits {
	limits := Limits{Bytes: 16 << 30, Files: 200_000, Time: 30 * time.Minute, Stall: time.Minute}
	var disk unix.Statfs_t
	if unix.Statfs(dir, &disk) == nil {
		limits.Bytes = min(limits.Bytes, int64(disk.Bavail*uint64(disk.Bsize)/4))
	}
	return limits
}

// Owner is who files belong to.
type Owner struct{ UID, GID int }

// Request is one artifact to fetch.
type Request struct {
	// Spec has its names resolved. Root and Destination stand for its own destination.
	Spec        *pb.Artifact
	Root        *os.Root
	Destination string
	Owner       *Owner // nil leaves the files to the agent's user
	// Scratch names a directory that Fetch may make, and removes.
	Scratch string
	Limits  Limits
}

// Fetch puts an artifact in place. Its errors show no password or token of the source.
func Fetch(ctx context.Context, req Request) error {
	ctx, cancel := context.WithTimeoutCause(ctx, req.Limits.Time, fmt.Errorf("it took longer than the limit of %s", textfmt.Duration(req.Limits.Time)))
	defer cancel()
	defer os.RemoveAll(req.Scratch)
	if err := req.fetch(ctx); err != nil {
		return fmt.Errorf("artifact %s: %w", Name(req.Spec.Source), cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

// Name returns a source as it may be shown.
func Name(source string) string {
	source, _, _ = strings.Cut(source, "?")
	if scheme, rest, ok := strings.Cut(source, "://"); ok {
		source = scheme + "://" + rest[strings.LastIndex(rest, "@")+1:]
	}
	return textfmt.Clip(source, 120)
}

func (req Request) fetch(ctx context.Context) error {
	tree := filepath.Join(req.Scratch, "tree")
	if err := errors.Join(os.RemoveAll(req.Scratch), os.Mkdir(req.Scratch, 0o700), os.Mkdir(tree, 0o755)); err != nil {
		return err
	}
	staged, err := os.OpenRoot(tree)
	if err != nil {
		return err
	}
	defer staged.Close()
	if req.Spec.Git {
		err = req.clone(ctx, tree)
	} else {
		err = req.get(ctx, staged)
	}
	if err != nil {
		return err
	}
	part, err := subdirectory(staged, req.Spec.Subdirectory)
	if err != nil {
		return err
	}
	defer part.Close()
	out := req.writer(ctx, req.Root)
	if out.owner = req.Owner; req.Spec.Mode == pb.Artifact_file {
		return out.copyOnlyFile(part, req.Destination)
	}
	return out.copyTree(part, req.Destination)
}

// get downloads the source, and unpacks it into staged.
func (req Request) get(ctx context.Context, staged *os.Root) error {
	source, err := url.Parse(req.Spec.Source)
	if err != nil || source.Scheme != "http" && source.Scheme != "https" {
		return errors.New("the source is not an http or https URL")
	}
	name := path.Base(source.Path)
	format, stem, err := formatOf(name, req.Spec.Archive)
	if err != nil {
		return err
	}
	if !format.isTree() && (req.Spec.Mode == pb.Artifact_dir || req.Spec.Subdirectory != "") {
		return errors.New(`a directory was asked for, and the source is no archive; if it is one, say which in options { archive = "tar.gz" }`)
	}
	if stem = cmp.Or(req.Spec.Filename, stem); req.Spec.Mode == pb.Artifact_file {
		stem = "file"
	} else if !format.isTree() && (!filepath.IsLocal(stem) || stem == ".") {
		return errors.New(`the URL does not end in a file's name; set mode = "file" and name it in destination`)
	}

	file, err := os.Create(filepath.Join(req.Scratch, "download"))
	if err != nil {
		return err
	}
	defer file.Close()
	if err := req.download(ctx, file, name); err != nil {
		return err
	}
	return req.writer(ctx, staged).unpack(file, format, stem)
}

func subdirectory(staged *os.Root, pattern string) (*os.Root, error) {
	pattern = path.Clean("./" + pattern)
	matches, err := fs.Glob(staged.FS(), pattern)
	if err != nil || len(matches) != 1 {
		top, _ := fs.Glob(staged.FS(), "*")
		return nil, fmt.Errorf("the subdirectory %q must match one directory, and matches %d; at the top are %s", pattern, len(matches), textfmt.Some(top, 5))
	}
	part, err := staged.OpenRoot(matches[0])
	if err != nil {
		return nil, fmt.Errorf("the subdirectory %q is not a directory of the artifact", pattern)
	}
	return part, nil
}
