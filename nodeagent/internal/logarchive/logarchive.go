// Package logarchive keeps the logs of allocs whose other files are gone, and files all logs by job.
//
//	logs/NAMESPACE/JOB/ALLOC             a link to the logs in the alloc's own directory, while it has one
//	logs/NAMESPACE/JOB/ALLOC/            afterwards, the logs themselves
//	logs/NAMESPACE/JOB/ALLOC/alloc.json  their pb.AllocLog
//
// Nothing here is synced, since the logs are not either. Calls that change
// the archive must not overlap. Those that read it may be made at any time.
package logarchive

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/encoding/protojson"

	"muster/nodeagent/internal/diskuse"
	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

const recordFile = "alloc.json"

// Archive is the `logs` directory of a data directory.
type Archive struct {
	dir  string
	load func() // reads the directory at the first call, so that the agent's start does not wait for that

	mu      sync.Mutex // guards the fields below
	entries map[string]entry
	total   diskuse.Usage
}

type entry struct {
	log   *pb.AllocLog
	dir   string
	usage diskuse.Usage
}

// New returns the archive of a data directory. It makes no file.
func New(dataDir string) *Archive {
	a := &Archive{dir: filepath.Join(dataDir, "logs"), entries: map[string]entry{}}
	a.load = sync.OnceFunc(func() {
		paths, _ := fs.Glob(os.DirFS(a.dir), "*/*/*")
		for _, path := range paths {
			a.loadEntry(filepath.Join(a.dir, path))
		}
	})
	return a
}

// loadEntry passes over a link. It removes a directory whose record a crash has cut short, since nobody could find that.
func (a *Archive) loadEntry(dir string) {
	if info, err := os.Lstat(dir); err != nil || !info.IsDir() {
		return
	}
	text, err := os.ReadFile(filepath.Join(dir, recordFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return
	}
	log := &pb.AllocLog{}
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(text, log); err != nil {
		removeWithEmptyParents(dir)
		return
	}
	a.add(log, dir)
}

func (a *Archive) add(log *pb.AllocLog, dir string) {
	usage := diskuse.Of(context.Background(), dir)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.total = a.total.Plus(usage).Minus(a.entries[log.Alloc].usage)
	a.entries[log.Alloc] = entry{log: log, dir: dir, usage: usage}
}

func (a *Archive) pathOf(log *pb.AllocLog) string {
	return filepath.Join(a.dir, pathElement(log.Namespace), pathElement(log.Job), log.Alloc)
}

// pathElement returns a name as one part of a path, whatever it holds.
func pathElement(name string) string {
	escaped := url.PathEscape(name)
	if rest, hidden := strings.CutPrefix(escaped, "."); hidden {
		return "%2E" + rest
	}
	return escaped
}

// Link files the logs that are in an alloc's own directory under its job.
func (a *Archive) Link(log *pb.AllocLog, logsDir string) error {
	path := a.pathOf(log)
	target, err := filepath.Rel(filepath.Dir(path), logsDir)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := os.Symlink(target, path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// Unlink undoes Link.
func (a *Archive) Unlink(log *pb.AllocLog) {
	path := a.pathOf(log)
	if info, err := os.Lstat(path); err == nil && !info.IsDir() {
		removeWithEmptyParents(path)
	}
}

// Keep moves an ended alloc's logs into the archive, if it has any. It can be repeated.
func (a *Archive) Keep(log *pb.AllocLog, logsDir string) error {
	a.load()
	a.Unlink(log)
	if len(tasklog.List(logsDir)) == 0 {
		return nil
	}

	dir := a.pathOf(log)
	record, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(log)
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err == nil {
		err = os.WriteFile(filepath.Join(dir, recordFile), record, 0o600)
	}
	if err != nil {
		removeWithEmptyParents(dir)
		return err
	}
	defer a.add(log, dir)
	return tasklog.Move(logsDir, dir)
}

// Dir returns the directory of an alloc's logs, if the archive has them.
func (a *Archive) Dir(alloc string) (dir string, ok bool) {
	a.load()
	a.mu.Lock()
	defer a.mu.Unlock()
	e, ok := a.entries[alloc]
	return e.dir, ok
}

// List returns what the archive has, in no order.
func (a *Archive) List() (logs []*pb.AllocLog) {
	for _, e := range a.snapshot() {
		logs = append(logs, e.log)
	}
	return logs
}

func (a *Archive) snapshot() []entry {
	a.load()
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.entries))
}

// RemoveFunc removes the logs for which unwanted is true. It returns how many allocs' those were, and what they took.
func (a *Archive) RemoveFunc(unwanted func(*pb.AllocLog) bool) (allocs int, freed diskuse.Usage) {
	for _, e := range a.snapshot() {
		if unwanted(e.log) {
			a.remove(e)
			allocs++
			freed = freed.Plus(e.usage)
		}
	}
	return allocs, freed
}

// Size is what some logs take.
type Size struct {
	diskuse.Usage
	Allocs int64
}

// A Measure picks one amount from a Size.
type Measure func(Size) int64

// The measures by which an archive can be too large.
var (
	Bytes  Measure = func(s Size) int64 { return s.Bytes }
	Inodes Measure = func(s Size) int64 { return s.Inodes }
	Allocs Measure = func(s Size) int64 { return s.Allocs }
)

// ShedWhile removes logs for as long as tooMuch is true of the archive's total by a measure. Each time it takes
// the oldest of the job that has the most by that measure, so that one noisy job does not cost the others their logs.
func (a *Archive) ShedWhile(measure Measure, tooMuch func(total int64) bool) {
	a.load()
	if !tooMuch(measure(a.size())) {
		return
	}

	type job struct {
		oldestFirst []entry
		amount      int64
	}
	amountOf := func(e entry) int64 { return measure(Size{Usage: e.usage, Allocs: 1}) }
	entries := a.snapshot()
	slices.SortFunc(entries, func(a, b entry) int { return a.log.Ended.AsTime().Compare(b.log.Ended.AsTime()) })
	byID := map[string]*job{}
	for _, e := range entries {
		id := e.log.Placed.GetJobId()
		j := cmp.Or(byID[id], &job{})
		j.oldestFirst = append(j.oldestFirst, e)
		j.amount += amountOf(e)
		byID[id] = j
	}

	jobs := slices.Collect(maps.Values(byID))
	for len(jobs) > 0 && tooMuch(measure(a.size())) {
		largest := slices.MaxFunc(jobs, func(a, b *job) int { return cmp.Compare(a.amount, b.amount) })
		a.remove(largest.oldestFirst[0])
		largest.amount -= amountOf(largest.oldestFirst[0])
		largest.oldestFirst = largest.oldestFirst[1:]
		jobs = slices.DeleteFunc(jobs, func(j *job) bool { return len(j.oldestFirst) == 0 })
	}
}

// IsEmpty reports whether the archive has no logs.
func (a *Archive) IsEmpty() bool {
	a.load()
	return a.size().Allocs == 0
}

func (a *Archive) size() Size {
	a.mu.Lock()
	defer a.mu.Unlock()
	return Size{Usage: a.total, Allocs: int64(len(a.entries))}
}

func (a *Archive) remove(e entry) {
	a.mu.Lock()
	delete(a.entries, e.log.Alloc)
	a.total = a.total.Minus(e.usage)
	a.mu.Unlock()
	removeWithEmptyParents(e.dir)
}

// removeWithEmptyParents also removes the directories of the job and the namespace, unless they hold more.
// What cannot be removed is found again by the next agent.
func removeWithEmptyParents(path string) {
	_ = os.RemoveAll(path)
	if err := os.Remove(filepath.Dir(path)); err == nil {
		_ = os.Remove(filepath.Dir(filepath.Dir(path)))
	}
}
