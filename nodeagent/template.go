package nodeagent

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"muster/internal/job/render"
	"muster/nodeagent/internal/watch"
	"muster/pb"
)

// stalePatience is how long a task that has its files from an earlier agent
// waits for the leader, before it starts with them as they are.
const stalePatience = 5 * time.Second

var errNoWord = errors.New("the leader has not answered")

// templates keeps the files of one task's templates, for the life of its alloc.
type templates struct {
	interest *watch.Interest
	final    atomic.Bool // the last start found that they read nothing that can change

	mu sync.Mutex // is held for a whole pass, and guards the fields below
	// By the template's index: what its file holds, and what the task knows it to hold. Both are nil until the first pass.
	written, known map[int]digest
	// ahead holds the templates that have a note on disk which says that the two may differ.
	ahead map[int]bool
}

type digest = [sha256.Size]byte

// prepare renders for a start, which is how the task is told of every change so far.
func (ts *templates) prepare(ctx context.Context, e *environment) error {
	select {
	case <-ts.interest.Changed():
	default:
	}
	_, err := ts.pass(ctx, e, true)
	if ts.final.Store(err == nil && ts.interest.Len() == 0); errors.Is(err, errNoWord) {
		return nil
	}
	for i := range e.task.Templates {
		if err == nil {
			err = ts.told(e, i)
		}
	}
	return err
}

// told notes that the task knows of a template's file as it is.
func (ts *templates) told(e *environment, index int) error {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	// A note that is cut short reads as none, and costs the task a needless restart.
	path, sum := e.note("template", index), ts.written[index]
	if err := os.WriteFile(path+".new", sum[:], 0o600); err != nil {
		return err
	}
	if err := os.Rename(path+".new", path); err != nil {
		return err
	}
	ts.known[index] = sum
	if !ts.ahead[index] {
		return nil
	}
	delete(ts.ahead, index)
	return os.Remove(e.note("untold", index))
}

// untold reports whether a template's file differs from what the task knows of it.
func (ts *templates) untold(index int) bool {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return ts.written[index] != ts.known[index]
}

// load takes up the notes of an earlier agent. A file that was ahead of its task
// holds nobody knows what, and is written again.
func (ts *templates) load(e *environment) {
	ts.written, ts.known, ts.ahead = map[int]digest{}, map[int]digest{}, map[int]bool{}
	for i := range e.task.Templates {
		sum, _ := os.ReadFile(e.note("template", i))
		if len(sum) != sha256.Size {
			continue
		}
		ts.written[i], ts.known[i] = digest(sum), digest(sum)
		if _, err := os.Stat(e.note("untold", i)); err == nil {
			ts.written[i], ts.ahead[i] = digest{}, true
		}
	}
}

// write replaces a template's file. A task may wait long for its restart, so it is noted first that the file is ahead.
func (ts *templates) write(e *environment, index int, result render.Result) error {
	if _, told := ts.known[index]; told && !ts.ahead[index] {
		if err := os.WriteFile(e.note("untold", index), nil, 0o600); err != nil {
			return err
		}
		ts.ahead[index] = true
	}
	if err := e.writeTemplate(e.task.Templates[index], result.Text); err != nil {
		return err
	}
	ts.written[index] = result.Digest
	return nil
}

// pass renders every template, and returns the indexes of those whose result
// has changed. One that fails keeps its file, and does not hold up the others.
func (ts *templates) pass(ctx context.Context, e *environment, starting bool) (changed []int, err error) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.written == nil {
		ts.load(e)
	}
	for i, spec := range e.task.Templates {
		last, known := ts.written[i]
		current := known && (!starting || e.exists(e.expand(spec.Destination)))
		if current && spec.Once {
			continue
		}
		result, failure := ts.render(ctx, e, spec, starting && current)
		if failure == nil && (!current || result.Digest != last) {
			if failure = ts.write(e, i, result); failure == nil {
				changed = append(changed, i)
			}
		}
		if err == nil || errors.Is(err, errNoWord) && failure != nil {
			err = aboutTemplate(spec, failure)
		}
	}
	if err == nil {
		ts.interest.Sweep()
	}
	return changed, err
}

func (ts *templates) render(ctx context.Context, e *environment, spec *pb.Template, mayBeStale bool) (result render.Result, err error) {
	text, interest := spec.Data, ts.interest
	if spec.Source != "" {
		if text, err = e.readFile(e.expand(spec.Source), render.MaxSource); err != nil {
			return result, err
		}
		text = strings.TrimPrefix(text, "\ufeff")
	}
	if spec.Once {
		interest = e.agent.watch.Interest()
		defer interest.Close()
	}
	result, err = render.Render(ctx, text, spec, render.Source{
		Namespace: e.order.spec.Namespace, Job: e.order.spec.Name, Env: e.lookup,
		Ask: func(ctx context.Context, kind pb.Query_Kind, name string) (*pb.Answer, error) {
			q := watch.Query{Kind: kind, Name: name}
			if kind == pb.Query_variable || kind == pb.Query_variables {
				q.Alloc = e.order.Alloc
			}
			if mayBeStale {
				var cancel func()
				ctx, cancel = context.WithTimeoutCause(ctx, stalePatience, errNoWord)
				defer cancel()
			}
			return interest.Ask(ctx, q)
		},
	})
	if err == nil && spec.Env {
		_, err = render.ParseEnv(result.Text)
	}
	return result, err
}

func (e *environment) exists(path string) bool {
	root, name, err := e.open(path)
	if err != nil {
		return false
	}
	defer root.Close()
	_, err = root.Stat(name)
	return err == nil
}

// writeTemplate replaces the file in one step, unless it is mounted by itself, as a mount would go on showing the old one.
func (e *environment) writeTemplate(spec *pb.Template, text string) error {
	destination := e.expand(spec.Destination)
	root, name, err := e.open(destination)
	if err != nil {
		return err
	}
	defer root.Close()
	if e.mountedAlone(destination) {
		if file, err := openRegular(root, name, os.O_WRONLY); err == nil {
			return e.fill(file, spec, text)
		}
	}
	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	next := filepath.Join(filepath.Dir(name), ".muster-"+e.task.Name)
	_ = root.Remove(next) // left by an agent that was killed
	file, err := root.OpenFile(next, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err = e.fill(file, spec, text); err == nil {
		err = root.Rename(next, name)
	}
	if err != nil {
		_ = root.Remove(next)
	}
	if info, _ := root.Lstat(name); info != nil && info.IsDir() {
		return errors.New("its destination is a directory; name a file in it")
	}
	return err
}

func (e *environment) mountedAlone(path string) bool {
	if e.task.GetExec() != nil && filepath.Dir(path) == "." {
		return true
	}
	dir, name := e.dirs.Split(path)
	return slices.ContainsFunc(e.order.group.Tasks, func(t *pb.Task) bool {
		return slices.ContainsFunc(t.GetDocker().GetMounts(), func(m *pb.Mount) bool {
			theirDir, theirName := e.agent.dirs(e.order.Alloc, t.Name).Split(e.expand(m.Source))
			return m.Type == pb.Mount_task && theirDir == dir && theirName == name
		})
	})
}

func (e *environment) fill(file *os.File, spec *pb.Template, text string) error {
	uid, gid := e.owner()
	if spec.Uid != nil {
		uid = int(*spec.Uid)
	}
	if spec.Gid != nil {
		gid = int(*spec.Gid)
	}
	bits, _ := strconv.ParseUint(spec.Perms, 8, 12)
	mode := fs.FileMode(bits).Perm()
	for bit, flag := range map[uint64]fs.FileMode{0o4000: fs.ModeSetuid, 0o2000: fs.ModeSetgid, 0o1000: fs.ModeSticky} {
		if bits&bit != 0 {
			mode |= flag
		}
	}
	if !e.agent.allows(pb.AllowPrivileged) {
		mode &^= fs.ModeSetuid | fs.ModeSetgid
	}
	_, err := file.WriteString(text)
	if errors.Is(file.Chown(uid, gid), fs.ErrPermission) {
		err = fmt.Errorf("the agent is not root, so it cannot give the file to %d:%d", uid, gid)
	}
	return errors.Join(err, file.Truncate(int64(len(text))), file.Chmod(mode), file.Close())
}
