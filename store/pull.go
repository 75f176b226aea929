package store

import "muster/pb"

// A Pull is the fetching of a group's images by the nodes that are about to be given allocs of it.
// The reconciler asks for it, and the dispatcher adds what the nodes say. Only the leader knows
// of it. The next leader asks again under the same id, and the nodes answer from memory.
type Pull struct {
	PullSubject
	// Nodes holds the nodes that have been asked, and Failed the names of those on which it has failed.
	Nodes  map[string]*NodePull
	Failed Set[string]
	// Targets holds, for each slot that has waited for the pull, the node that its next alloc is meant for.
	Targets map[SlotID]string
}

// PullSubject says what a Pull is of.
type PullSubject struct {
	ID      string
	Job     JobKey
	Version *pb.Version
	Group   string
}

// NodePull is one node's part in a Pull.
type NodePull struct {
	PullSubject
	// Status is nil until the node has said something.
	Status *pb.PullStatus
}

// On returns a node's part in the pull, or nil if it has not been asked. p may be nil.
func (p *Pull) On(node string) *NodePull {
	if p == nil {
		return nil
	}
	return p.Nodes[node]
}

// Target returns the node that a slot's next alloc is meant for, or "". p may be nil.
func (p *Pull) Target(slot SlotID) string {
	if p == nil {
		return ""
	}
	return p.Targets[slot]
}

// Done reports whether the node has the images. p may be nil.
func (p *NodePull) Done() bool { return p != nil && p.Status.GetState() == pb.PullStatus_pulled }

// pullIndex holds the pulls by job and by node, and within each by id.
type pullIndex struct {
	byJob  map[JobKey]map[string]*Pull
	byNode map[string]map[string]*NodePull
}

func newPullIndex() pullIndex {
	return pullIndex{byJob: map[JobKey]map[string]*Pull{}, byNode: map[string]map[string]*NodePull{}}
}

// PullsOf returns a job's pulls by id. They outlast a purge, until the reconciler ends them.
func (s *State) PullsOf(job JobKey) map[string]*Pull { return s.pulls.byJob[job] }

// PullsOn returns what a node has been asked to pull, by id.
func (s *State) PullsOn(node string) map[string]*NodePull { return s.pulls.byNode[node] }

// NotePullWanted asks a node to pull, for the next alloc of a slot.
func NotePullWanted(subject PullSubject, slot SlotID, node string) Note {
	return func(s *State, d *Delta) {
		pull := s.pulls.byJob[subject.Job][subject.ID]
		if pull == nil {
			pull = &Pull{PullSubject: subject, Nodes: map[string]*NodePull{}, Failed: Set[string]{}, Targets: map[SlotID]string{}}
			putNested(s.pulls.byJob, subject.Job, subject.ID, pull)
		}
		pull.Targets[slot] = node
		if pull.Nodes[node] == nil {
			pull.Nodes[node] = &NodePull{PullSubject: pull.PullSubject}
			putNested(s.pulls.byNode, node, subject.ID, pull.Nodes[node])
			d.markPullsOn(node)
		}
	}
}

// NotePullEnded says that no node need go on with a pull, or keep its images.
func NotePullEnded(job JobKey, id string) Note {
	return func(s *State, d *Delta) {
		pull := s.pulls.byJob[job][id]
		if pull == nil {
			return
		}
		deleteNested(s.pulls.byJob, job, id)
		for node := range pull.Nodes {
			deleteNested(s.pulls.byNode, node, id)
			d.markPullsOn(node)
		}
	}
}

// NotePullStatus says how far a node has come. It does nothing unless the node has been asked for that pull.
func NotePullStatus(node string, status *pb.PullStatus) Note {
	return func(s *State, d *Delta) {
		part := s.pulls.byNode[node][status.GetId()]
		if part == nil {
			return
		}
		part.Status = status
		if failed := s.pulls.byJob[part.Job][part.ID].Failed; status.State == pb.PullStatus_failed {
			failed.Add(node)
		} else {
			delete(failed, node)
		}
		d.markJob(part.Job)
	}
}

func putNested[K comparable, V any](m map[K]map[string]V, key K, id string, value V) {
	if m[key] == nil {
		m[key] = map[string]V{}
	}
	m[key][id] = value
}

func deleteNested[K comparable, V any](m map[K]map[string]V, key K, id string) {
	delete(m[key], id)
	if len(m[key]) == 0 {
		delete(m, key)
	}
}
