package reconciler

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// TestTranscripts runs the stories in testdata. Each command is followed by what
// the planner did about it; -rewrite writes that anew. The clock starts on
// Monday 2030-01-07 at 09:00 UTC, and times are shown from the current one.
//
//	nodes NAME... [memory=] [dc=] [LABEL=]   join, or change
//	run JOB [type=] [count=] [memory=] [cmd=] [groups=]
//	                                          lines below go in each group, or after "job:" in the job, or after "task:" make the task
//	equip NODE [drivers=] [allow=] [volumes=] [networks=] [cores=]
//	holds JOB                                 what each alloc has been given
//	stop|start|restart|promote|purge|pause|resume|trigger|why|runs|status JOB
//	abandon JOB                               as start --abandon-data does
//	revert JOB N, scale JOB N, cancel JOB N, preemption on|off, keep-versions N, keep-runs N
//	silence|heal|flap|steady|cordon|undrain|remove NODE, drain NODE [deadline=]
//	agents [SLOT...]                          do as they were told, once
//	settle                                    the same, until nothing is left to do
//	fail|finish|sicken|release SLOT[@NODE]
//	begin SLOT, crash SLOT                    it runs and has no verdict yet; it is down and about to restart
//	input JOB|SLOT                            a template has changed
//	wait D, outage D, set-clock D, elect, collect JOB
//
// Any command takes `quietly`, and purge, remove and release take `abandon-data`.
func TestTranscripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		var s *story
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			if s == nil || d.Cmd == "reset" {
				s = &story{world: newWorld(t)}
				s.seen = func(plan Plan) { s.out = append(s.out, s.describe(plan)...) }
			}
			s.t, s.out, s.words, s.options = t, nil, nil, map[string]string{}
			s.abandon = d.HasArg("abandon-data")
			for _, arg := range d.CmdArgs {
				if len(arg.Vals) > 0 {
					s.options[arg.Key] = strings.Join(arg.Vals, ",")
				} else if arg.Key != "quietly" && arg.Key != "abandon-data" {
					s.words = append(s.words, arg.Key)
				}
			}
			if err := s.do(d.Cmd, d.Input); err != nil {
				return "error: " + err.Error()
			}
			s.reconcile()
			if s.checkAtRest(); d.HasArg("quietly") {
				return ""
			}
			return strings.Join(s.out, "\n")
		})
	})
}

type story struct {
	*world
	words   []string
	options map[string]string
	abandon bool
	out     []string
}

func (s *story) say(format string, args ...any) { s.out = append(s.out, fmt.Sprintf(format, args...)) }

func (s *story) option(name, fallback string) string {
	defer delete(s.options, name)
	return cmp.Or(s.options[name], fallback)
}

func (s *story) number(text string) int {
	n, err := strconv.Atoi(text)
	s.must(err)
	return n
}

func (s *story) duration(text string) time.Duration {
	d, err := time.ParseDuration(text)
	s.must(err)
	return d
}

func is(name string) func(*store.Alloc) bool {
	return func(a *store.Alloc) bool {
		slot := a.Job.SlotName(a.Slot())
		return name == slot || name == slot+"@"+a.Placed.Node
	}
}

// find returns the newest alloc of that name that is in its node's set.
func (s *story) find(name string) (newest *store.Alloc) {
	for _, a := range s.allocs() {
		if is(name)(a) && a.Assigned() && (newest == nil || cmp.Or(a.Placed.Time.AsTime().Compare(newest.Placed.Time.AsTime()), cmp.Compare(a.Placed.Attempt, newest.Placed.Attempt)) > 0) {
			newest = a
		}
	}
	if newest == nil {
		s.t.Fatalf("there is no live alloc %s", name)
	}
	return newest
}

func (s *story) do(command, input string) error {
	if act, ok := map[string]func(*store.Change) (pb.Receipt_Effect, error){
		"stop": (*store.Change).StopJob, "start": (*store.Change).Start, "restart": (*store.Change).Restart,
		"promote": (*store.Change).Promote,
		"purge":   func(c *store.Change) (pb.Receipt_Effect, error) { return c.PurgeJob(s.abandon) },
		"scale":   func(c *store.Change) (pb.Receipt_Effect, error) { return c.Scale("", uint32(s.number(s.words[1]))) },
		"abandon": func(c *store.Change) (pb.Receipt_Effect, error) {
			for _, warning := range AbandonData(c) {
				s.say("%s", warning)
			}
			return c.Start()
		},
		"pause":   func(c *store.Change) (pb.Receipt_Effect, error) { return c.Pause(true) },
		"resume":  func(c *store.Change) (pb.Receipt_Effect, error) { return c.Pause(false) },
		"trigger": func(c *store.Change) (pb.Receipt_Effect, error) { return c.Trigger(&pb.Run{Trigger: pb.Run_manual}) },
		"revert": func(c *store.Change) (pb.Receipt_Effect, error) {
			return c.Revert(s.Job(c.Key).Versions[uint32(s.number(s.words[1]))])
		},
		"cancel": func(c *store.Change) (pb.Receipt_Effect, error) {
			runs := slices.Collect(s.Job(c.Key).NewestRuns())
			return c.Cancel(runs[slices.IndexFunc(runs, func(r *store.Run) bool { return int(r.Number) == s.number(s.words[1]) })])
		},
		"collect": s.collectAll,
	}[command]; ok {
		return s.change(s.words[0], act)
	}
	switch command {
	case "reset":
	case "run":
		return s.run(input)
	case "equip":
		s.editNode(s.words[0], func(r *pb.NodeRecord) { s.equip(r.Info) })
	case "why", "runs", "status", "holds":
		s.show(command, s.Job(keyOf(s.words[0])))
	case "preemption":
		s.must(s.UpdateSettings(&pb.Settings{Preemption: new(s.words[0] == "on")}))
	case "keep-versions":
		s.must(s.UpdateSettings(&pb.Settings{KeepVersions: uint32(s.number(s.words[0]))}))
	case "keep-runs":
		s.must(s.UpdateSettings(&pb.Settings{KeepRuns: uint32(s.number(s.words[0]))}))
	case "wait":
		s.wait(s.duration(s.words[0]))
	case "set-clock":
		s.now = s.now.Add(s.duration(s.words[0]))
	case "outage":
		s.now = s.now.Add(s.duration(s.words[0]))
		s.elect()
	case "elect":
		s.elect()
	case "settle":
		s.settle()
	case "agents":
		s.obey(func(a *store.Alloc) bool {
			return len(s.words) == 0 || slices.ContainsFunc(s.words, func(name string) bool { return is(name)(a) })
		})
	default:
		memory, datacenter, deadline := s.number(s.option("memory", "1000")), s.option("dc", "dc1"), s.option("deadline", "1h")
		for _, name := range s.words {
			if err := s.doTo(name, command, uint32(memory), datacenter, s.duration(deadline)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *story) equip(info *pb.NodeInfo) {
	list := func(name, fallback string) []string {
		return strings.FieldsFunc(s.option(name, fallback), func(r rune) bool { return r == ',' })
	}
	info.Drivers, info.Consents = list("drivers", "raw_exec,exec,docker"), list("allow", "")
	info.Cores = info.Cores[:s.number(s.option("cores", "4"))]
	info.HostVolumes, info.HostNetworks = map[string]*pb.HostVolume{}, map[string]string{}
	for _, volume := range list("volumes", "") {
		name, readOnly := strings.CutSuffix(volume, ":ro")
		info.HostVolumes[name] = &pb.HostVolume{ReadOnly: readOnly}
	}
	for _, network := range list("networks", "") {
		name, address, _ := strings.Cut(network, ":")
		info.HostNetworks[name] = address
	}
}

func (s *story) doTo(name, command string, memory uint32, datacenter string, deadline time.Duration) error {
	switch command {
	case "nodes":
		s.join(name, memory, datacenter, s.options)
	case "silence":
		s.silence(name)
	case "heal":
		s.heal(name)
	case "cordon":
		s.editNode(name, func(r *pb.NodeRecord) { r.Cordoned = true })
	case "drain":
		s.editNode(name, func(r *pb.NodeRecord) {
			r.Drain = &pb.Drain{Began: pb.Time(s.now), Deadline: pb.Time(s.now.Add(deadline))}
		})
	case "undrain":
		s.editNode(name, func(r *pb.NodeRecord) { r.Drain, r.Cordoned = nil, false })
	case "remove":
		return s.RemoveNode(name, s.now, store.Removal{Force: true, AbandonData: s.abandon})
	case "fail":
		s.report(s.find(name), pb.Status_failed, pb.Status_undecided)
	case "finish":
		s.report(s.find(name), pb.Status_complete, pb.Status_undecided)
	case "sicken":
		s.report(s.find(name), pb.Status_running, pb.Status_unhealthy)
	case "release":
		all := slices.DeleteFunc(s.allocs(), func(a *store.Alloc) bool { return !is(name)(a) })
		a := slices.MaxFunc(all, func(a, b *store.Alloc) int { return cmp.Compare(a.Placed.Attempt, b.Placed.Attempt) })
		if slices.ContainsFunc(all, (*store.Alloc).Assigned) {
			a = s.find(name)
		}
		return s.change(a.Job.Key.Name, func(c *store.Change) (pb.Receipt_Effect, error) { return c.StopAlloc(a, s.abandon) })
	case "flap", "steady":
		s.editNode(name, func(r *pb.NodeRecord) { r.Flapping = command == "flap" })
	case "crash":
		s.report(s.find(name), pb.Status_pending, s.find(name).Status.Health)
	case "begin":
		s.report(s.find(name), pb.Status_running, pb.Status_undecided)
	case "input":
		for _, a := range s.allocs() {
			if a.Wanted() && a.State() == pb.Alloc_running && (a.Job.Key.Name == name || is(name)(a)) {
				s.changeInput(a)
			}
		}
	default:
		s.t.Fatalf("there is no command %q", command)
	}
	return nil
}

func (s *story) run(input string) error {
	j := jobFile{
		name: s.words[0], kind: s.option("type", "service"), command: s.option("cmd", "first"),
		count: s.number(s.option("count", "1")), memory: s.number(s.option("memory", "100")), groups: strings.Split(s.option("groups", "app"), ","),
	}
	for line := range strings.Lines(input + "\n") {
		line = strings.NewReplacer("{ ", "{\n", " }", "\n}", "; ", "\n").Replace(line) // a block may have several settings on a line
		if rest, ok := strings.CutPrefix(line, "job:"); ok {
			j.job += rest
		} else if rest, ok := strings.CutPrefix(line, "task:"); ok {
			j.task += rest
		} else {
			j.group += line
		}
	}
	warnings, err := s.submit(j)
	for _, warning := range warnings {
		s.say("warning: %s", warning)
	}
	return err
}

// collectAll deletes every ended alloc, as a far more eager collector would.
func (s *story) collectAll(c *store.Change) (pb.Receipt_Effect, error) {
	for _, a := range s.allocs() {
		if a.Job.Key == c.Key && a.Ended() {
			c.Collect = append(c.Collect, a.ID)
		}
	}
	s.say("collected %s", textfmt.Count(len(c.Collect), "alloc"))
	return pb.Receipt_no_effect, nil
}

func (s *story) show(what string, job *store.Job) {
	switch what {
	case "why":
		for _, w := range Explain(s.State, job) {
			s.say("%d %s: %s", w.Count, w.Kind, w.Reason)
		}
	case "holds":
		for _, a := range s.allocs() {
			if p := a.Placed; a.Job == job && a.Wanted() {
				s.say("%s: %d MHz, %d MiB, cores %v, addresses %v", describeSlotOn(job, a.Slot(), p.Node), p.Cpu, p.Memory, p.Cores, p.Addresses)
			}
		}
		slices.Sort(s.out)
	case "runs":
		for r := range job.NewestRuns() {
			s.out = append(s.out, s.describeRun(job.Key, r.Run))
		}
	case "status":
		for _, a := range s.allocs() {
			if a.Job == job && a.Assigned() {
				s.out = append(s.out, strings.TrimSpace(fmt.Sprintf("%s on %s v%d %s %s", job.SlotName(a.Slot()), a.Placed.Node, a.Version(), a.State(), a.Cause())))
			}
		}
		slices.Sort(s.out)
		if d := job.Deployment; d != nil {
			s.say("deployment of v%d %s", d.Version, d.State)
		}
	}
}

func (w *world) from(t time.Time) string {
	return "+" + textfmt.Duration(t.Sub(w.now).Round(time.Second))
}

func (w *world) describeRun(job store.JobKey, r *pb.Run) string {
	text := fmt.Sprintf("%s run %d due %s %s", job.Name, r.Number, r.Due.AsTime().Format("Jan 2 15:04:05"), r.State)
	if len(r.Results) > 0 && r.Results[0].Attempts > 1 {
		text += fmt.Sprintf(" after %d starts", r.Results[0].Attempts)
	}
	if r.Cause != "" {
		text += ": " + r.Cause
	}
	return text
}

// describe is called before the plan is committed.
func (w *world) describe(plan Plan) (lines []string) {
	say := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	for _, c := range plan.Changes {
		job := c.Preview()
		at := func(ref store.AllocRef) string {
			a := w.Alloc(ref.ID)
			return describeSlotOn(a.Job, a.Slot(), a.Placed.Node)
		}
		for _, s := range c.Slots {
			if r := s.Record; r.GetRetryAt() != nil {
				say("retry %s at %s", job.SlotName(s.Slot), w.from(r.RetryAt.AsTime()))
			} else if r != nil && r.Outcome != pb.Run_succeeded {
				say("give up on %s", job.SlotName(s.Slot))
			}
		}
		for _, u := range c.Unknown {
			say("unknown %s until %s", at(u.Alloc), w.from(u.Until))
		}
		for _, r := range c.Return {
			if r.Verdict == pb.Intent_no_verdict {
				say("back %s", at(r.Alloc))
			} else {
				say("keep %s: %s", at(r.Alloc), r.Verdict)
			}
		}
		for _, s := range c.Stop {
			say("stop %s: %s", at(s.Alloc), s.Why)
		}
		for _, p := range c.Preempt {
			say("preempt %s for %s", at(p.Alloc), p.For.Name)
		}
		for _, m := range c.Move {
			say("move %s to v%d", at(m.Alloc), m.Version.Version)
		}
		for _, g := range c.Grant {
			say("restart %s", at(g.Alloc))
		}
		for _, r := range c.Runs {
			if r.Record != nil {
				say("%s", w.describeRun(c.Key, r.Record))
			}
		}
		for _, p := range c.Place {
			purpose := strings.TrimSuffix(" as "+p.Placed.Purpose.String(), " as no_purpose")
			if p.Placed.Previous != "" {
				purpose += fmt.Sprintf(" with the disk of attempt %d", w.Alloc(p.Placed.Previous).Placed.Attempt)
			}
			say("place %s v%d%s", describeSlotOn(job, store.SlotOf(p.Placed), p.Placed.Node), p.Placed.Version, purpose)
		}
		for _, e := range c.Events {
			notable := func(phrase string) bool { return strings.Contains(e.Message, phrase) }
			if e.Kind == pb.Event_deployment || slices.ContainsFunc([]string{"rolled back", "overdue", "set back", "have stopped"}, notable) {
				say("%s", e.Message)
			}
		}
		for _, n := range c.Notices {
			say("notify %s", n.Url)
		}
	}
	return lines
}
