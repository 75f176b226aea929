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

// jobHomes holds one job's Home records, by group and index.
type jobHomes map[string]map[uint32]*pb.Home

// HomeChange writes a slot's home, or deletes it if Home is nil.
type HomeChange struct {
	Slot SlotID
	Home *pb.Home
}

// dataAbandoned reports whether a person has given up the alloc's data. For an
// alloc that is still wanted, that holds only while something is about to move it.
func (s *State) dataAbandoned(a *Alloc) bool {
	change := a.Intent.GetAbandonedIn()
	if change == 0 {
		return false
	}
	if !a.Wanted() {
		return true
	}
	if change != a.Job.Record.Change {
		return false
	}
	n := s.Node(a.Placed.Node)
	leavingNode := n == nil || !n.Ready() || n.Record.Drain != nil
	return leavingNode || a.Version() != a.Job.Record.Version
}

// Home returns where a slot's data is, or nil if it has none.
func (s *State) Home(job *Job, id SlotID) *pb.Home {
	if former, renamed := s.formerSlot(job, id); renamed {
		return s.storedHome(job.Key, former)
	}
	return s.currentHome(job, id)
}

// HomeNode returns the node of a home, or nil if that is no longer in the cluster.
func (s *State) HomeNode(home *pb.Home) *Node {
	if n := s.Node(home.Node); n != nil && n.Record.Id == home.NodeId {
		return n
	}
	return nil
}

// homeObstacle says why no alloc can start on a home's node and how to mend that, or returns "" if one can.
func (s *State) homeObstacle(home *pb.Home) string {
	n := s.HomeNode(home)
	switch {
	case n == nil:
		return "is no longer in the cluster; leave the slot as it is"
	case !n.Ready():
		return "is silent; bring the node back"
	case n.closedToWork():
		return fmt.Sprintf("takes no new work; open the node with `muster node undrain %s`", n.Name)
	}
	return ""
}

// canHaveHomeRecord holds for the indexed slots of a service. A run's slots do
// not outlive it, and a per-node slot cannot move.
func (id SlotID) canHaveHomeRecord() bool { return id.Run == "" && id.Node == "" }

// storedHome returns a slot's Home record, or nil.
func (s *State) storedHome(job JobKey, id SlotID) *pb.Home {
	if !id.canHaveHomeRecord() {
		return nil
	}
	return s.homes[job][id.Group][id.Index]
}

// currentHome returns the slot's record, brought up to date with its allocs.
func (s *State) currentHome(job *Job, id SlotID) *pb.Home {
	stored := s.storedHome(job.Key, id)
	origin := job.Slots[id].LastStarted()
	if origin == nil || id.Node != "" || s.dataAbandoned(origin) {
		return stored
	}

	group := cmp.Or(origin.Group(), job.Spec().Group(id.Group))
	volumes := group.DataVolumes()
	node := s.Node(origin.Placed.Node)
	unmounted := func(volume string) bool { return !slices.Contains(volumes, volume) }
	switch {
	case len(volumes) == 0, node == nil, origin.Intent.GetStop() == pb.Intent_node_removed:
		return stored
	case stored != nil && !origin.Assigned() && stored.Node != node.Name:
		// The data has moved since, under another name of the group.
		return stored
	case id.Run == "" && job.Spec().Group(id.Group) == nil && len(groupsWriting(job.Spec(), volumes)) > 0:
		// The group has been renamed, and the record goes to the groups that mount its volumes now.
		return stored
	case stored == nil && !origin.Assigned() && s.removedSince(node.Name, origin.Placed.Time.AsTime()):
		// Another machine has the node's name now.
		return nil
	case !group.Anchored() && slices.ContainsFunc(stored.GetVolumes(), unmounted):
		// The record is also for volumes that the group does not mount, and has no say on.
		return stored
	case !group.Anchored():
		// The job now says that these volumes are no reason to stay.
		return nil
	}

	home := &pb.Home{Node: node.Name, NodeId: node.Record.Id}
	if stored.GetNode() == node.Name {
		home.NodeId = stored.NodeId
		volumes = append(volumes, stored.Volumes...)
	}
	slices.Sort(volumes)
	home.Volumes = slices.Compact(volumes)
	return home
}

// groupsWriting returns the groups of a spec that write to any of the volumes.
func groupsWriting(spec *pb.JobSpec, volumes []string) []*pb.Group {
	return slices.DeleteFunc(slices.Clone(spec.Groups), func(g *pb.Group) bool { return !g.WritesToAny(volumes) })
}

// formerSlot is for a group that has been renamed. It returns the slot whose record
// is yet to be handed over to this one: that of the same index, in a group that the
// job no longer has, which shares a volume.
func (s *State) formerSlot(job *Job, id SlotID) (SlotID, bool) {
	homes := s.homes[job.Key]
	if len(homes) == 0 || !id.canHaveHomeRecord() || homes[id.Group][id.Index] != nil {
		return SlotID{}, false
	}
	if origin := job.Slots[id].LastStarted(); origin != nil && origin.Assigned() {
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

// HomeChanges returns the writes that bring a slot's Home record up to date. The
// record of a group that has been renamed goes to all of its successors at once.
func (s *State) HomeChanges(job *Job, id SlotID) (changes []HomeChange) {
	if _, renamed := s.formerSlot(job, id); renamed || !id.canHaveHomeRecord() {
		return nil
	}

	stored := s.storedHome(job.Key, id)
	if stored != nil && job.Spec().Group(id.Group) == nil {
		for _, group := range groupsWriting(job.Spec(), stored.Volumes) {
			successor := SlotID{Group: group.Name, Index: id.Index}
			if former, _ := s.formerSlot(job, successor); former == id {
				changes = append(changes, HomeChange{Slot: successor, Home: stored})
			}
		}
	}
	if len(changes) > 0 {
		return append(changes, HomeChange{Slot: id})
	}
	if home := s.currentHome(job, id); !proto.Equal(home, stored) {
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

	record := c.editRecord()
	slots := []SlotID{id}
	if former, renamed := c.state.formerSlot(job, id); renamed {
		slots = append(slots, former)
	}
	for _, id := range slots {
		if c.state.storedHome(c.Key, id) != nil {
			c.Homes = append(c.Homes, HomeChange{Slot: id})
		}
		if origin := job.Slots[id].LastStarted(); origin != nil {
			c.abandoned = append(c.abandoned, abandonment{alloc: AllocRefOf(origin), change: record.Change})
		}
	}
	c.logAct(pb.Event_job, "%s abandons %s on node %s", job.SlotName(id), DescribeVolumes(home), home.Node)
}

// DescribeVolumes puts a home's volumes into words.
func DescribeVolumes(home *pb.Home) string {
	switch n := len(home.Volumes); n {
	case 1:
		return home.Volumes[0]
	case 2:
		return home.Volumes[0] + " and " + home.Volumes[1]
	default:
		return fmt.Sprintf("%s and %d more", home.Volumes[0], n-1)
	}
}

// SlotData is one slot's data on a node.
type SlotData struct {
	Job  JobKey
	Slot SlotID
	Home *pb.Home
}

// DataOn returns the data that a node holds, in order. Some may be of jobs that have been purged.
func (s *State) DataOn(node string) []SlotData {
	// A run's slots have no records, and a service's records lag behind its allocs.
	candidates := Set[jobSlot]{}
	maps.Copy(candidates, s.homesByNode[node])
	hasVolumes := map[*Job]bool{}
	for a := range allocsOf(s.allocsByNode[node].all()) {
		if _, known := hasVolumes[a.Job]; !known {
			hasVolumes[a.Job] = a.Job.HasVolumes()
		}
		if hasVolumes[a.Job] {
			candidates.Add(jobSlot{job: a.Job.Key, slot: a.Slot()})
		}
	}

	var found []SlotData
	for at := range candidates {
		if home := s.dataOf(at); home.GetNode() == node && s.HomeNode(home) != nil {
			found = append(found, SlotData{Job: at.job, Slot: at.slot, Home: home})
		}
	}
	slices.SortFunc(found, func(a, b SlotData) int {
		return cmp.Or(cmp.Compare(a.Job.String(), b.Job.String()), a.Slot.Compare(b.Slot))
	})
	return found
}

// dataOf returns where the data of a slot is, or nil. The slot's job may have been purged.
func (s *State) dataOf(at jobSlot) *pb.Home {
	job := s.Job(at.job)
	if job == nil || job.Slots[at.slot] == nil || !job.HasVolumes() {
		return s.storedHome(at.job, at.slot)
	}
	if at.slot.Run != "" {
		if run := s.Run(at.slot.Run); run == nil || !run.Live() {
			return nil
		}
	}
	if _, renamed := s.formerSlot(job, at.slot); renamed {
		return nil // it is counted under the group's former name
	}
	return s.currentHome(job, at.slot)
}

// HasVolumes reports whether any version that is kept can write to a volume that would tie a slot to its node.
func (j *Job) HasVolumes() bool {
	return j.anyGroup(func(g *pb.Group) bool { return len(g.DataVolumes()) > 0 })
}

// anyGroup reports whether a test holds for a group of any version that is kept, other than a per-node one.
func (j *Job) anyGroup(test func(*pb.Group) bool) bool {
	for _, version := range j.Versions {
		if !version.Spec.PerNode() && slices.ContainsFunc(version.Spec.Groups, test) {
			return true
		}
	}
	return false
}

func (s *State) setHome(key *keyParts, record *pb.Home, _ int64, d *Delta) {
	at := jobSlot{job: key.job, slot: key.slot}
	if old := s.storedHome(at.job, at.slot); old != nil {
		deleteMember(s.homesByNode, old.Node, at)
	}
	if record != nil {
		addMember(s.homesByNode, record.Node, at)
	}

	homes, group := s.homes[at.job], at.slot.Group
	if homes == nil {
		homes = jobHomes{}
		s.homes[at.job] = homes
	}
	homes[group] = withEntry(homes[group], at.slot.Index, record)
	if len(homes[group]) == 0 {
		delete(homes, group)
	}
	if len(homes) == 0 {
		delete(s.homes, at.job)
	}
	d.markSlot(at.job, at.slot)
}

// WriteHomes adds what HomeChanges returned to the change.
func (c *Change) WriteHomes(changes []HomeChange) {
	for _, change := range changes {
		// A node that is removed meanwhile takes its homes with it, and must not be left with this one.
		if change.Home != nil && c.state.Node(change.Home.Node) != nil {
			c.nodeGuards = append(c.nodeGuards, guard{key: nodeKey(change.Home.Node), revision: anyRevision})
		}
	}
	c.Homes = append(c.Homes, changes...)
}

func (c *Change) addHomesTo(t *txn) {
	for _, change := range c.Homes {
		t.putOrDelete(c.Key.home(change.Slot), change.Home)
	}
}
