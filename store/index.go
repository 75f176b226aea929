package store

import (
	"cmp"
	"maps"
	"slices"

	"muster/pb"
)

// This file keeps a State's indexes in step with its records. Keys arrive in
// any order, so an entry is made when its first key comes, hidden until its
// record is there, and dropped with its last key.

// Delta names what has changed in a State, so that the cost of reacting follows
// the change and not the cluster.
type Delta struct {
	// Jobs holds each job that changed in any way, with its slots that did. A
	// slot with no group stands for its run's own record.
	Jobs map[JobKey]Set[SlotID]
	// Nodes holds the nodes whose record or session changed.
	Nodes Set[string]
	// Hosts holds the nodes whose allocs changed, with the ids of any that are gone.
	Hosts map[string][]string
	// Freed holds the nodes on which an alloc has given up room, or become easier to evict. It may be nil.
	Freed    Set[string]
	Settings bool
	// Variables is nil unless some changed.
	Variables Set[VariableKey]
}

// Set is a set.
type Set[T comparable] map[T]struct{}

// Add puts v in the set.
func (s Set[T]) Add(v T) { s[v] = struct{}{} }

// Has reports whether v is in the set.
func (s Set[T]) Has(v T) bool {
	_, ok := s[v]
	return ok
}

// NewDelta returns a Delta that names nothing.
func NewDelta() *Delta {
	return &Delta{Jobs: map[JobKey]Set[SlotID]{}, Nodes: Set[string]{}, Hosts: map[string][]string{}}
}

func (d *Delta) slots(job JobKey) Set[SlotID] {
	if d.Jobs[job] == nil {
		d.Jobs[job] = Set[SlotID]{}
	}
	return d.Jobs[job]
}

func (d *Delta) merge(from *Delta) {
	for job, slots := range from.Jobs {
		maps.Copy(d.slots(job), slots)
	}
	maps.Copy(d.Nodes, from.Nodes)
	for node, gone := range from.Hosts {
		d.Hosts[node] = append(d.Hosts[node], gone...)
	}
	for node := range from.Freed {
		d.addFreed(node)
	}
	d.Settings = d.Settings || from.Settings
	for key := range from.Variables {
		d.addVariable(key)
	}
}

func (d *Delta) addFreed(node string) {
	if d.Freed == nil {
		d.Freed = Set[string]{}
	}
	d.Freed.Add(node)
}

func (s *State) touch(j *Job) {
	s.touches++
	j.Touch = s.touches
}

func (s *State) editJob(key JobKey, d *Delta, change func(*Job)) {
	j := s.jobs[key]
	if j == nil {
		j = newJob(key)
		s.jobs[key] = j
		tally(s.namespaces, key.Namespace, +1)
	}
	after := j.after()
	change(j)
	s.indexFollower(key, after, j.after())
	s.touch(j)
	d.slots(key)
	if j.Record == nil && j.Deployment == nil && j.Schedule == nil &&
		len(j.Versions)+len(j.Slots)+len(j.Events)+len(j.Notices)+len(j.runsByName) == 0 {
		delete(s.jobs, key)
		tally(s.namespaces, key.Namespace, -1)
	}
}

func (j *Job) editSlot(id SlotID, d *Delta, change func(*Slot)) {
	slot := j.Slots[id]
	if slot == nil {
		slot = &Slot{}
		j.Slots[id] = slot
		j.fileSlot(id, true)
	}
	change(slot)
	d.slots(j.Key).Add(id)
	if slot.Record == nil && len(slot.Allocs) == 0 {
		delete(j.Slots, id)
		j.fileSlot(id, false)
	}
}

func (s *State) editAlloc(key JobKey, id string, d *Delta, change func(*Alloc)) {
	a := s.allocs[id]
	if a == nil {
		a = &Alloc{ID: id}
		s.allocs[id] = a
	}
	s.editJob(key, d, func(j *Job) {
		a.Job = j
		placed := a.Placed
		wanted, priority := placed != nil && a.Wanted(), a.Priority()
		s.count(a, -1, d)
		change(a)
		s.count(a, +1, d)
		switch {
		case a.Placed != nil:
			j.editSlot(a.Slot(), d, func(slot *Slot) {
				if placed == nil {
					i, _ := slices.BinarySearchFunc(slot.Allocs, a, byAttempt)
					slot.Allocs = slices.Insert(slot.Allocs, i, a)
				}
			})
		case placed != nil:
			d.Hosts[placed.Node] = append(d.Hosts[placed.Node], id)
			j.editSlot(SlotOf(placed), d, func(slot *Slot) {
				slot.Allocs = slices.DeleteFunc(slot.Allocs, func(other *Alloc) bool { return other == a })
			})
		}
		if wanted && (a.Placed == nil || !a.Wanted() || a.Priority() < priority) {
			d.addFreed(placed.Node)
		}
		if p := cmp.Or(a.Placed, placed); p != nil {
			s.dropIfEmpty(s.nodeEntry(p.Node))
		}
	})
	if a.Placed == nil && a.Intent == nil && a.Status == nil {
		delete(s.allocs, id)
	}
}

func byAttempt(a, b *Alloc) int {
	return cmp.Or(cmp.Compare(a.Placed.Attempt, b.Placed.Attempt), cmp.Compare(a.ID, b.ID))
}

// count enters an alloc in every sum (n = +1) or takes it out (n = -1).
func (s *State) count(a *Alloc, n int, d *Delta) {
	if a.Placed == nil {
		return
	}
	job, node := a.Job, s.nodeEntry(a.Placed.Node)
	if _, named := d.Hosts[node.Name]; !named {
		d.Hosts[node.Name] = nil
	}
	tally(job.byState, a.State(), n)
	if !a.Assigned() {
		return
	}
	tally(job.liveVersions, a.Version(), n)
	node.countAssigned(a, n)
	if !a.Wanted() {
		if !a.Ended() && a.State() != pb.Alloc_unknown {
			job.stopping += n
		}
		return
	}
	node.countWanted(a, n)
	tally(s.priorities, a.Priority(), n)
	tally(job.priorities, a.Priority(), n)
	for _, group := range [...]string{a.Placed.Group, EveryGroup} {
		if job.copies[group] == nil {
			job.copies[group] = map[string]int{}
		}
		tally(job.copies[group], node.Name, n)
	}
	for _, port := range a.Placed.Ports {
		tally(s.ports, port, n)
	}
}

func (s *State) nodeEntry(name string) *Node {
	n := s.nodes[name]
	if n == nil {
		n = &Node{Name: name, Live: map[string]*Alloc{}, Sizes: map[Size]int{}, ports: map[uint32][]*Alloc{}}
		s.nodes[name] = n
	}
	return n
}

// dropIfEmpty forgets a node that has been removed, once nothing is left on it.
func (s *State) dropIfEmpty(n *Node) {
	if n.Record == nil && len(n.Live) == 0 && len(n.Events) == 0 {
		delete(s.nodes, n.Name)
	}
}

func (s *State) setNode(name string, record *pb.NodeRecord, revision int64, d *Delta) {
	n := s.nodeEntry(name)
	s.countOrphans(n, -1, d)
	n.Record, n.revision = record, revision
	s.countOrphans(n, +1, d)
	i, listed := slices.BinarySearchFunc(s.nodeOrder, name, func(n *Node, name string) int { return cmp.Compare(n.Name, name) })
	switch {
	case record != nil && !listed:
		s.nodeOrder = slices.Insert(s.nodeOrder, i, n)
	case record == nil && listed:
		s.nodeOrder = slices.Delete(s.nodeOrder, i, i+1)
	}
	d.Nodes.Add(name)
	for _, r := range s.remnants {
		if r.Node == name {
			d.slots(r.Job).Add(r.Slot())
		}
	}
	if record == nil {
		n.Online = false
		s.dropIfEmpty(n)
	}
}

// setLeader also forgets all that only the last leader knew.
func (s *State) setLeader(record *pb.LeaderRecord, revision int64) {
	s.Leader, s.leaderRevision = record, revision
	for _, n := range s.nodes {
		n.Online = false
		for _, a := range n.Live {
			a.Unheard = false
		}
	}
	for _, j := range s.jobs {
		j.Waiting = nil
	}
}

// withEvent adds e in order of id, or removes the event with its id if e is empty.
func withEvent(events []Event, e Event) []Event {
	i, found := slices.BinarySearchFunc(events, e.ID, func(e Event, id int64) int { return cmp.Compare(e.ID, id) })
	if found {
		events = slices.Delete(events, i, i+1)
	}
	if e.Event != nil {
		events = slices.Insert(events, i, e)
	}
	return events
}

// A Note is something that only the leader knows and that is never stored. The
// dispatcher and the reconciler tell each other through the State.
type Note edit

// NoteOnline says whether nodes have a live session.
func NoteOnline(online bool, nodes ...string) Note {
	return func(s *State, d *Delta) {
		for _, name := range nodes {
			if n := s.Node(name); n != nil && n.Online != online {
				n.Online = online
				d.Nodes.Add(name)
			}
		}
	}
}

// NoteUnheard says that allocs were not acknowledged in time. Their nodes go
// offline with that, or the work would go straight back to them.
func NoteUnheard(ids ...string) Note {
	return func(s *State, d *Delta) {
		for _, id := range ids {
			if a := s.Alloc(id); a != nil && a.Status == nil {
				a.Unheard = true
				NoteOnline(false, a.Placed.Node)(s, d)
				d.slots(a.Job.Key).Add(a.Slot())
			}
		}
	}
}

// NoteWaiting says why a job's slots have no alloc.
func NoteWaiting(key JobKey, waiting []*pb.Waiting) Note {
	return func(s *State, _ *Delta) {
		if j := s.Job(key); j != nil {
			j.Waiting = waiting
			s.touch(j)
		}
	}
}
