package nodeagent

import (
	"log/slog"
	"sync"

	"muster/internal/base/heap"
	"muster/internal/base/loop"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/allocrunner"
	"muster/pb"
)

// allocSet holds the node's assignment set, and the allocs that have left it and still have files.
type allocSet struct {
	clusterID string
	records   records
	log       *slog.Logger

	// restore sets these, before the set has any alloc.
	runnerConfig *allocrunner.Config
	launch       launchFunc

	ready       chan struct{} // closed when tasks may be started
	markReady   func()
	hasUnsent   chan struct{} // receives when unsent has grown
	collectable chan struct{} // receives when an alloc's files may be due to go, or its logs to be filed

	writeMu sync.Mutex // is held, before mu, while allocs are added to the records or removed from them

	mu     sync.Mutex // guards the fields below, and each entry
	stamp  *pb.SetStamp
	allocs map[string]*allocEntry
	specs  map[versionKey]*pb.JobSpec
	unsent map[string]*pb.Status // for the session to send; nil while there is none
	added  []*allocrunner.Runner // those that have yet to be launched
}

// launchFunc runs a runner in a goroutine of its own.
type launchFunc func(r *allocrunner.Runner, predecessors []*allocrunner.Runner)

// allocEntry is what the agent holds of one alloc, from its assignment until its files go.
type allocEntry struct {
	held   *pb.HeldAlloc
	status *pb.Status          // nil until there is something to report
	runner *allocrunner.Runner // nil once the alloc has ended
	// emptied is set once this agent has chosen to remove all its files, to free the disk.
	emptied bool
	linked  bool // its logs have been filed under its job
	expired bool // the collector has chosen to remove its files
	readers int  // how many requests are reading its logs
}

func newAllocSet(clusterID string, records records, log *slog.Logger) *allocSet {
	s := &allocSet{
		clusterID:   clusterID,
		records:     records,
		log:         log,
		ready:       make(chan struct{}),
		hasUnsent:   make(chan struct{}, 1),
		collectable: make(chan struct{}, 1),
		allocs:      map[string]*allocEntry{},
	}
	s.markReady = sync.OnceFunc(func() { close(s.ready) })
	return s
}

// restore loads the allocs of the agent before this one, and returns once their runners have adopted their tasks.
func (s *allocSet) restore(config *allocrunner.Config, launch launchFunc) error {
	saved, err := s.records.load()
	if err != nil {
		return err
	}
	s.runnerConfig = config
	s.launch = launch
	if err := allocdir.RemoveScratch(config.DataDir); err != nil {
		config.Log.Warn("cannot remove what a pull has left", "error", err)
	}
	for id, progress := range saved.progress {
		if progress.GetStatus().Ended() {
			for _, task := range progress.Status.Tasks {
				allocrunner.RemoveSecrets(config, id, task.Name)
			}
		}
	}

	s.mu.Lock()
	s.stamp = saved.stamp
	s.specs = saved.specs
	var runners []*allocrunner.Runner
	for id, held := range saved.held {
		entry := &allocEntry{held: held, status: saved.progress[id].GetStatus()}
		s.allocs[id] = entry
		if entry.status.Ended() || s.specs[versionOf(held.Assignment)] == nil {
			continue
		}
		entry.runner = allocrunner.Restore(config, s.runnerAlloc(held), saved.progress[id])
		entry.status = entry.runner.InitialStatus()
		runners = append(runners, entry.runner)
	}
	s.launchAll(runners)
	s.mu.Unlock()
	loop.Notify(s.collectable)

	for _, r := range runners {
		<-r.Adopted()
	}
	return nil
}

// apply takes in a complete update: a full set, or a diff of one. The update is on disk before
// any task is touched. New allocs wait for launchAdded. apply reports whether the node's orphans may have changed.
func (s *allocSet) apply(update *pb.SetUpdate, full bool) (orphansChanged bool, err error) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()

	change, err := s.plan(update, full)
	if err != nil {
		return false, err
	}
	if err := s.records.saveChange(update, change); err != nil {
		// Nothing starts that is not on record. But on a full disk, tasks must still be stopped.
		if change.addsAllocs {
			s.applyStops(change)
			return false, err
		}
		s.log.Error("cannot record the assignments", "error", err)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	orphansChanged = update.Stamp.Epoch != s.stamp.GetEpoch() || len(update.Dismiss) > 0
	s.stamp = update.Stamp
	s.specs = change.specs

	for id, held := range change.allocs {
		entry := s.allocs[id]
		switch {
		case entry == nil:
			entry = &allocEntry{runner: allocrunner.New(s.runnerConfig, s.runnerAlloc(held))}
			s.allocs[id] = entry
			s.added = append(s.added, entry.runner)
		case entry.runner != nil:
			entry.runner.Update(s.runnerAlloc(held))
		case entry.held.Released && !held.Released:
			// A restore has brought back an alloc that has ended, and the restored state has yet to hear of that.
			s.queueStatus(id, entry.status)
		}
		entry.held = held
	}
	s.markReady()
	loop.Notify(s.collectable)
	return orphansChanged, nil
}

// applyStops carries out only the stops of a change that could not be recorded.
func (s *allocSet) applyStops(change *setChange) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, held := range change.allocs {
		entry := s.allocs[id]
		stops := held.Assignment.Stop || held.Released
		if stops && entry != nil && entry.runner != nil {
			stopping := *entry.runner.Alloc()
			stopping.Stopping = true
			entry.runner.Update(&stopping)
		}
	}
}

// launchAdded sets going the runners of the allocs that apply has added.
func (s *allocSet) launchAdded() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.launchAll(s.added)
	s.added = nil
}

// runnerAlloc returns an alloc as its runner is to see it. The caller holds s.mu.
func (s *allocSet) runnerAlloc(held *pb.HeldAlloc) *allocrunner.Alloc {
	assignment := held.Assignment
	job := s.specs[versionOf(assignment)]
	return &allocrunner.Alloc{
		Assignment: assignment,
		Job:        job,
		Group:      job.Group(assignment.Placed.Group),
		Stopping:   assignment.Stop || held.Released,
		Spent:      held.Spent,
	}
}

// manyStarts is how many allocs that start together are a burst.
const manyStarts = 32

// launchAll sets new runners going. The leader gives away an alloc's room as soon as it has told
// that alloc to stop, so each runner is told which others it must wait for. The caller holds s.mu.
func (s *allocSet) launchAll(runners []*allocrunner.Runner) {
	if len(runners) == 0 {
		return
	}
	if len(runners) >= manyStarts {
		heap.ExpectBurst()
	}
	room := s.occupancy()
	for _, r := range runners {
		s.launch(r, room.predecessorsOf(r))
	}
}

// occupancy is what takes up room on a node that the leader may have given away.
type occupancy struct {
	stopping, orphans []*allocrunner.Runner
	overcommitted     bool // all the live allocs together need more CPU or memory than the node has
}

// occupancy looks at every live alloc. The caller holds s.mu.
func (s *allocSet) occupancy() occupancy {
	var room occupancy
	var cpu, memory uint64
	for _, entry := range s.allocs {
		if entry.runner == nil {
			continue
		}
		cpu += uint64(entry.held.Assignment.Placed.Cpu)
		memory += uint64(entry.held.Assignment.Placed.Memory)
		if entry.runner.Alloc().Stopping {
			room.stopping = append(room.stopping, entry.runner)
		} else if entry.held.Orphan {
			room.orphans = append(room.orphans, entry.runner)
		}
	}

	capacity := s.runnerConfig.Node.Info.GetCapacity()
	room.overcommitted = cpu > uint64(capacity.GetCpu()) || memory > uint64(capacity.GetMemory())
	return room
}

// predecessorsOf returns the runners that must end before r starts a task.
func (o occupancy) predecessorsOf(r *allocrunner.Runner) []*allocrunner.Runner {
	alloc := r.Alloc()
	if alloc.Stopping {
		return nil
	}

	var predecessors []*allocrunner.Runner
	for _, other := range o.stopping {
		if o.overcommitted || alloc.ConflictsWith(other.Alloc()) {
			predecessors = append(predecessors, other)
		}
	}
	for _, other := range o.orphans {
		if other != r && alloc.SharesPort(other.Alloc()) {
			predecessors = append(predecessors, other)
		}
	}
	return predecessors
}

// lookup reports whether the node holds an alloc, and returns its runner unless it has ended.
func (s *allocSet) lookup(id string) (runner *allocrunner.Runner, held bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if entry := s.allocs[id]; entry != nil {
		return entry.runner, true
	}
	return nil, false
}

// isLive reports whether an alloc has yet to end on this node.
func (s *allocSet) isLive(id string) bool {
	runner, _ := s.lookup(id)
	return runner != nil
}

// eachLive calls f for each alloc that has yet to end. f runs with s.mu held, and must not block.
func (s *allocSet) eachLive(f func(*allocEntry)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, entry := range s.allocs {
		if entry.runner != nil {
			f(entry)
		}
	}
}
