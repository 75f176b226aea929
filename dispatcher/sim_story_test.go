package dispatcher

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"muster/internal/job/jobspec"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

const (
	simTether = 8 * time.Second
	cronEvery = 10 * time.Second
	// recoveryLimit is how long the cluster has to come right once the faults are over.
	recoveryLimit = 5 * time.Minute
)

// simJob is a job whose versions differ by one choice from each list.
type simJob struct {
	name, kind    string
	jobs, groups  []string // HCL for those blocks
	memory, count []int
}

const (
	soon    = "reschedule {\ndelay = \"2s\"\ndelay_function = \"constant\"\nunlimited = true\n}\n"
	twice   = "reschedule {\ndelay = \"2s\"\ndelay_function = \"constant\"\nunlimited = false\nattempts = 2\ninterval = \"24h\"\n}\n"
	never   = "reschedule {\nunlimited = false\nattempts = 0\n}\n"
	hurried = "update {\nmin_healthy_time = \"1s\"\nhealthy_deadline = \"20s\"\nprogress_deadline = \"40s\"\nstagger = \"1s\"\n"
	rolling = soon + hurried + "}\n"
)

func disconnectBlock(lostAfter, more string) string {
	return fmt.Sprintf("disconnect {\nlost_after = %q\n%s\n}\n", lostAfter, more)
}

func cronBlock(overlap string) string {
	return fmt.Sprintf("periodic {\ncron = \"*/10 * * * * * *\"\noverlap = %q\nlate_limit = \"15s\"\n}\n", overlap)
}

const volume = "volume \"v\" { source = \"data\" }\n"

var simJobs = []simJob{
	{"db", "service", []string{""}, []string{rolling + volume, rolling + volume, rolling + volume, rolling}, []int{100, 200}, []int{1, 2, 3}},
	{"api", "service", []string{""}, []string{
		rolling, soon + hurried + "max_parallel = 2\n}\n", soon + hurried + "auto_revert = true\n}\n", soon + hurried + "canary = 2\nauto_promote = true\n}\n",
	}, []int{50, 100}, []int{3, 5}},
	{"queue", "batch", []string{"parameterized { meta_optional = [\"m\"] }"}, []string{never}, []int{5000}, []int{1}},
	{"web", "service", []string{"", "priority = 70"}, []string{
		rolling + disconnectBlock("1m", `reconcile = "keep_original"`),
		rolling + disconnectBlock("1m", `reconcile = "keep_replacement"`),
		soon + hurried + "auto_revert = true\n}\n" + disconnectBlock("15s", `reconcile = "keep_replacement"`),
		soon + hurried + "canary = 1\n}\n" + disconnectBlock("1m", `reconcile = "longest_running"`),
	}, []int{100, 300}, []int{1, 2, 3}},
	{"filler", "service", []string{"priority = 20"}, []string{rolling, rolling + "disconnect { replace = false }"}, []int{400, 600}, []int{0, 2, 4}},
	{"singleton", "service", []string{"", "priority = 30"}, []string{
		rolling + disconnectBlock("10s", "replace = false"), rolling + disconnectBlock("1m", "replace = false"),
	}, []int{100, 400}, []int{1, 2}},
	{"tethered", "service", []string{""}, []string{rolling + fmt.Sprintf("disconnect { stop_on_client_after = %q }", simTether)}, []int{200}, []int{1, 2}},
	{"probe", "system", []string{"priority = 90"}, []string{rolling}, []int{50, 100}, []int{1}},
	{"once", "batch", []string{"", "priority = 80"}, []string{never + disconnectBlock("10s", "replace = false")}, []int{100, 500}, []int{1, 3}},
	{"retried", "batch", []string{"priority = 30"}, []string{twice + disconnectBlock("10s", "")}, []int{100, 500}, []int{1, 2}},
	{"sweep", "sysbatch", []string{"priority = 90"}, []string{disconnectBlock("10s", "")}, []int{50}, []int{1}},
	{"cron", "batch", []string{cronBlock("skip"), cronBlock("allow"), cronBlock("replace")}, []string{never + disconnectBlock("10s", "replace = false")}, []int{100}, []int{1}},
}

// specs holds each job file that any seed has read, as reading is slow.
var specs sync.Map

func (s *sim) someVersion(j simJob) *pb.JobSpec {
	command := pick(s, "x", "x", "x", "y", "y", "sick", "crash")
	if s.calm {
		command = "cured"
	}
	text := fmt.Sprintf("job %q {\ntype = %q\n%s\ngroup \"g\" {\ncount = %d\n%s\ntask \"t\" {\ndriver = \"raw_exec\"\nkill_timeout = %q\n"+
		"config { command = %q }\nresources { memory = %d }\n}\n}\n}\n",
		j.name, j.kind, pick(s, j.jobs...), pick(s, j.count...), pick(s, j.groups...), killTimeout, command, pick(s, j.memory...))
	spec, known := specs.Load(text)
	if !known {
		file, err := jobspec.Read("job.hcl", []byte(text), jobspec.Inputs{})
		s.must(err)
		spec, _ = specs.LoadOrStore(text, file.Spec)
	}
	return spec.(*pb.JobSpec)
}

func keyOf(name string) store.JobKey {
	return store.JobKey{Namespace: jobspec.DefaultNamespace, Name: name}
}

// story is one seed's history: faults and requests, then peace, and then the verdict.
func (s *sim) story() {
	for range 2 + s.rng.IntN(4) {
		s.join(1000)
	}
	if s.oneIn(4) { // which stands for records that are larger than the planner thinks
		s.MaxBytes = 24 << 10
	}
	s.elect()
	// A few jobs that meet many faults find more than many that meet few.
	var jobs []simJob
	for range 2 + s.rng.IntN(3) {
		jobs = append(jobs, pick(s, simJobs...))
		s.submit(jobs[len(jobs)-1])
	}
	s.pass(s.between(0, 5*time.Second))
	s.audit()

	faultOdds := pick(s, 2, 2, 8) // some days are ordinary ones
	for range 10 + s.rng.IntN(25) {
		switch {
		case s.oneIn(faultOdds):
			s.fault(pick(s, s.agents...))
		case s.leader == nil: // nobody takes requests
		case s.oneIn(4):
			s.tend(pick(s, s.agents...))
		default:
			s.request(pick(s, jobs...))
		}
		s.pass(s.between(0, pick(s, 20*time.Millisecond, time.Second, 5*time.Second, 12*time.Second)))
	}
	s.recover()
}

func (s *sim) join(memory uint32) {
	a := newSimAgent(s, fmt.Sprint("n", s.joined), memory)
	s.joined++
	s.agents = append(s.agents, a)
	s.editNode(a, "joins", func(r *pb.NodeRecord) { r.Id, r.State, r.Info = a.name, pb.NodeRecord_disconnected, &pb.NodeInfo{} })
	a.later(s.between(0, time.Second), a.start)
}

func (s *sim) editNode(a *simAgent, what string, edit func(*pb.NodeRecord)) {
	s.say("%s %s", a.name, what)
	s.must(s.EditNodes(s.now, map[string]store.NodeEdit{a.name: func(r *pb.NodeRecord) (string, error) {
		edit(r)
		return "", nil
	}}))
}

// change reports whether the request was granted.
func (s *sim) change(name, what string, act func(*store.Change) (pb.Receipt_Effect, error)) bool {
	c := s.Change(keyOf(name), s.wall(), "someone")
	_, err := act(c)
	if _, refused := errors.AsType[store.Refusal](err); refused {
		return false
	}
	s.say("%s %s", what, name)
	s.must(err)
	if name == "cron" && c.Schedule != nil && (!pb.AsTime(c.Schedule.Settled).Before(s.now) || s.skew != 0) {
		s.owedSince, s.owedLater = s.now, s.clockMoved
	}
	s.must(s.Commit(c))
	return true
}

func trigger(c *store.Change) (pb.Receipt_Effect, error) {
	return c.Trigger(&pb.Run{Trigger: pb.Run_manual})
}

func (s *sim) submit(j simJob) {
	spec := s.someVersion(j)
	s.change(j.name, "submit", func(c *store.Change) (pb.Receipt_Effect, error) {
		effect, err := c.Submit(fmt.Sprint("job", s.next()), spec, nil)
		if effect == pb.Receipt_new_version && spec.OneOff() {
			return trigger(c)
		}
		return effect, err
	})
}

func (s *sim) request(j simJob) {
	job := s.Job(keyOf(j.name))
	what := pick(s, "submit", "submit", "submit", "submit", "submit", "stop", "start", "restart", "promote", "purge", "trigger", "trigger",
		"scale", "scale", "revert", "input", "input", "stop alloc", "abandon")
	switch {
	case what == "submit" || job == nil:
		s.submit(j)
	case job.Stopped() && what != "purge":
		s.change(j.name, "start", (*store.Change).Start)
	case what == "purge":
		s.purge(j.name)
	case what == "scale":
		count := uint32(pick(s, 0, 1, 2, 3, 3, 4))
		s.change(j.name, fmt.Sprint("scale to ", count), func(c *store.Change) (pb.Receipt_Effect, error) { return c.Scale("g", count) })
	case what == "revert":
		to := job.Versions[pick(s, job.VersionNumbers()...)]
		s.change(j.name, fmt.Sprint("revert to ", to.Version), func(c *store.Change) (pb.Receipt_Effect, error) { return c.Revert(to) })
	case what == "input":
		s.setInput(j.name, pick(s, 0, s.next(), s.next(), -s.next()))
	case what == "stop alloc":
		s.stopAlloc(job)
	case what == "abandon":
		s.abandonWhatIsStuck(job)
	case what == "trigger" && j.name == "queue":
		for range 20 {
			s.change(j.name, what, func(c *store.Change) (pb.Receipt_Effect, error) {
				return c.Trigger(&pb.Run{Trigger: pb.Run_manual, Meta: map[string]string{"m": strings.Repeat("m", 2<<10)}})
			})
		}
	default:
		s.change(j.name, what, map[string]func(*store.Change) (pb.Receipt_Effect, error){
			"stop": (*store.Change).StopJob, "start": (*store.Change).Start, "restart": (*store.Change).Restart,
			"promote": (*store.Change).Promote, "trigger": trigger,
		}[what])
	}
}

func (s *sim) purge(name string) {
	abandonData := s.oneIn(4)
	if abandonData && name == "db" {
		s.abandon(func(uint32, *disk) bool { return true })
	}
	s.change(name, fmt.Sprint("purge, abandoning: ", abandonData), func(c *store.Change) (pb.Receipt_Effect, error) { return c.PurgeJob(abandonData) })
}

func (s *sim) setInput(name string, value int) {
	s.say("the input of %s is %d", name, value)
	s.inputs[name] = value
	for _, a := range s.agents {
		a.later(s.between(0, time.Second), a.advance)
	}
}

// stopAlloc keeps to nodes that are in touch, as for another it would be a promise that the alloc does not run.
func (s *sim) stopAlloc(job *store.Job) {
	allocs := slices.DeleteFunc(s.allocs(), func(a *store.Alloc) bool {
		return a.Job != job || a.Assigned() && (a.Ended() || a.State() == pb.Alloc_unknown)
	})
	if len(allocs) == 0 {
		return
	}
	a, abandonData := pick(s, allocs...), s.oneIn(3)
	what := fmt.Sprintf("stop %s, abandoning: %t, of", nameOf(a), abandonData)
	stop := func(c *store.Change) (pb.Receipt_Effect, error) { return c.StopAlloc(a, abandonData) }
	if s.change(job.Key.Name, what, stop) && abandonData && job.Key.Name == "db" {
		s.abandon(func(index uint32, _ *disk) bool { return index == a.Placed.Index })
	}
}

func (s *sim) abandonWhatIsStuck(job *store.Job) {
	s.change(job.Key.Name, "abandon", func(c *store.Change) (pb.Receipt_Effect, error) {
		for _, warning := range reconciler.AbandonData(c) {
			s.abandon(func(index uint32, _ *disk) bool { return strings.Contains(warning, fmt.Sprintf("db[%d]", index)) })
		}
		return pb.Receipt_unchanged, nil
	})
}

// scrap removes a node and brings in another, unless the removal is refused.
func (s *sim) scrap(a *simAgent) {
	how := store.Removal{Force: true, AbandonData: s.oneIn(2)}
	err := s.RemoveNode(a.name, s.now, how)
	if _, refused := errors.AsType[store.Refusal](err); refused {
		return
	}
	s.must(err)
	s.say("%s is scrapped, abandoning: %t", a.name, how.AbandonData)
	if how.AbandonData {
		s.abandon(func(_ uint32, d *disk) bool { return d.node == a.name })
	}
	a.powerOff()
	s.agents = slices.DeleteFunc(s.agents, func(other *simAgent) bool { return other == a })
	s.join(1000)
}

// moveClock has the leader's clock be wrong for a while.
func (s *sim) moveClock(length time.Duration) {
	if s.skew != 0 {
		return
	}
	s.skew, s.clockMoved = pick(s, 25*time.Second, 10*time.Minute, 10*time.Minute, -10*time.Minute), true
	s.say("the leader's clock is %s ahead", s.skew)
	s.after(length, func() {
		s.say("the leader's clock is right")
		s.skew = 0
	})
}

func reopen(r *pb.NodeRecord) { r.Drain, r.Cordoned = nil, false }

// tend is what an operator does to a node.
func (s *sim) tend(a *simAgent) {
	switch record := s.Node(a.name).Record; {
	case record.Drain != nil || record.Cordoned:
		s.editNode(a, "is opened", reopen)
	case s.oneIn(6):
		s.scrap(a)
	case s.oneIn(5):
		s.editNode(a, "is cordoned", func(r *pb.NodeRecord) { r.Cordoned = true })
	default:
		deadline := s.now.Add(s.between(0, 30*time.Second))
		s.editNode(a, "is drained", func(r *pb.NodeRecord) { r.Drain = &pb.Drain{Began: pb.Time(s.now), Deadline: pb.Time(deadline)} })
	}
}

func (s *sim) fault(a *simAgent) {
	length := s.between(time.Second, pick(s, 8*time.Second, 20*time.Second, 45*time.Second))
	until := s.now.Add(length)
	what := pick(s, "cut", "cut", "cut", "mute", "deaf", "flap", "cut all", "crash", "reboot", "shutdown", "task", "stumble", "elect", "ambush", "ambush", "clock")
	s.say("fault: %s %s for %s", what, a.name, length)
	switch what {
	case "cut":
		a.muteUntil, a.deafUntil = until, until
	case "mute":
		a.muteUntil = until
	case "deaf":
		a.deafUntil = until
	case "flap": // it is in touch for a moment, halfway through
		a.muteUntil, a.deafUntil = until, until
		a.later(length, func() {
			a.hangUp()
			a.dial()
			a.beat()
			a.later(s.between(0, 40*time.Millisecond), func() { a.muteUntil, a.deafUntil = s.now.Add(length), s.now.Add(length) })
		})
	case "cut all":
		for _, a := range s.agents {
			a.muteUntil, a.deafUntil = until, until
		}
	case "crash", "reboot", "shutdown":
		if conn := a.conn; what == "shutdown" && conn != nil {
			conn.toLeader(conn.onGoodbye)
			a.conn = nil
		} else if what == "reboot" {
			a.powerOff()
		}
		a.die()
		a.later(length, a.start)
	case "task":
		if i := slices.IndexFunc(a.copies, func(c *simCopy) bool { return c.running }); i >= 0 {
			a.exit(a.copies[i], pb.Status_failed)
		}
	case "stumble":
		if i := slices.IndexFunc(a.copies, func(c *simCopy) bool { return c.running && !c.dying && !c.spec.Batch() }); i >= 0 {
			a.stumble(a.copies[i])
		}
	case "clock":
		s.moveClock(length)
	case "elect":
		if s.leader != nil {
			s.depose(pick(s, 200*time.Millisecond, time.Second, 2*time.Second, length))
		}
	case "ambush":
		s.ambush = true
	}
}

// recover ends the faults, and adds a node with room for everything.
func (s *sim) recover() {
	s.say("the faults are over")
	s.calm, s.ambush = true, false
	for s.leader == nil || s.skew != 0 {
		s.pass(time.Second)
	}
	for _, a := range s.agents {
		s.editNode(a, "is opened", reopen)
	}
	s.join(100_000)
	s.cure()

	var wrong string
	for end := s.now.Add(recoveryLimit); s.now.Before(end); s.pass(1100 * time.Millisecond) {
		if web := s.Job(keyOf("web")); web != nil {
			s.change("web", "promote", (*store.Change).Promote)
		}
		s.makeRoomAtHome()
		if wrong = cmp.Or(s.unhealed(), s.unsettled()); wrong == "" {
			return
		}
	}
	s.fail("%s after the faults, %s", recoveryLimit, wrong)
}

// cure replaces the inputs and the versions with which a task cannot keep running.
func (s *sim) cure() {
	for _, j := range simJobs {
		if s.inputs[j.name] < 0 {
			s.setInput(j.name, s.next())
		}
		job := s.Job(keyOf(j.name))
		if job == nil || job.Spec().Batch() {
			continue
		}
		if len(job.Record.ScaledGroups) > 0 && job.Spec().Slots() == 0 { // its rollout waits for a slot
			s.change(j.name, "scale to 2", func(c *store.Change) (pb.Receipt_Effect, error) { return c.Scale("g", 2) })
		}
		for _, v := range job.Versions {
			if tasks(v.Spec.Groups[0]).command == "crash" {
				s.submit(j)
				break
			}
		}
	}
}

// makeRoomAtHome gives up the data of slots that wait for room on its node, which a new node cannot give them.
func (s *sim) makeRoomAtHome() {
	job := s.Job(keyOf("db"))
	lacksRoom := func(w *pb.Waiting) bool { return w.Kind == pb.Waiting_no_room }
	if job == nil || s.unhealed() != "" || !slices.ContainsFunc(job.Waiting, lacksRoom) {
		return
	}
	for index := range job.Spec().Groups[0].Count {
		id := store.SlotID{Group: "g", Index: index}
		if last := job.Slots[id].Last(); last == nil || !last.Assigned() {
			s.abandon(func(i uint32, _ *disk) bool { return i == index })
			s.change("db", "abandon a slot of", func(c *store.Change) (pb.Receipt_Effect, error) {
				c.AbandonData(id)
				return pb.Receipt_unchanged, nil
			})
		}
	}
}
