package reconciler

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// draft is a plan while it is being made.
type draft struct {
	ledger  *placement.Ledger
	rng     *rand.Rand
	changes map[store.JobKey]*store.Change
}

func newDraft(state *store.State, rng *rand.Rand) *draft {
	return &draft{placement.NewLedger(state), rng, map[store.JobKey]*store.Change{}}
}

// pass turns one job's survey into one change. If the change fills up, the rest
// is left for the next pass, which the commit itself sets off.
type pass struct {
	*survey
	*draft
	limit int // of keys written

	// deployment is the record as this pass will leave it, or nil if the job is stopped.
	deployment *pb.Deployment
	// unpaced lifts the update policy, to show a whole rollout at once.
	unpaced bool
	pickers map[*placement.Ask]*placement.Picker

	// tried counts, by group, the slots that this pass gives to a guarded version, and takenDown those that it makes unavailable.
	tried, takenDown map[*groupSurvey]int
	disturbed        store.Set[store.SlotID] // slots whose allocs it replaces, moves or restarts
	// outrun says that the plan has taken room which the survey counted on, so another pass is needed.
	outrun bool

	change  *store.Change
	evicted []*store.Alloc
	ended   store.Set[string] // runs
	visited []*groupSurvey
	waiting []*pb.Waiting
	wake    []time.Time
}

func newPass(s *survey, d *draft, limit int) *pass {
	p := &pass{
		survey: s, draft: d, limit: limit, pickers: map[*placement.Ask]*placement.Picker{}, ended: store.Set[string]{},
		tried: map[*groupSurvey]int{}, takenDown: map[*groupSurvey]int{}, disturbed: store.Set[store.SlotID]{},
	}
	p.change = p.changeOf(s.job.Key)
	return p
}

func (p *pass) changeOf(job store.JobKey) *store.Change {
	if p.changes[job] == nil {
		p.changes[job] = p.state.Change(job, p.now, "")
	}
	return p.changes[job]
}

func (p *pass) run() {
	p.change.PruneVersions(p.state.KeepVersions(), p.limit, p.neededVersions())
	if p.job.Spec().Batch() {
		p.endRuns()
		if p.doChores() {
			p.doRuns()
		}
	} else {
		settled := p.doChores()
		p.openDeployment()
		if settled && !p.judgeDeployment() {
			p.doGroups()
		}
		p.closeDeployment()
	}
	for _, g := range p.visited {
		if g.stuck() && !slices.Contains(p.stuck, g) {
			p.stuck = append(p.stuck, g)
		}
	}
	p.stuck = slices.DeleteFunc(p.stuck, func(g *groupSurvey) bool { return !g.stuck() })
	p.noteWaiting()
	p.logAllocs()
}

func (p *pass) size() int  { return p.change.Weight() + 2*len(p.evicted) }
func (p *pass) full() bool { return p.size() >= p.limit }

// neededVersions returns those that a slot may yet be given, though none has them now.
func (p *pass) neededVersions() (versions []uint32) {
	if p.job.Spec().Batch() {
		return nil
	}
	if d := p.job.Deployment; d != nil {
		versions = append(versions, d.Version) // which the next deployment may fall back on
	}
	for _, g := range p.groups {
		if g.fallbackVersion != nil {
			versions = append(versions, *g.fallbackVersion)
		}
	}
	return versions
}

// doChores reports whether it got through them all.
func (p *pass) doChores() bool {
	for id := range p.chores.all {
		if p.full() {
			return false
		}
		f, c := p.assess(id), p.change
		for _, stop := range f.stops {
			p.stop(stop)
		}
		for _, a := range f.moves {
			p.move(a, p.groups[groupID{id.Run, id.Group}].ask.Version)
		}
		c.Grant = append(c.Grant, f.grants...)
		c.KeepHomes(f.homes)
		c.Unknown, c.Return = append(c.Unknown, f.unknown...), append(c.Return, f.returns...)
		if f.record != nil && !p.ended.Has(id.Run) { // else the run's own record says it
			c.Slots = append(c.Slots, *f.record)
		}
		c.Collect = append(c.Collect, f.collect...)
	}
	return true
}

func (p *pass) stop(stop store.Stop) {
	if a := p.state.Alloc(stop.Alloc.ID); a.Wanted() {
		p.ledger.Release(a)
	}
	p.change.Stop = append(p.change.Stop, stop)
}

func (p *pass) move(a *store.Alloc, to *pb.Version) {
	p.ledger.Spare(a)
	p.change.Move = append(p.change.Move, store.Move{Alloc: store.RefOf(a), Version: to})
}

// fill gives each empty slot an alloc.
func (p *pass) fill(g *groupSurvey) {
	p.visited = append(p.visited, g)
	if g.noRoom != nil {
		return
	}
	g.unblockFilling()
	// Slots differ in where they fit only by their version, their data or their node.
	alike := !g.guarded && !g.ask.HasData() && !g.perNode()
	for id := range g.each(empty) {
		if p.full() {
			return
		}
		if !p.fillSlot(g, id) && (alike || g.isFresh(id)) {
			return
		}
	}
}

// fillSlot reports whether the slot found room.
func (p *pass) fillSlot(g *groupSurvey, id store.SlotID) bool {
	own := g.ownAsk(g.state(id))
	// An empty slot is the best one to try a version on, as no alloc has to stop for it.
	trial := own != g.ask && p.mayTry(g, id)
	if trial && p.fillWith(g, g.ask, id, pb.Placed_no_purpose) {
		p.countTrial(g, id)
		return true
	}
	if p.fillWith(g, own, id, pb.Placed_no_purpose) {
		return true
	}
	// With no room for the old version there may be no alloc to start a canary beside.
	if own != g.ask && p.missingCanaries(g) > 0 && p.fillWith(g, g.ask, id, pb.Placed_canary) {
		p.countTrial(g, id)
		return true
	}
	if id.Node == "" {
		g.noRoom = cmp.Or(g.noRoom, own)
	} else if trial || len(p.nodeAsks(g, id)) == 1 { // it had room when it was assessed
		p.stale.Add(id)
		p.outrun = true
	}
	return false
}

func (p *pass) fillWith(g *groupSurvey, ask *placement.Ask, id store.SlotID, purpose pb.Placed_Purpose) bool {
	// One that waits for its own node says nothing of the others, nor they of it.
	if slices.Contains(g.toFill.anywhere, ask) && p.homeOf(ask, id) == nil {
		return false
	}
	last := p.job.Slots[id].Last()
	if last != nil && last.Intent.GetStop() == pb.Intent_drained && g.run == nil && id.Node == "" {
		purpose = cmp.Or(purpose, pb.Placed_migration)
	}
	spot, fits := p.pick(ask, id, last)
	if fits {
		p.place(ask, id, spot, purpose)
	} else if id.Node == "" {
		p.lack(&g.toFill, ask, id)
	}
	return fits
}

// pick finds a spot for the alloc that follows last, which may be nil.
func (p *pass) pick(ask *placement.Ask, id store.SlotID, last *store.Alloc) (placement.Spot, bool) {
	if id.Node != "" {
		return p.ledger.On(ask, p.state.Node(id.Node), true)
	}
	if ask.HasData() {
		if spot, decided := p.pickHome(ask, id); decided {
			return spot, spot.Node != nil
		}
	}
	var avoid string
	if failedByItself(last) {
		avoid = last.Placed.Node
	} else if last != nil && last.Intent.GetStop() == pb.Intent_replaced { // it was stopped first, and has no reason to move
		if n := p.state.Node(last.Placed.Node); n != nil {
			if spot, fits := p.ledger.On(ask, n, false); fits {
				return spot, true
			}
		}
	}
	if p.pickers[ask] == nil {
		p.pickers[ask] = p.ledger.Picker(ask)
	}
	return p.pickers[ask].Pick(avoid)
}

// place adds an alloc, and to the same plan the evictions that it needs.
func (p *pass) place(ask *placement.Ask, id store.SlotID, spot placement.Spot, purpose pb.Placed_Purpose) {
	placed, alloc := p.ledger.Reserve(ask, spot, p.rng), fmt.Sprintf("%016x", p.rng.Uint64())
	placed.JobId, placed.Change, placed.Time, placed.Purpose = p.job.Record.Id, p.job.Record.Change, pb.Time(p.now), purpose
	placed.Run, placed.Index, placed.PerNode = id.Run, id.Index, id.Node != ""
	placed.Claim = id.Run != "" || ask.Group.Exclusive()
	if ask.Group.EphemeralDisk.GetSticky() && purpose != pb.Placed_canary { // whose forerunner goes on using its disk
		placed.Previous = p.previous(id, spot.Node)
	}
	if slot := p.job.Slots[id]; slot != nil {
		placed.Attempt, placed.Starts = slot.Record.GetAttempt(), slot.Record.GetStarts()
		if last := slot.Last(); last != nil {
			placed.Attempt = max(placed.Attempt, last.Placed.Attempt)
			if id.Run != "" {
				placed.Starts = max(placed.Starts, last.Starts())
			}
		}
	}
	placed.Attempt++
	p.change.Place = append(p.change.Place, store.Placement{Alloc: alloc, Placed: placed})

	for _, victim := range spot.Evict {
		c := p.changeOf(victim.Job.Key)
		c.Preempt = append(c.Preempt, store.Preemption{Alloc: store.RefOf(victim), By: alloc, For: p.job.Key})
		p.evicted = append(p.evicted, victim)
	}
}
