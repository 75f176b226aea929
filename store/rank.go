package store

import (
	"cmp"
	"iter"
	"strings"

	"muster/pb"
)

// This file keeps each job's allocs in the order in which people are shown
// them, so that showing a few of a huge job does not look at the rest.

// Rank says how much of a person's attention an alloc deserves. Lists show the lowest rank first.
type Rank uint8

// The ranks, in order.
const (
	// RankTroubled is for an alloc that is ailing or on a silent node, or whose failure is its slot's last word.
	RankTroubled Rank = iota
	// RankLive is for any other that has not ended.
	RankLive
	// RankEnded is for the rest.
	RankEnded

	// RankCount is how many ranks there are.
	RankCount
)

// allocClass is all that a job's allocIndex has recorded of an alloc.
type allocClass struct {
	rank        Rank
	pastFailure bool
	condition   Condition
}

// Rank returns the alloc's rank among all of its job's. The failures of a run
// that has ended rank as ended, or they would stay above the job's newest run.
func (a *Alloc) Rank() Rank { return a.class.rank }

// RankWithFailures is Rank with the failures of ended runs still counted as trouble.
func (a *Alloc) RankWithFailures() Rank {
	if a.class.pastFailure {
		return RankTroubled
	}
	return a.class.rank
}

// AllocOrder is an alloc's place in a list. It may be kept, and compared outside a view.
type AllocOrder struct {
	alloc     *Alloc // only for its id and its job's key
	placed    *pb.Placed
	runNumber uint32
}

// Order returns the alloc's place in a list.
func (a *Alloc) Order() AllocOrder {
	return AllocOrder{alloc: a, placed: a.Placed, runNumber: a.runNumber}
}

// Compare lists by job, run and slot, with the newest run and a slot's newest alloc first.
func (o AllocOrder) Compare(other AllocOrder) int {
	if o.alloc.Job != other.alloc.Job {
		return o.alloc.Job.Key.Compare(other.alloc.Job.Key)
	}
	if o.runNumber != other.runNumber {
		return cmp.Compare(other.runNumber, o.runNumber)
	}
	if bySlot := SlotOf(o.placed).Compare(SlotOf(other.placed)); bySlot != 0 {
		return bySlot
	}
	return cmp.Or(cmp.Compare(other.placed.Attempt, o.placed.Attempt), strings.Compare(o.alloc.ID, other.alloc.ID))
}

func compareAllocOrders(a, b *Alloc) int { return a.Order().Compare(b.Order()) }

// allocIndex holds one job's allocs. Each index is in AllocOrder, and is nil while it is empty.
type allocIndex struct {
	byRank       [RankCount]*index[*Alloc]
	pastFailures *index[*Alloc] // these are also among the ended
	healthy      int
	// byCondition holds the allocs of each condition that has a cause.
	byCondition [conditionCount]*index[*Alloc]
}

// Ranked returns a snapshot of the job's allocs of one Rank, in AllocOrder.
func (x *allocIndex) Ranked(rank Rank) iter.Seq[*Alloc] { return x.byRank[rank].all() }

// RankedCount returns how many of the job's allocs have that Rank.
func (x *allocIndex) RankedCount(rank Rank) int { return x.byRank[rank].len() }

// PastFailures returns a snapshot, in AllocOrder, of the allocs that would rank as troubled had their run not ended.
func (x *allocIndex) PastFailures() iter.Seq[*Alloc] { return x.pastFailures.all() }

// Allocs returns a snapshot of all the job's allocs, by Rank and then in AllocOrder.
func (x *allocIndex) Allocs() iter.Seq[*Alloc] {
	var ranked [RankCount]iter.Seq[*Alloc]
	for rank := range RankCount {
		ranked[rank] = x.Ranked(rank)
	}
	return func(yield func(*Alloc) bool) {
		for _, allocs := range ranked {
			for a := range allocs {
				if !yield(a) {
					return
				}
			}
		}
	}
}

// AllocCount returns how many allocs the job has on record, ended or not.
func (x *allocIndex) AllocCount() int {
	return x.RankedCount(RankTroubled) + x.RankedCount(RankLive) + x.RankedCount(RankEnded)
}

// InCondition returns how many of the job's allocs are in a condition other than NoCondition.
func (x *allocIndex) InCondition(c Condition) int {
	if c == ConditionHealthy {
		return x.healthy
	}
	return x.byCondition[c].len()
}

// FirstInCondition returns the first few of the job's allocs that are in a condition that has a cause.
func (x *allocIndex) FirstInCondition(c Condition, limit int) []*Alloc {
	var allocs []*Alloc
	for a := range x.byCondition[c].all() {
		if len(allocs) == limit {
			break
		}
		allocs = append(allocs, a)
	}
	return allocs
}

// classOf works out an alloc's class. That depends on its own keys, on whether it
// is its slot's last, on its version and on its run, so a change to any of those calls classify.
func (j *Job) classOf(a *Alloc) allocClass {
	condition := conditionOf(a)
	if condition >= ConditionStarting {
		return allocClass{rank: RankTroubled, condition: condition}
	}
	hasOwnCause := a.Status.GetCause() != "" && a.Intent.GetStop() == pb.Intent_no_stop
	if !a.Ended() {
		if hasOwnCause || a.State() == pb.Alloc_unknown {
			return allocClass{rank: RankTroubled, condition: condition}
		}
		return allocClass{rank: RankLive, condition: condition}
	}

	if !hasOwnCause || a != j.Slots[a.Slot()].Last() {
		return allocClass{rank: RankEnded}
	}
	if run := j.runsByID[a.Placed.Run]; run != nil && !run.Live() {
		return allocClass{rank: RankEnded, pastFailure: true}
	}
	return allocClass{rank: RankTroubled}
}

// classify moves an alloc within the index, if its class or its run's number has changed.
func (j *Job) classify(a *Alloc) {
	class := j.classOf(a)
	sameRun := a.runNumber == j.RunNumber(a.Placed.Run)
	turnsHealthy := a.class == allocClass{rank: RankLive} && class == allocClass{rank: RankLive, condition: ConditionHealthy}
	switch {
	case sameRun && class == a.class:
	case sameRun && turnsHealthy: // This is the usual change, and moves it in no index.
		a.class = class
		j.healthy++
	default:
		j.removeFromIndex(a)
		j.addToIndex(a)
	}
}

func (j *Job) classifySlot(slot *Slot) {
	for _, a := range slot.Allocs {
		j.classify(a)
	}
}

func (j *Job) addToIndex(a *Alloc) {
	a.class = j.classOf(a)
	a.runNumber = j.RunNumber(a.Placed.Run)
	j.countClass(a, +1)
}

func (j *Job) removeFromIndex(a *Alloc) { j.countClass(a, -1) }

func (x *allocIndex) countClass(a *Alloc, sign int) {
	rank := a.class.rank
	x.byRank[rank] = setSparse(x.byRank[rank], compareAllocOrders, a, sign > 0)
	if a.class.pastFailure {
		x.pastFailures = setSparse(x.pastFailures, compareAllocOrders, a, sign > 0)
	}
	switch c := a.class.condition; {
	case c == ConditionHealthy:
		x.healthy += sign
	case c >= ConditionStarting:
		x.byCondition[c] = setSparse(x.byCondition[c], compareAllocOrders, a, sign > 0)
	}
}
