package reconciler

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// A plan is one transaction. One job may fill only part of it, so that a huge
// job does not hold up a small one. A large record counts as several keys, which
// keeps a plan at about half of the bytes that etcd takes.
const (
	keysPerPlan = 2000
	keysPerJob  = 1000
	// Assessing this many slots takes about as long as writing one key.
	slotsPerKey = 20
)

// Plan is what must change, as data.
type Plan struct {
	// Changes commit together or not at all.
	Changes []*store.Change
	// Notes are for after the commit.
	Notes []store.Note

	turns   []turn
	writers []turn // those whose passes made changes
}

// Planner makes plans. All that it remembers is an index of the state, so a new
// Planner decides as an old one would.
type Planner struct {
	surveys   map[store.JobKey]*survey
	perNode   store.Set[store.JobKey]                  // jobs with per-node slots that are wanted now
	followers map[store.JobKey]store.Set[store.JobKey] // the jobs that come after each
	alarms    ordered[alarm]
	jobAlarms map[store.JobKey]time.Time // each job's one alarm that is for no slot
	watches   map[string]*nodeWatch
	setbacks  map[store.JobKey]setback
	lastNow   time.Time
	// conflicted says that the last plan was stale, and is being made again as it was.
	conflicted bool
	agenda

	planLimit, jobLimit, mostWriters int
	// roomTests counts the asks that wakeLines has held against a node.
	roomTests int
}

// alarm asks for a job, and one slot of it if any, to be looked at again.
type alarm struct {
	at   time.Time
	job  store.JobKey
	slot store.SlotID
}

func (a alarm) Compare(b alarm) int {
	return cmp.Or(a.at.Compare(b.at), compareJobs(a.job, b.job), a.slot.Compare(b.slot))
}

// NewPlanner returns a planner that knows nothing yet. The first delta that it
// gets must name everything.
func NewPlanner() *Planner {
	return &Planner{
		surveys:   map[store.JobKey]*survey{},
		perNode:   store.Set[store.JobKey]{},
		followers: map[store.JobKey]store.Set[store.JobKey]{},
		jobAlarms: map[store.JobKey]time.Time{},
		watches:   map[string]*nodeWatch{},
		setbacks:  map[store.JobKey]setback{},
		agenda:    agenda{queued: map[store.JobKey]turn{}, lines: map[string]*line{}, inLine: map[store.JobKey]standingInLine{}},
		planLimit: keysPerPlan,
		jobLimit:  keysPerJob,

		mostWriters: keysPerPlan,
	}
}

// Plan returns the next plan. delta is what has changed since the last call.
// Done must be told how its commit went.
func (p *Planner) Plan(state *store.State, delta *store.Delta, now time.Time, rng *rand.Rand) Plan {
	p.observe(state, delta, now)

	var plan Plan
	var later, cutShort, solitary []turn
	d := newDraft(state, rng)
	for room := p.planLimit; room > 0 && len(plan.writers) < p.mostWriters; room-- {
		t, ok := p.pop()
		if !ok {
			break
		}
		job := state.Job(t.job)
		if job == nil {
			p.forget(t.job)
			p.stand(t, "")
			p.setAlarm(t.job, time.Time{})
			delete(p.setbacks, t.job)
			continue
		}
		if d.changes[t.job] != nil { // it has had its pass, or has lost an alloc to another's
			later = append(later, t)
			continue
		}
		setback, alone := p.setbacks[t.job]
		if stillToCome(setback.until, now, longestPause) {
			p.setAlarm(t.job, setback.until)
			continue
		} else if alone && len(plan.writers) > 0 {
			solitary = append(solitary, t)
			continue
		}
		s, limit := p.survey(state, job), max(1, min(room, p.jobLimit)>>setback.refusals)
		if !s.refresh(now, limit*slotsPerKey, func(slot store.SlotID, at time.Time) { p.alarms.include(alarm{at, t.job, slot}, true) }) {
			cutShort, room = append(cutShort, t), room-limit
			if job.Spec().PerNode() {
				p.perNode.Add(t.job)
			}
			continue
		}
		pass, shielded := newPass(s, d, limit), d.ledger.Shielded()
		pass.run()
		p.conclude(pass, &plan)
		if room -= pass.size(); pass.full() {
			cutShort = append(cutShort, t)
		}
		if len(s.stuck) > 0 && slices.ContainsFunc(slices.Collect(maps.Values(s.asks)), shielded) {
			s.unblock()
			later = append(later, t)
		} else if pass.outrun {
			later = append(later, t)
		}
		if pass.change.Size() == 0 {
			continue
		}
		plan.writers = append(plan.writers, t)
		if alone || pass.change.Version != nil { // a spec can be large
			break
		}
	}
	for _, t := range solitary {
		p.pushFirst(t)
	}
	for _, t := range later {
		p.push(t)
	}
	for _, t := range cutShort {
		p.pushLast(t)
	}
	for _, key := range slices.SortedFunc(maps.Keys(d.changes), compareJobs) {
		if c := d.changes[key]; c.Size() > 0 {
			plan.Changes = append(plan.Changes, c)
		}
	}
	return plan
}

// conclude files what a pass has left for later.
func (p *Planner) conclude(pass *pass, plan *Plan) {
	key, t := pass.job.Key, turnOf(pass.job)
	if r, ok := pass.hungry.first(); ok {
		t.since = r.Due.AsTime()
	}
	plan.turns = append(plan.turns, t)
	if !slices.EqualFunc(pass.job.Waiting, pass.waiting, func(a, b *pb.Waiting) bool { return proto.Equal(a, b) }) {
		plan.Notes = append(plan.Notes, store.NoteWaiting(key, pass.waiting))
	}
	var wake time.Time
	if len(pass.wake) > 0 {
		wake = slices.MinFunc(pass.wake, time.Time.Compare)
	}
	p.setAlarm(key, wake)
	var shape strings.Builder
	for _, g := range pass.stuck {
		if shape.WriteString(g.ask.Shape()); g.run == nil && (g.noRoom == nil || len(pass.asks) > len(pass.groups)) {
			shape.WriteString(key.String()) // where it fits depends on its own allocs
		}
	}
	if len(pass.crowded) > 0 {
		shape.WriteString(key.String())
	}
	p.stand(t, shape.String())
	if delete(p.perNode, key); pass.job.Spec().PerNode() && len(pass.groups) > 0 {
		p.perNode.Add(key)
	}
}

// setAlarm replaces the job's alarm. The zero time only clears it.
func (p *Planner) setAlarm(job store.JobKey, at time.Time) {
	old, set := p.jobAlarms[job]
	if old.Equal(at) {
		return
	} else if set {
		p.alarms.include(alarm{at: old, job: job}, false)
		delete(p.jobAlarms, job)
	}
	if !at.IsZero() {
		p.alarms.include(alarm{at: at, job: job}, true)
		p.jobAlarms[job] = at
	}
}

func (p *Planner) stand(t turn, shape string) {
	if next, movedUp := p.wait(t, shape); movedUp {
		p.retry(next)
	}
}

func (p *Planner) retry(t turn) {
	p.surveys[t.job].unblock()
	p.push(t)
}

func turnOf(job *store.Job) turn {
	t := turn{priority: job.Spec().Priority, since: job.Current().Time.AsTime(), job: job.Key}
	if runs := job.LiveRuns(); len(runs) > 0 {
		t.since = runs[0].Due.AsTime()
	}
	return t
}

// Next returns when to plan again if nothing changes, or false for never.
func (p *Planner) Next() (time.Time, bool) {
	if p.queue.len() > 0 {
		return time.Time{}, true
	}
	first, ok := p.alarms.first()
	return first.at, ok
}

func (p *Planner) survey(state *store.State, job *store.Job) *survey {
	if s := p.surveys[job.Key]; s != nil && !s.expired && s.basis == basisOf(job) {
		return s
	}
	p.forget(job.Key)
	s := newSurvey(state, job)
	p.surveys[job.Key] = s
	for _, earlier := range s.after {
		if p.followers[earlier] == nil {
			p.followers[earlier] = store.Set[store.JobKey]{}
		}
		p.followers[earlier].Add(job.Key)
	}
	return s
}

func (p *Planner) forget(job store.JobKey) {
	if s := p.surveys[job]; s != nil {
		for _, earlier := range s.after {
			if delete(p.followers[earlier], job); len(p.followers[earlier]) == 0 {
				delete(p.followers, earlier)
			}
		}
	}
	delete(p.surveys, job)
	delete(p.perNode, job)
}

// observe marks the jobs and slots that a delta, or the time, bears on.
func (p *Planner) observe(state *store.State, delta *store.Delta, now time.Time) {
	dirty := store.Set[store.JobKey]{}
	mark := func(job store.JobKey, slot store.SlotID) {
		dirty.Add(job)
		if s := p.surveys[job]; s != nil && slot != (store.SlotID{}) {
			s.stale.Add(slot)
		}
	}
	for job, slots := range delta.Jobs {
		dirty.Add(job)
		for slot := range slots {
			if mark(job, slot); slot.Group == "" {
				maps.Copy(dirty, p.followers[job])
			}
		}
	}
	for first, ok := p.alarms.first(); ok && !first.at.After(now); first, ok = p.alarms.first() {
		p.alarms.include(first, false)
		if first.slot == (store.SlotID{}) {
			delete(p.jobAlarms, first.job)
		}
		mark(first.job, first.slot)
	}
	markAllocs := func(node string) {
		for _, a := range state.LiveOn(node) {
			mark(a.Job.Key, a.Slot())
		}
	}
	for node := range delta.Nodes {
		markAllocs(node)
	}
	for node := range delta.Hosts {
		if n := state.Node(node); n != nil && n.Vacated() {
			markAllocs(node)
		}
	}
	for job := range delta.Jobs {
		// Where a job with a distinct constraint fits depends on its own allocs, on any node.
		if s := p.surveys[job]; s != nil && len(delta.Freed) > 0 && s.limited() {
			s.unblock()
		}
		if p.perNode.Has(job) {
			p.surveys[job].markNodes(delta)
		}
	}
	setBack := now.Before(p.lastNow.Add(-clockSlack))
	p.lastNow = now
	if delta.Settings || setBack {
		for job := range state.Jobs() {
			dirty.Add(job.Key)
			if s := p.surveys[job.Key]; s != nil && setBack {
				s.expired = true // its findings are of the wrong time
			}
		}
	}
	if delta.Settings || len(delta.Nodes) > 0 {
		p.observeNodes(delta, dirty)
	}
	if len(delta.Freed) > 0 {
		p.observeFreed(state, delta.Freed)
	}
	for key := range dirty {
		if job := state.Job(key); job != nil {
			p.push(turnOf(job))
		} else {
			p.push(turn{job: key})
		}
	}
}

// observeFreed is for the nodes on which room has been given up.
func (p *Planner) observeFreed(state *store.State, nodes store.Set[string]) {
	for job := range p.perNode {
		// A survey that is under way may have found slots crowded out, and stands in no line yet.
		if s := p.surveys[job]; len(s.unseen) > 0 {
			for node := range nodes {
				s.markNode(node)
			}
		}
	}
	if len(p.lines) == 0 {
		return
	}
	ledger := placement.NewLedger(state)
	for name := range nodes {
		if n := state.Node(name); n != nil {
			p.wakeLines(ledger, n)
		}
	}
}

// observeNodes is for a change to nodes or to the settings, which may make anything fit.
func (p *Planner) observeNodes(delta *store.Delta, dirty store.Set[store.JobKey]) {
	for job := range p.perNode {
		if p.surveys[job].markNodes(delta) {
			dirty.Add(job)
		}
	}
	for _, head := range p.heads() {
		p.retry(head)
	}
	for node := range delta.Nodes {
		delete(p.watches, node)
	}
	if delta.Settings {
		clear(p.watches)
	}
}
