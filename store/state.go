package store

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"muster/pb"
)

// State is the decoded, indexed content of the store at one revision.
//
// A State and the structs it points to change as keys do, so they may be read
// only inside Mirror.View. The pb messages in them never change, and may be kept.
type State struct {
	Revision int64
	// Edits counts the changes that this mirror has seen, notes included.
	Edits    uint64
	Cluster  *pb.ClusterRecord
	Settings *pb.Settings
	Leader   *pb.LeaderRecord
	// Events are those of no one job or node.
	Events []Event

	jobs   map[JobKey]*Job
	allocs map[string]*Alloc
	nodes  map[string]*Node
	tokens map[string]*pb.TokenRecord
	runs   map[string]*Run

	homes        map[JobKey]homeIndex
	remnants     map[string]*Remnant // by alloc id
	slotRemnants map[jobSlot][]*Remnant

	removals  map[string]*pb.Removal
	variables map[VariableKey]*Variable
	orphans   map[jobSlot]int
	followers map[JobKey]Set[string] // the names of the jobs that come after each

	namespaces map[string]int // how many jobs each has
	nodeOrder  []*Node        // by name, and only those with a record
	ports      map[uint32]int // how many wanted allocs hold each port, on any node
	priorities priorities
	backlog    int    // live runs
	touches    uint64 // source of Job.Touch

	leaderRevision, settingsRevision int64
}

// newState returns the state of an empty store.
func newState() *State {
	return &State{
		jobs:   map[JobKey]*Job{},
		allocs: map[string]*Alloc{},
		nodes:  map[string]*Node{},
		tokens: map[string]*pb.TokenRecord{},
		ports:  map[uint32]int{},

		homes:        map[JobKey]homeIndex{},
		remnants:     map[string]*Remnant{},
		slotRemnants: map[jobSlot][]*Remnant{},

		namespaces: map[string]int{},
		priorities: priorities{},
		runs:       map[string]*Run{},
		removals:   map[string]*pb.Removal{},
		variables:  map[VariableKey]*Variable{},
		orphans:    map[jobSlot]int{},
		followers:  map[JobKey]Set[string]{},
	}
}

// Job returns the job with that key, or nil.
func (s *State) Job(key JobKey) *Job {
	if j := s.jobs[key]; j != nil && j.Record != nil {
		return j
	}
	return nil
}

// Jobs yields every job, in no order.
func (s *State) Jobs() iter.Seq[*Job] {
	return func(yield func(*Job) bool) {
		for _, j := range s.jobs {
			if j.Record != nil && !yield(j) {
				return
			}
		}
	}
}

// JobsNamed returns the jobs that have that name, one for each namespace that has one.
func (s *State) JobsNamed(name string) []*Job {
	var jobs []*Job
	for namespace := range s.namespaces {
		if j := s.Job(JobKey{namespace, name}); j != nil {
			jobs = append(jobs, j)
		}
	}
	return jobs
}

// Alloc returns the alloc with that id, or nil.
func (s *State) Alloc(id string) *Alloc {
	if a := s.allocs[id]; a != nil && a.Placed != nil {
		return a
	}
	return nil
}

// Allocs yields every alloc, in no order.
func (s *State) Allocs() iter.Seq[*Alloc] {
	return func(yield func(*Alloc) bool) {
		for _, a := range s.allocs {
			if a.Placed != nil && !yield(a) {
				return
			}
		}
	}
}

// Node returns the node of that name, or nil.
func (s *State) Node(name string) *Node {
	if n := s.nodes[name]; n != nil && n.Record != nil {
		return n
	}
	return nil
}

// Nodes returns every node, by name. The caller must not change the slice.
func (s *State) Nodes() []*Node { return s.nodeOrder }

// LiveOn returns a node's assignment set, by id, even if the node has no record
// any more. The caller must not change the map.
func (s *State) LiveOn(node string) map[string]*Alloc {
	if n := s.nodes[node]; n != nil {
		return n.Live
	}
	return nil
}

// PortTaken reports whether a wanted alloc on any node holds the port.
func (s *State) PortTaken(port uint32) bool { return s.ports[port] > 0 }

// MayEvict reports whether preemption is on, and some wanted alloc has at most that priority.
func (s *State) MayEvict(priority int) bool {
	return s.preempts() && s.priorities.reach(priority)
}

// priorities counts wanted allocs by their priority.
type priorities map[int]int

func (p priorities) reach(down int) bool {
	for held := range p {
		if held <= down {
			return true
		}
	}
	return false
}

// Event is one entry in the bounded history of a job or a node.
type Event struct {
	*pb.Event
	ID       int64
	Revision int64
}

// Overran reports whether the job's history may have dropped events from after a revision.
func (j *Job) Overran(revision int64) bool { return overran(j.Events, keepJobEvents, revision) }

// Overran is Job.Overran for a node.
func (n *Node) Overran(revision int64) bool { return overran(n.Events, keepNodeEvents, revision) }

// Overran is Job.Overran for the cluster's own history.
func (s *State) Overran(revision int64) bool { return overran(s.Events, keepClusterEvents, revision) }

func overran(history []Event, keep int, revision int64) bool {
	return len(history) >= keep && history[0].Revision > revision
}

func sortedKeys[K cmp.Ordered, V any](m map[K]V) []K { return slices.Sorted(maps.Keys(m)) }

// tally adds n to a count, and keeps no zeros.
func tally[K comparable](counts map[K]int, key K, n int) {
	if counts[key] += n; counts[key] == 0 {
		delete(counts, key)
	}
}
