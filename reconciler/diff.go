package reconciler

import (
	"slices"
	"time"

	"muster/pb"
	"muster/store"
)

const (
	// keepEndedAllocs is how many ended allocs a slot keeps, for `status` and `logs`.
	keepEndedAllocs = 2
	// keepDroppedSlotFor is how long they are kept once the job no longer has the slot.
	keepDroppedSlotFor = time.Hour
)

// slotDiff is what one slot needs.
type slotDiff struct {
	slotSummary
	slotUpdates
	// expires is when the diff will change with no write to the store. It is zero if it will not.
	expires time.Time

	// The rest is only for the slots of a service or a system job.

	// primary is the wanted alloc that fills the slot, and canary an up-to-date one that runs
	// beside it. Either may be nil.
	primary *store.Alloc
	canary  *store.Alloc
	drain   drainState
	// outOfReach says that a deployment cannot finish with the slot until a node is back,
	// or its alloc is lost.
	outOfReach bool
	// failure says why the slot fails the deployment, if it does, and failedAlloc
	// which alloc is at fault.
	failure     string
	failedAlloc *store.Alloc
	// needsFallback says that the slot has only an unpromoted canary, and needs an alloc of the
	// fallback beside it again.
	needsFallback bool
	// retained says that the job no longer has the slot, and its alloc is kept for now.
	retained bool
	// needsRestart says that the slot's serving alloc waits for a grant to restart
	// for a changed input.
	needsRestart bool
	// unrecovered is the alloc that has left the slot down since such a restart, if there is one.
	unrecovered *store.Alloc
}

// slotUpdates is the writes that a slot needs whatever else happens. They take no room, and no
// policy slows them down.
type slotUpdates struct {
	stops []store.Stop
	// moves holds the allocs that go to the group's version in place.
	moves   []*store.Alloc
	unknown []store.Unknown
	returns []store.Reconnect
	grants  []store.RestartGrant
	homes   []store.HomeChange
	record  *store.SlotChange
	// collect holds the ids of ended allocs to delete.
	collect []string
}

func (u *slotUpdates) hasUpdates() bool {
	allocWrites := len(u.stops) + len(u.moves) + len(u.unknown) + len(u.returns) + len(u.grants) + len(u.collect)
	return allocWrites > 0 || len(u.homes) > 0 || u.record != nil
}

func (u *slotUpdates) stopsAlloc(a *store.Alloc) bool {
	return slices.ContainsFunc(u.stops, func(stop store.Stop) bool { return stop.Alloc.ID == a.ID })
}

// slotDiffer works out the diff of one slot. It reads the state and the index's time, and
// writes only its own diff.
type slotDiffer struct {
	*jobIndex
	id store.SlotID
	// group is nil if the job has no such group, or no such live run.
	group *groupIndex
	slot  *store.Slot
	diff  slotDiff
}

// unusedSlot stands for every slot that the store knows nothing of. It is never written.
var unusedSlot store.Slot

// storedSlot returns what the store knows of a slot. It never returns nil.
func (ix *jobIndex) storedSlot(id store.SlotID) *store.Slot {
	if slot := ix.job.Slots[id]; slot != nil {
		return slot
	}
	return &unusedSlot
}

func (ix *jobIndex) newSlotDiffer(id store.SlotID) slotDiffer {
	return slotDiffer{jobIndex: ix, id: id, group: ix.groupOf(id), slot: ix.storedSlot(id)}
}

// diffSlot decides what a slot needs, from the state and the time alone.
func (ix *jobIndex) diffSlot(id store.SlotID) slotDiff {
	d := ix.newSlotDiffer(id)

	whyUnwanted := d.whyUnwanted()
	var copies []*store.Alloc
	for _, a := range d.slot.Allocs {
		stays := d.diffAlloc(a, whyUnwanted)
		if stays {
			copies = append(copies, a)
		}
	}

	switch {
	case id.Run != "" && d.group != nil:
		d.diffBatchSlot(copies)
	case whyUnwanted == pb.Intent_no_stop:
		d.diffServiceSlot(copies)
	}

	d.diffHomes()
	d.collectEndedAllocs()
	d.collectRecord()
	return d.diff
}

// hasCome reports whether a time has come. Deadlines are tested through it, so
// that the diff expires at the first of those that have not.
func (d *slotDiffer) hasCome(at time.Time) bool {
	if !at.After(d.now) {
		return true
	}
	d.diff.expires = earliest(d.diff.expires, at)
	return false
}

func (d *slotDiffer) stop(a *store.Alloc, why pb.Intent_Stop) {
	d.diff.stops = append(d.diff.stops, store.Stop{Alloc: store.AllocRefOf(a), Why: why})
}

func (d *slotDiffer) setRecord(record *pb.SlotRecord) {
	d.diff.record = &store.SlotChange{Slot: d.id, Record: record}
}

// whyUnwanted says why the job does not want the slot, or returns no_stop if it does.
func (d *slotDiffer) whyUnwanted() pb.Intent_Stop {
	if d.id.Run != "" {
		if d.group == nil || d.group.run.CancelCause() != "" {
			return pb.Intent_cancelled
		}
		return pb.Intent_no_stop // Work that has begun may finish where it is.
	}

	switch {
	case d.job.Stopped():
		return pb.Intent_job_stopped
	case d.isDropped():
		return pb.Intent_scaled_down
	case d.id.Node == "":
		return pb.Intent_no_stop
	}

	n := d.state.Node(d.id.Node)
	switch {
	case !d.group.request.Suits(n) && !d.keepsRuledOutNode():
		return pb.Intent_node_ineligible
	case n.Drained():
		return pb.Intent_drained
	}
	return pb.Intent_no_stop
}

// isDropped reports whether the current version of a service or a system job has no such slot,
// whether or not the job is stopped.
func (d *slotDiffer) isDropped() bool {
	switch {
	case d.id.Run != "":
		return false
	case d.group == nil:
		return true
	case d.id.Node != "":
		return d.state.Node(d.id.Node) == nil
	}
	return d.id.Index >= d.group.size
}

// diffAlloc applies the rules that look at one alloc alone. It reports whether
// the alloc is still a copy of the slot after them: one that is wanted, in a slot that is wanted.
func (d *slotDiffer) diffAlloc(a *store.Alloc, whyUnwanted pb.Intent_Stop) bool {
	if !a.Assigned() {
		return false
	}
	live := d.followNode(a)
	if !live || !a.Wanted() {
		return false
	}

	switch {
	case whyUnwanted == pb.Intent_scaled_down && d.mayRetain(a) && !d.pastDrainDeadline(a):
		d.diff.retained = true
	case whyUnwanted != pb.Intent_no_stop:
		d.stop(a, whyUnwanted)
	case d.pastDrainDeadline(a):
		d.stop(a, pb.Intent_drained)
	default:
		return true
	}
	return false
}

// diffHomes brings the slot's Home record up to date. That can be out of date
// only if the slot has had an alloc, or its group has been dropped.
func (d *slotDiffer) diffHomes() {
	mayHaveChanged := len(d.slot.Allocs) > 0 || d.group == nil
	if d.hasVolumes && mayHaveChanged {
		d.diff.homes = d.state.HomeChanges(d.job, d.id)
	}
}

// collectEndedAllocs deletes the ended allocs that the slot no longer needs. What it leaves of a
// run's slot goes with the run.
func (d *slotDiffer) collectEndedAllocs() {
	dropped := d.isDropped()
	var origin *store.Alloc
	if !dropped {
		origin = d.neededOrigin()
	}

	ended := 0
	for _, a := range slices.Backward(d.slot.Allocs) {
		if a.Assigned() || a.State() == pb.Alloc_complete || a == origin || a == d.diff.unrecovered {
			continue
		}
		ended++
		tooMany := ended > keepEndedAllocs
		tooOld := !tooMany && dropped && d.hasCome(lastTransition(a).Add(keepDroppedSlotFor))
		if tooMany || tooOld {
			d.diff.collect = append(d.diff.collect, a.ID)
		}
	}
}

// neededOrigin returns the slot's last alloc that was started, if that must be kept, or else
// nil. It has the slot's sticky disk, perhaps the fallback's. For a run it shows that the work
// has started, and where.
func (d *slotDiffer) neededOrigin() *store.Alloc {
	g := d.group
	if g == nil {
		return nil
	}
	if g.request.HasData() || g.guarded || d.id.Run != "" {
		return d.slot.LastStarted()
	}
	return nil
}

// collectRecord deletes the record of a service's slot once it has no use.
//
// A record lapses with the job's next change. It still stays for as long as it
// shows that the failure of the slot's last alloc has been counted.
func (d *slotDiffer) collectRecord() {
	record := d.slot.Record
	if record == nil || d.diff.record != nil || d.id.Run != "" {
		return
	}

	if last := d.slot.Last(); last != nil {
		lapsed := record.Change != d.inputs.change
		if !lapsed || record.Attempt == last.Placed.Attempt {
			return
		}
	}
	d.setRecord(nil)
}

// lastTransition returns when a task of the alloc last changed its state, or else when the alloc
// was placed. For an alloc that has ended that is its end, and for one that runs its last start.
func lastTransition(a *store.Alloc) time.Time {
	at := a.Placed.Time.AsTime()
	for _, task := range a.Status.GetTasks() {
		at = latest(at, pb.AsTime(task.Since))
	}
	return at
}

// failedByItself reports whether an alloc failed with nobody having told it to stop. a may be nil.
func failedByItself(a *store.Alloc) bool {
	return a != nil && a.State() == pb.Alloc_failed && a.Intent.GetStop() == pb.Intent_no_stop
}

// fillableState returns the state of a slot that may be filled now. A per-node slot has to wait if
// its own node has no room.
func (d *slotDiffer) fillableState() slotState {
	if d.id.Node == "" {
		return slotEmpty
	}

	n := d.state.Node(d.id.Node)
	for _, req := range d.perNodeRequests(d.group, d.id) {
		if d.storedRoom.Fits(req, n) {
			return slotEmpty
		}
	}
	return slotNoRoomOnNode
}

// takesPerNodeWork reports whether this per-node job can expect to start on a
// node, which may be nil.
func (ix *jobIndex) takesPerNodeWork(n *store.Node) bool {
	if n == nil || !n.Ready() || n.Record.Drain != nil {
		return false
	}
	return !n.Record.Cordoned || !ix.job.Spec().Batch() // A cordon does not keep out system jobs.
}
