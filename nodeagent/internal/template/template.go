// Package template keeps the files of a task's templates current, and tells the
// task when they change.
//
// A [Manager] lives as long as its alloc. [Manager.Prepare] renders before each
// start, and [Manager.Watch] renders again, while the task runs, whenever something
// that a template has read changes.
//
// A task must hear of each change once, even if the agent restarts between writing
// a file and telling the task. So the manager keeps two notes on each template:
//
//	template-N  the digest of the content that the task was last told of
//	untold-N    exists while the file may be newer than that
//
// A file is on disk before a note speaks of it, so both hold after a power cut too.
package template

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jonboulle/clockwork"

	"muster/internal/job/render"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/taskenv"
	"muster/nodeagent/internal/watch"
	"muster/pb"
)

// The kinds of note.
const (
	notifiedNote = "template"
	pendingNote  = "untold"
)

// leaderTimeout is how long a task that already has its files waits for the
// leader's answers, before it starts with the files as they are.
const leaderTimeout = 5 * time.Second

var errLeaderTimeout = errors.New("the leader has not answered")

type digest = [sha256.Size]byte

// Task is the task whose templates are rendered, as it is for one attempt.
type Task struct {
	Namespace, Job, AllocID string
	Templates               []*pb.Template
	Env                     *taskenv.Env
	Dir                     allocdir.TaskDir

	// Owner returns whom the files belong to unless a template says otherwise. An id of -1 is left unchanged.
	Owner func() (uid, gid int)
	// IsMountPoint reports whether a destination is mounted by itself into a task of the group.
	IsMountPoint func(destination string) bool
	// AllowSetID lets a template's perms have the setuid and setgid bits.
	AllowSetID bool
}

// Config is what a Manager needs.
type Config struct {
	Notes   allocdir.Notes
	Watch   *watch.Client
	Limiter Limiter
	Clock   clockwork.Clock
	Log     *slog.Logger
}

// Manager keeps the files of one task's templates.
type Manager struct {
	config   Config
	interest *watch.Interest // the queries that the templates have asked
	static   atomic.Bool     // the last Prepare found that they read nothing that can change

	// mu is held for a whole pass over the templates. It guards the maps, whose keys are the templates' indexes.
	mu       sync.Mutex
	written  map[int]digest // what each file holds
	notified map[int]digest // what the task knows each file to hold
	pending  map[int]bool   // whether the note exists which says that those two may differ
}

// NewManager returns a manager that has rendered nothing. It must be closed.
func NewManager(config Config) *Manager {
	return &Manager{
		config:   config,
		interest: config.Watch.NewInterest(),
		written:  map[int]digest{},
		notified: map[int]digest{},
		pending:  map[int]bool{},
	}
}

// Restore reads the notes that an earlier agent left on a task with count templates.
func (m *Manager) Restore(count int) {
	m.mu.Lock()
	defer m.mu.Unlock()

	for i := range count {
		sum, _ := os.ReadFile(m.config.Notes.Path(notifiedNote, i))
		if len(sum) != sha256.Size {
			continue
		}
		m.notified[i] = digest(sum)
		m.written[i] = digest(sum)
		if m.config.Notes.Has(pendingNote, i) {
			// What the file holds is unknown, so it is written again.
			m.written[i] = digest{}
			m.pending[i] = true
		}
	}
}

// Close drops the queries of the templates. No other call may be under way.
func (m *Manager) Close() { m.interest.Close() }

// Static reports whether the last Prepare found that no template can change, so that Watch is needless.
func (m *Manager) Static() bool { return m.static.Load() }

// Prepare renders the templates before a start. A task that starts reads its files
// afresh, so that counts as telling it of every change so far.
func (m *Manager) Prepare(ctx context.Context, task *Task) error {
	if err := m.config.Notes.Create(); err != nil {
		return err
	}
	select {
	case <-m.interest.Changed(): // this pass covers it
	default:
	}

	_, err := m.renderAll(ctx, task, true)
	m.static.Store(err == nil && m.interest.Len() == 0)
	if errors.Is(err, errLeaderTimeout) {
		return nil
	}
	if err != nil {
		return err
	}

	for i := range task.Templates {
		if err := m.markNotified(i); err != nil {
			return err
		}
	}
	return nil
}

// markNotified records that the task knows a template's file as it is now.
func (m *Manager) markNotified(index int) error {
	m.mu.Lock()
	defer m.mu.Unlock()

	sum := m.written[index]
	if noted, known := m.notified[index]; !known || noted != sum {
		if err := m.config.Notes.Write(notifiedNote, index, sum[:]); err != nil {
			return err
		}
		m.notified[index] = sum
	}

	if !m.pending[index] {
		return nil
	}
	delete(m.pending, index)
	return os.Remove(m.config.Notes.Path(pendingNote, index))
}

// needsNotice reports whether a template's file differs from what the task knows of it.
func (m *Manager) needsNotice(index int) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.written[index] != m.notified[index]
}

// renderAll makes one pass over the templates, and returns the indexes of those
// whose file it has changed. One that fails keeps its file and holds up no other.
func (m *Manager) renderAll(ctx context.Context, task *Task, starting bool) (changed []int, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()

	for i, spec := range task.Templates {
		wrote, failure := m.renderOne(ctx, task, i, starting)
		if wrote {
			changed = append(changed, i)
		}
		// The first failure is returned, but any other kind says more than a timeout does.
		replaceable := err == nil || errors.Is(err, errLeaderTimeout)
		if failure != nil && replaceable {
			err = wrapError(spec, failure)
		}
	}
	if err == nil {
		m.interest.Sweep()
	}
	return changed, err
}

// renderOne brings one file up to date, and reports whether it wrote it. The caller holds m.mu.
func (m *Manager) renderOne(ctx context.Context, task *Task, index int, starting bool) (wrote bool, err error) {
	spec := task.Templates[index]
	last, hasFile := m.written[index]
	if hasFile && starting {
		// The last attempt may have removed it.
		hasFile = task.Dir.Exists(task.Env.Expand(spec.Destination))
	}
	if hasFile && spec.Once {
		return false, nil
	}

	room := &turn{limiter: m.config.Limiter}
	defer room.release()
	result, err := m.evaluate(ctx, task, spec, room, starting && hasFile)
	if err != nil {
		return false, err
	}
	if hasFile && result.Digest == last {
		return false, nil
	}

	// A task may wait long for its restart, so the note that the file is newer comes first.
	if _, known := m.notified[index]; known && !m.pending[index] {
		if err := m.config.Notes.Mark(pendingNote, index); err != nil {
			return false, err
		}
		m.pending[index] = true
	}
	if err := task.writeFile(spec, result.Text); err != nil {
		return false, err
	}
	m.written[index] = result.Digest
	return true, nil
}

// evaluate returns the text of a template. With mayTimeOut, it waits no longer than leaderTimeout for an answer.
func (m *Manager) evaluate(ctx context.Context, task *Task, spec *pb.Template, room *turn, mayTimeOut bool) (render.Result, error) {
	interest := m.interest
	if spec.Once {
		// Its queries are not followed after this pass.
		interest = m.config.Watch.NewInterest()
		defer interest.Close()
	}
	ask := func(query watch.Query) (*pb.Answer, error) {
		if !mayTimeOut {
			return interest.Ask(ctx, query)
		}
		ctx, cancel := withTimeout(ctx, m.config.Clock, leaderTimeout, errLeaderTimeout)
		defer cancel()
		return interest.Ask(ctx, query)
	}

	var last watch.Query
	source := render.Source{Namespace: task.Namespace, Job: task.Job, Env: task.Env.Lookup, AwaitRoom: room.take}
	source.Query = func(ctx context.Context, kind pb.Query_Kind, name string) (*pb.Answer, error) {
		last = watch.Query{Kind: kind, Name: name}
		if kind == pb.Query_variable || kind == pb.Query_variables {
			last.Alloc = task.AllocID // the leader decides by the alloc what may be read
		}
		if !room.taken {
			return ask(last)
		}
		ctx, cancel := withTimeout(ctx, m.config.Clock, turnTimeout, errTurnTimeout)
		defer cancel()
		return interest.Ask(ctx, last)
	}

	for {
		result, err := task.render(ctx, spec, source)
		if !errors.Is(err, errTurnTimeout) {
			return result, err
		}
		// It must not hold up the others while the leader is away. So it gives up its turn, and starts over with the answer.
		room.release()
		if _, err := ask(last); err != nil {
			return render.Result{}, err
		}
	}
}

// render reads a template's text, and renders it.
func (t *Task) render(ctx context.Context, spec *pb.Template, source render.Source) (render.Result, error) {
	text := spec.Data
	if spec.Source != "" {
		path := t.Env.Expand(spec.Source)
		if t.Dir.Size(path) > render.LargeBytes {
			if err := source.AwaitRoom(ctx); err != nil {
				return render.Result{}, err
			}
		}
		content, err := t.Dir.ReadFile(path, render.MaxTextBytes)
		if err != nil {
			return render.Result{}, err
		}
		text = strings.TrimPrefix(content, "\ufeff")
	}

	result, err := render.Render(ctx, text, spec, source)
	if err == nil && spec.Env {
		_, err = render.ParseEnv(result.Text)
	}
	return result, err
}

// withTimeout is context.WithTimeoutCause by the given clock.
func withTimeout(ctx context.Context, clock clockwork.Clock, timeout time.Duration, cause error) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	timer := clock.AfterFunc(timeout, func() { cancel(cause) })
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}

// wrapError says which template an error is about.
func wrapError(spec *pb.Template, err error) error {
	if errors.Is(err, context.Canceled) {
		return err
	}
	return fmt.Errorf("template %s: %w", spec.Destination, err)
}
