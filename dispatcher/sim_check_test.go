package dispatcher

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// The checks look at allocs, runs and model processes, and trust no index.

// lagLimit is how long a leader that doubts nothing may leave something wrong:
// the node's timeout, twice if a reconnect intervenes, and a few slow writes.
const lagLimit = 2*simTimeout + 5*slowestWrite

type checks struct {
	checked  int64 // the last revision that was
	attempts store.Set[attempt]
	// owedSince is when the schedule of the job "cron" last began to count.
	owedSince time.Time
	// owedLater says that it has yet to begin, as the leader's clock was wrong.
	owedLater bool
	// wrongSince holds what the last audit found wrong, and since when it has been.
	wrongSince map[string]time.Time
	// told holds the events and the allocs as the trace last had them.
	told map[string]string

	rollouts map[string]*rollouts // by job id
	disks    map[uint32]*disk     // by index
	placedAt map[string]int64     // the revision of each alloc of "db"
}

type slotOfJob struct {
	job  string
	slot store.SlotID
}

type attempt struct {
	slotOfJob
	before uint32 // starts
}

func newChecks() checks {
	return checks{
		attempts: store.Set[attempt]{}, told: map[string]string{},
		rollouts: map[string]*rollouts{}, disks: map[uint32]*disk{}, placedAt: map[string]int64{},
	}
}

func (c *simCopy) slot() slotOfJob { return slotOfJob{c.Placed.JobId, store.SlotOf(c.Placed)} }

func (c *simCopy) String() string {
	return fmt.Sprintf("%s[%d] (%.6s)", c.spec.Name, c.Placed.Index, c.Alloc)
}

func nameOf(a *store.Alloc) string {
	return fmt.Sprintf("%s (%.6s) on %s", a.Job.SlotName(a.Slot()), a.ID, a.Placed.Node)
}

func (s *sim) allocs() []*store.Alloc {
	return slices.SortedFunc(s.Allocs(), func(a, b *store.Alloc) int { return strings.Compare(a.ID, b.ID) })
}

// checkStart is called as a process starts, which is the only time at which there can come to be too many.
func (s *sim) checkStart(on *simAgent, c *simCopy) {
	if c.spec.Batch() {
		this := attempt{c.slot(), c.Placed.Starts}
		if s.attempts.Has(this) {
			s.fail("attempt %d of %s in run %.8s starts twice", this.before+1, c, c.Placed.Run)
		} else if policy := c.group().Reschedule; this.before > policy.Attempts {
			s.fail("%s starts %d times, and its file allows %d retries", c, this.before+1, policy.Attempts)
		}
		s.attempts.Add(this)
	}
	s.checkDisk(on, c)
	s.checkReturn(on, c)
	var memory uint32
	for _, a := range s.agents {
		for _, other := range a.copies {
			if other.running && a == on {
				memory += other.Placed.Memory
			}
			// A job that was purged and submitted again has the same slots.
			sameSlot := other.spec.Name == c.spec.Name && store.SlotOf(other.Placed) == store.SlotOf(c.Placed)
			if other.running && other != c && sameSlot && s.exclusive(c) && s.exclusive(other) {
				s.fail("%s starts on %s while %s runs on %s", c, on.name, other, a.name)
			}
		}
	}
	if memory > on.info.Capacity.Memory {
		s.fail("%s is overcommitted: its tasks hold %d MiB", on.name, memory)
	}
}

// exclusive leaves out the jobs that may have had a version that allowed two copies.
func (s *sim) exclusive(c *simCopy) bool {
	switch c.spec.Name {
	case "db":
		return len(c.group().Volumes) > 0
	case "tethered": // its replacement waits by the leader's clock
		return !s.clockMoved
	}
	return c.spec.Name == "singleton"
}

// checkStore follows every write.
func (s *sim) checkStore() {
	if s.checked == s.Revision {
		return
	}
	s.checked = s.Revision
	s.traceStore()
	for _, n := range s.Nodes() {
		var memory uint32
		for a := range s.Allocs() {
			if a.Placed.Node == n.Name && a.Wanted() {
				memory += a.Placed.Memory
			}
		}
		if memory > n.Record.Info.GetCapacity().GetMemory() {
			s.fail("%s is overcommitted: its allocs hold %d MiB", n.Name, memory)
		}
	}
	s.checkDueTimes()
	s.checkHomes()
	for job := range s.Jobs() {
		s.checkSpread(job)
	}
}

func (s *sim) checkDueTimes() {
	job := s.Job(keyOf("cron"))
	if job == nil {
		return
	}
	records := map[int64]int{}
	for r := range job.NewestRuns() {
		last := latest(r.Due.AsTime(), pb.AsTime(r.LastDue))
		for due := r.Due.AsTime(); r.Trigger == pb.Run_schedule && !due.After(last); due = due.Add(cronEvery) {
			if records[due.Unix()]++; records[due.Unix()] > 1 || due.After(s.now.Add(pb.LaunchLead)) && !s.clockMoved {
				s.fail("the due time %s has a record too many", due.Sub(simEpoch))
			}
		}
	}
	if settled := job.Schedule.Settled.AsTime(); s.owedLater && s.skew == 0 && settled.Sub(s.now).Abs() < time.Second {
		s.owedSince, s.owedLater = latest(s.now, settled), false
	}
	for due := s.owedSince.Truncate(cronEvery).Add(cronEvery); !s.owedLater && !due.After(job.Schedule.Settled.AsTime()); due = due.Add(cronEvery) {
		if records[due.Unix()] == 0 {
			s.fail("the due time %s has no record", due.Sub(simEpoch))
		}
	}
}

// checkContests judges a plan where a node is back with one of a slot's two
// copies, and nothing but the policy or their states can tell them apart.
func (s *sim) checkContests(plan reconciler.Plan) {
	for _, c := range plan.Changes {
		for _, stop := range c.Stop {
			loser := s.Alloc(stop.Alloc.ID)
			job := loser.Job
			copies := slices.DeleteFunc(slices.Clone(job.Slots[loser.Slot()].Allocs), func(a *store.Alloc) bool { return !a.Wanted() })
			special := func(a *store.Alloc) bool {
				n := s.Node(a.Placed.Node)
				return n == nil || !n.Ready() || n.Record.Drain != nil || n.Record.Flapping || a.Placed.Change != job.Record.Change ||
					a.Version() != job.Record.Version || a.Placed.Purpose != pb.Placed_no_purpose
			}
			back := func(a *store.Alloc) bool { return a.State() == pb.Alloc_unknown }
			if stop.Why != pb.Intent_surplus || job.Spec().Batch() || len(copies) != 2 || slices.ContainsFunc(copies, special) || !slices.ContainsFunc(copies, back) {
				continue
			}
			original, replacement := copies[0], copies[1]
			runs := func(a *store.Alloc) bool { return a.Status.GetState() == pb.Status_running }
			policy := job.Spec().Groups[0].Disconnect.Reconcile
			keep := map[pb.Disconnect_Reconcile]*store.Alloc{pb.Disconnect_keep_original: original, pb.Disconnect_keep_replacement: replacement}[policy]
			if runs(original) != runs(replacement) {
				keep = copies[slices.IndexFunc(copies, runs)]
			} else if keep == nil && s.healthy(original) != s.healthy(replacement) {
				keep = copies[slices.IndexFunc(copies, s.healthy)]
			}
			if keep == loser {
				s.fail("a node is back, and %s is stopped though it should win (reconcile is %s)", nameOf(loser), policy)
			}
		}
	}
}

// audit looks each second for what may be so for a moment, but must not stay.
func (s *sim) audit() {
	s.after(time.Second, s.audit)
	was := s.wrongSince
	s.wrongSince = map[string]time.Time{}
	if s.leader == nil || !s.leader.roster.silence.suspected.IsZero() {
		return
	}
	wrong := func(what string) {
		s.wrongSince[what] = cmp.Or(was[what], s.now)
	}
	wanted := map[slotOfJob]int{}
	for a := range s.Allocs() {
		n := s.Node(a.Placed.Node)
		if !a.Wanted() || n == nil {
			continue
		}
		on := s.agents[slices.IndexFunc(s.agents, func(agent *simAgent) bool { return agent.name == n.Name })]
		if a.State() == pb.Alloc_pending && on.find(a.ID) == nil {
			wrong(nameOf(a) + " has been assigned and unheard")
		}
		// A copy that began as a successor serves as a canary if the drain is called off.
		canary := a.Placed.Purpose != pb.Placed_no_purpose && a.Job.Deployment.Active() && a.Job.Deployment.Group("g").GetCanaries() > 0
		if slot := (slotOfJob{a.Placed.JobId, a.Slot()}); n.Ready() && n.Record.Drain == nil && !canary {
			if wanted[slot]++; wanted[slot] > 1 {
				wrong(a.Job.SlotName(a.Slot()) + " has had a duplicate")
			}
		}
	}
	for _, what := range slices.Sorted(maps.Keys(s.wrongSince)) {
		if s.now.Sub(latest(s.wrongSince[what], s.leader.roster.silence.pardon)) > lagLimit {
			s.fail("%s for over %s", what, lagLimit)
		}
	}
}

// unhealed says what is left of the faults, or nothing.
func (s *sim) unhealed() string {
	for _, a := range s.agents {
		if n := s.Node(a.name); !n.Ready() || !n.Online || a.conn == nil || latest(a.muteUntil, a.deafUntil).After(s.now) {
			return a.name + " is not back"
		}
	}
	return ""
}

// unsettled says how the cluster differs from what its jobs ask, or nothing.
func (s *sim) unsettled() string {
	running := map[slotOfJob]int{}
	for _, a := range s.agents {
		for _, c := range a.copies {
			if alloc := s.Alloc(c.Alloc); c.running && (alloc == nil || !alloc.Wanted()) {
				return fmt.Sprintf("%s runs on %s, and is not wanted", c, a.name)
			} else if c.running {
				running[c.slot()]++
			}
		}
	}
	assigned := map[slotOfJob]int{}
	for _, a := range s.allocs() {
		if !a.Assigned() {
			continue
		}
		slot := slotOfJob{a.Placed.JobId, a.Slot()}
		if assigned[slot]++; a.State() != pb.Alloc_running || assigned[slot] > running[slot] {
			return fmt.Sprintf("%s is %s, and its slot has %d processes", nameOf(a), a.State(), running[slot])
		}
	}
	for _, j := range simJobs {
		if job := s.Job(keyOf(j.name)); job != nil {
			if wrong := s.unsettledJob(job, running); wrong != "" {
				return wrong
			}
		}
	}
	for r := range s.Remnants() {
		return "a remnant of " + r.Job.Name + " is left"
	}
	if plan := reconciler.NewPlanner().Plan(s.State, s.Everything(), s.now, s.rng); len(plan.Changes) > 0 {
		return fmt.Sprintf("a new leader would make the change %+v", *plan.Changes[0])
	}
	return ""
}

func (s *sim) unsettledJob(job *store.Job, running map[slotOfJob]int) string {
	spec := job.Spec()
	if spec.Batch() {
		for _, r := range job.LiveRuns() {
			if r.Trigger != pb.Run_schedule || s.now.Sub(r.Due.AsTime()) > 2*cronEvery {
				return fmt.Sprintf("run %d of %s has not ended", r.Number, spec.Name)
			}
		}
		if spec.Periodic != nil && !job.Stopped() && s.now.Sub(job.Schedule.Settled.AsTime()) > cronEvery {
			return "the schedule of " + spec.Name + " is behind"
		}
		if due := s.now.Truncate(cronEvery); spec.Periodic != nil && !job.Stopped() && !hasRecord(job, due) {
			return "the schedule of " + spec.Name + " is silent"
		}
		return ""
	}

	var slots []store.SlotID
	switch {
	case job.Stopped():
	case spec.PerNode():
		for _, a := range s.agents {
			slots = append(slots, store.SlotID{Group: "g", Node: a.name})
		}
	default:
		for i := range spec.Groups[0].Count {
			slots = append(slots, store.SlotID{Group: "g", Index: i})
		}
	}
	for _, id := range slots {
		if n := running[slotOfJob{job.Record.Id, id}]; n != 1 {
			return fmt.Sprintf("%s has %d copies; waiting: %v", job.SlotName(id), n, reconciler.Explain(s.State, job))
		}
	}
	if job.Live() != len(slots) || job.Deployment.Active() {
		return fmt.Sprintf("%s has %d allocs for %d slots, and its deployment is %s", spec.Name, job.Live(), len(slots), job.Deployment.GetState())
	}
	allHealthy := !slices.ContainsFunc(slots, func(id store.SlotID) bool { return !slices.ContainsFunc(job.Slots[id].Allocs, s.healthy) })
	for _, a := range s.agents {
		for _, c := range a.copies {
			if c.running && c.Placed.JobId == job.Record.Id && allHealthy && c.input != s.inputs[spec.Name] {
				return fmt.Sprintf("%s has not been restarted for its input", c)
			}
			if c.running && c.Placed.JobId == job.Record.Id && job.Deployment.State == pb.Deployment_succeeded && c.Version != job.Record.Version {
				return fmt.Sprintf("%s runs version %d, after version %d was rolled out", c, c.Version, job.Record.Version)
			}
		}
	}
	return ""
}

func hasRecord(job *store.Job, due time.Time) bool {
	for r := range job.NewestRuns() {
		if r.Due.AsTime().Equal(due) && r.State != pb.Run_missed {
			return true
		}
	}
	return false
}

func (s *sim) traceStore() {
	if !s.tracing {
		return
	}
	tell := func(what, is string) {
		if s.told[what] != is {
			s.told[what] = is
			s.say("    %s: %s", what, is)
		}
	}
	for _, n := range s.Nodes() {
		tell(n.Name, n.Record.State.String())
	}
	for _, j := range simJobs {
		if job := s.Job(keyOf(j.name)); job != nil {
			tell(j.name, fmt.Sprintf("v%d, %d live runs, deployment %s %s", job.Record.Version, len(job.LiveRuns()), job.Deployment.GetState(), job.Deployment.GetCause()))
		}
	}
	for _, a := range s.allocs() {
		tell(nameOf(a), fmt.Sprintf("v%d %s %s, claimed %t, %s, %s", a.Version(), a.State(), a.Health(), a.Claimed(), a.Intent.GetStop(), a.Placed.Purpose))
	}
}
