package store

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file remembers which node holds each slot's data.
//
// A slot's allocs show where its data is for as long as they are kept. The
// reconciler copies that into a Home record, which outlives them, their version
// and their job. A slot with a home starts on that node or not at all, and only
// a person's request to abandon the data takes the home away.

// homeIndex holds one job's Home records, by group and index.
type homeIndex map[string]map[uint32]*pb.Home

// HomeChange writes a slot's home, or deletes it if Home is nil.
type HomeChange struct {
	Slot SlotID
	Home *pb.Home
}

// Started reports whether the alloc's tasks may have been started.
func (a *Alloc) Started() bool { return a.Claimed() || a.Status != nil && !a.Placed.Claim }

// abandoned reports whether a person has given up the alloc's data. For an alloc
// that is still wanted, that holds only while something is about to move it.
func (s *State) abandoned(a *Alloc) bool {
	change := a.Intent.GetAbandonedIn()
	if change == 0 || !a.Wanted() {
		return change != 0
	}
	n := s.Node(a.Placed.Node)
	leaving := n == nil || !n.Ready() || n.Record.Drain != nil
	return change == a.Job.Record.Change && (leaving || a.Version() != a.Job.Record.Version)
}

// Origin returns the newest alloc that may have left data on its node, or nil.
func (s *Slot) Origin() *Alloc {
	if s == nil {
		return nil
	}
	for _, a := range slices.Backward(s.Allocs) {
		if a.Started() {
			return a
		}
	}
	return nil
}

// Home returns where a slot's data is, or nil if it has none.
func (s *State) Home(job *Job, id SlotID) *pb.Home {
	if former, renamed := s.formerSlot(job, id); renamed {
		return s.storedHome(job.Key, former)
	}
	return s.ownHome(job, id)
}

// HomeNode returns the node of a home, or nil if that is no longer in the cluster.
func (s *State) HomeNode(home *pb.Home) *Node {
	if n := s.Node(home.Node); n != nil && n.Record.Id == home.NodeId {
		return n
	}
	return nil
}

// closedHome says why no alloc can start on a home's node and how to mend that, or returns "" if one can.
func (s *State) closedHome(home *pb.Home) string {
	switch n := s.HomeNode(home); {
	case n == nil:
		return "is no longer in the cluster; leave the slot as it is"
	case !n.Ready():
		return "is silent; bring the node back"
	case n.Record.Drain != nil || n.Record.Cordoned:
		return fmt.Sprintf("takes no new work; open the node with `muster node undrain %s`", n.Name)
	}
	return ""
}

func (s *State) storedHome(job JobKey, id SlotID) *pb.Home {
	if id.Run != "" || id.Node != "" {
		return nil
	}
	return s.homes[job][id.Group][id.Index]
}

// ownHome is the slot's record, brought up to date with its allocs.
func (s *State) ownHome(job *Job, id SlotID) *pb.Home {
	stored, origin := s.storedHome(job.Key, id), job.Slots[id].Origin()
	if origin == nil || id.Node != "" || s.abandoned(origin) {
		return stored
	}
	group := cmp.Or(origin.Group(), job.Spec().Group(id.Group))
	volumes, node := group.DataVolumes(), s.Node(origin.Placed.Node)
	unmounted := func(volume string) bool { return !slices.Contains(volumes, volume) }
	switch {
	case len(volumes) == 0, node == nil, origin.Intent.GetStop() == pb.Intent_node_removed:
		return stored
	case stored != nil && !origin.Assigned() && stored.Node != node.Name:
		return stored // the data has moved since, under another name of the group
	case id.Run == "" && job.Spec().Group(id.Group) == nil && len(mounting(job.Spec(), volumes)) > 0:
		return stored // which goes to the groups that mount them now
	case stored == nil && !origin.Assigned() && s.removedSince(node.Name, origin.Placed.Time.AsTime()):
		return nil // another machine has the name now
	case !group.Anchored() && slices.ContainsFunc(stored.GetVolumes(), unmounted):
		return stored
	case !group.Anchored():
		return nil // the job now says that these volumes are no reason to stay
	}
	home := &pb.Home{Node: node.Name, NodeId: node.Record.Id}
	if stored.GetNode() == node.Name {
		home.NodeId, volumes = stored.NodeId, append(volumes, stored.Volumes...)
	}
	slices.Sort(volumes)
	home.Volumes = slices.Compact(volumes)
	return home
}

// mounting returns the groups of a spec that write to any of the volumes.
func mounting(spec *pb.JobSpec, volumes []string) []*pb.Group {
	return slices.DeleteFunc(slices.Clone(spec.Groups), func(g *pb.Group) bool { return !g.WritesToAny(volumes) })
}

// formerSlot is for a group that has been renamed. It returns the slot whose record
// is yet to be handed over to this one: that of the same index, in a group that the
// job no longer has, which shares a volume.
func (s *State) formerSlot(job *Job, id SlotID) (SlotID, bool) {
	homes := s.homes[job.Key]
	if len(homes) == 0 || id.Run != "" || id.Node != "" || homes[id.Group][id.Index] != nil {
		return SlotID{}, false
	}
	if origin := job.Slots[id].Origin(); origin != nil && origin.Assigned() {
		return SlotID{}, false
	}
	spec := job.Spec()
	if !spec.Group(id.Group).Anchored() {
		return SlotID{}, false
	}
	for _, group := range sortedKeys(homes) {
		if spec.Group(group) == nil && spec.Group(id.Group).WritesToAny(homes[group][id.Index].GetVolumes()) {
			return SlotID{Group: group, Index: id.Index}, true
		}
	}
	return SlotID{}, false
}

// HomeChanges returns the writes that bring a slot's Home record up to date. That
// of a group which has been renamed goes to all of its heirs at once.
func (s *State) HomeChanges(job *Job, id SlotID) (changes []HomeChange) {
	if _, renamed := s.formerSlot(job, id); renamed || id.Run != "" || id.Node != "" {
		return nil
	}
	stored := s.storedHome(job.Key, id)
	if stored != nil && job.Spec().Group(id.Group) == nil {
		for _, group := range mounting(job.Spec(), stored.Volumes) {
			heir := SlotID{Group: group.Name, Index: id.Index}
			if former, _ := s.formerSlot(job, heir); former == id {
				changes = append(changes, HomeChange{Slot: heir, Home: stored})
			}
		}
	}
	if len(changes) > 0 {
		return append(changes, HomeChange{Slot: id})
	}
	if home := s.ownHome(job, id); !proto.Equal(home, stored) {
		return []HomeChange{{Slot: id, Home: home}}
	}
	return nil
}

// HomeSlots yields the slots of a job that have a Home record, in no order.
func (s *State) HomeSlots(job JobKey) iter.Seq[SlotID] {
	return func(yield func(SlotID) bool) {
		for group, homes := range s.homes[job] {
			for index := range homes {
				if !yield(SlotID{Group: group, Index: index}) {
					return
				}
			}
		}
	}
}

// AbandonData lets a slot start on any node. It is the one way in which a slot
// of a job loses its home while that node is in the cluster.
func (c *Change) AbandonData(id SlotID) {
	job := c.Preview()
	home := c.state.Home(job, id)
	if home == nil {
		return
	}
	record := c.record() // which fails a plan that was made without this
	slots := []SlotID{id}
	if former, renamed := c.state.formerSlot(job, id); renamed {
		slots = append(slots, former)
	}
	for _, id := range slots {
		if c.state.storedHome(c.Key, id) != nil {
			c.Homes = append(c.Homes, HomeChange{Slot: id})
		}
		if origin := job.Slots[id].Origin(); origin != nil {
			c.abandon = append(c.abandon, abandonment{alloc: RefOf(origin), change: record.Change})
		}
	}
	c.Log(pb.Event_job, "%s abandons %s on node %s", job.SlotName(id), Volumes(home), home.Node)
}

// Volumes puts a home's volumes into words.
func Volumes(home *pb.Home) string {
	switch n := len(home.Volumes); n {
	case 1:
		return home.Volumes[0]
	case 2:
		return home.Volumes[0] + " and " + home.Volumes[1]
	default:
		return fmt.Sprintf("%s and %d more", home.Volumes[0], n-1)
	}
}

// Data is one slot's data on a node.
type Data struct {
	Job  JobKey
	Slot SlotID
	Home *pb.Home
}

// DataOn returns the data that a node holds, in order. Some may be of jobs that have been purged.
func (s *State) DataOn(node string) []Data {
	homes := map[jobSlot]*pb.Home{}
	for key := range s.homes {
		for id := range s.HomeSlots(key) {
			homes[jobSlot{key, id}] = s.storedHome(key, id)
		}
	}
	// A run's slots have no records, and a service's lag behind its allocs.
	for job := range s.Jobs() {
		if !job.HasVolumes() {
			continue
		}
		for id := range job.Slots {
			_, renamed := s.formerSlot(job, id)
			run := s.Run(id.Run)
			if ended := id.Run != "" && (run == nil || !run.Live()); !ended && !renamed {
				homes[jobSlot{job.Key, id}] = s.ownHome(job, id)
			}
		}
	}
	var found []Data
	for at, home := range homes {
		if home.GetNode() == node && s.HomeNode(home) != nil {
			found = append(found, Data{Job: at.job, Slot: at.slot, Home: home})
		}
	}
	slices.SortFunc(found, func(a, b Data) int {
		return cmp.Or(cmp.Compare(a.Job.String(), b.Job.String()), a.Slot.Compare(b.Slot))
	})
	return found
}

// HasVolumes reports whether any version that is kept can write to a volume that a slot could have to stay with.
func (j *Job) HasVolumes() bool {
	return j.anyGroup(func(g *pb.Group) bool { return len(g.DataVolumes()) > 0 })
}

func (j *Job) anyGroup(is func(*pb.Group) bool) bool {
	for version := range maps.Values(j.Versions) {
		if !version.Spec.PerNode() && slices.ContainsFunc(version.Spec.Groups, is) {
			return true
		}
	}
	return false
}

func (s *State) setHome(job JobKey, id SlotID, home *pb.Home, d *Delta) {
	index := s.homes[job]
	if index == nil {
		index = homeIndex{}
		s.homes[job] = index
	}
	index[id.Group] = withEntry(index[id.Group], id.Index, home)
	if len(index[id.Group]) == 0 {
		delete(index, id.Group)
	}
	if len(index) == 0 {
		delete(s.homes, job)
	}
	d.slots(job).Add(id)
}

// KeepHomes adds what HomeChanges returned to the change.
func (c *Change) KeepHomes(changes []HomeChange) {
	for _, change := range changes {
		// A node that is removed meanwhile takes its homes with it, and must not be left with this one.
		if change.Home != nil && c.state.Node(change.Home.Node) != nil {
			c.others = append(c.others, guard{nodeKey(change.Home.Node), anyRevision})
		}
	}
	c.Homes = append(c.Homes, changes...)
}

func (c *Change) addHomesTo(t *txn) {
	for _, change := range c.Homes {
		if change.Home == nil {
			t.delete(c.Key.home(change.Slot))
		} else {
			t.put(c.Key.home(change.Slot), change.Home)
		}
	}
}
