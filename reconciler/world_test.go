package reconciler

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/job/constraint"
	"muster/internal/job/jobspec"
	"muster/pb"
	"muster/store"
)

// failer is what *testing.T and *rapid.T have in common.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

// world is a planner over a store in memory, with a clock and agents that move
// only when told to. It checks what must always hold after every commit.
type world struct {
	*store.Memory
	t       failer
	planner *Planner
	now     time.Time
	rng     *rand.Rand
	jobs    int
	// planLimit, if set, cuts plans into small transactions.
	planLimit int
	// seen is called with each plan before it is committed.
	seen func(Plan)
}

var epoch = time.Date(2030, 1, 7, 9, 0, 0, 0, time.UTC)

func newWorld(t failer) *world {
	return &world{Memory: store.NewMemory(), t: t, planner: NewPlanner(), now: epoch, rng: rand.New(rand.NewPCG(1, 2)), seen: func(Plan) {}}
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatalf("%v", err)
	}
}

func keyOf(name string) store.JobKey {
	return store.JobKey{Namespace: jobspec.DefaultNamespace, Name: name}
}

func (w *world) plan() Plan {
	if w.planLimit > 0 {
		w.planner.planLimit, w.planner.jobLimit = w.planLimit, w.planLimit
	}
	return w.planner.Plan(w.State, w.Take(), w.now, w.rng)
}

func (w *world) commit(plan Plan) {
	w.t.Helper()
	w.must(w.Commit(plan.Changes...))
	w.planner.Done(plan, nil, w.now)
	w.Note(plan.Notes...)
}

// reconcile plans and commits until there is nothing left to do now.
func (w *world) reconcile() {
	w.t.Helper()
	for range 10_000 {
		plan := w.plan()
		w.seen(plan)
		w.commit(plan)
		w.checkPlacements(plan)
		if at, ok := w.planner.Next(); len(plan.Changes) == 0 && (!ok || at.After(w.now)) {
			return
		}
	}
	w.t.Fatalf("the planner does not come to rest")
}

// wait moves the clock on, and stops at each of the planner's alarms.
func (w *world) wait(d time.Duration) {
	for end := w.now.Add(d); w.now.Before(end); w.reconcile() {
		if at, ok := w.planner.Next(); ok && at.Before(end) {
			w.now = latest(at, w.now)
		} else {
			w.now = end
		}
	}
}

// elect brings in a leader that remembers nothing.
func (w *world) elect() {
	w.must(w.Elect(&pb.LeaderRecord{Node: "new"}))
	for _, n := range w.Nodes() {
		w.Note(store.NoteOnline(n.Ready(), n.Name))
	}
	w.Take()
	w.planner = NewPlanner()
	w.planner.observe(w.State, w.Everything(), w.now)
}

// checkAtRest has a new planner look at everything, which must find nothing to do.
func (w *world) checkAtRest() {
	w.t.Helper()
	twin := NewPlanner()
	plan := twin.Plan(w.State, w.Everything(), w.now, w.rng)
	if len(plan.Changes) > 0 {
		w.t.Fatalf("a second pass is not empty:\n%s\n%+v", strings.Join(w.describe(plan), "\n"), *plan.Changes[0])
	}
}

func (w *world) editNode(name string, edit func(*pb.NodeRecord)) {
	w.must(w.EditNodes(w.now, map[string]store.NodeEdit{name: func(r *pb.NodeRecord) (string, error) {
		edit(r)
		return "", nil
	}}))
	w.Note(store.NoteOnline(w.Node(name).Ready(), name))
}

func (w *world) join(name string, memory uint32, datacenter string, labels map[string]string) {
	w.editNode(name, func(r *pb.NodeRecord) {
		r.Id, r.State, r.SilentSince = name, pb.NodeRecord_ready, nil
		r.Info = &pb.NodeInfo{
			Datacenter: datacenter, Labels: labels, Drivers: []string{"raw_exec"}, Address: "192.0.2.1:7460",
			Disk: 1000, Cores: []uint32{0, 1, 2, 3}, HostVolumes: map[string]*pb.HostVolume{"data": {Path: "/data"}},
			Capacity: &pb.Resources{Cpu: 100_000, Memory: memory}, Timeout: durationpb.New(5 * time.Second),
		}
	})
}

func (w *world) silence(name string) {
	w.editNode(name, func(r *pb.NodeRecord) {
		if r.State == pb.NodeRecord_ready {
			r.State, r.SilentSince = pb.NodeRecord_disconnected, pb.Time(w.now)
		}
	})
}

func (w *world) heal(name string) {
	w.editNode(name, func(r *pb.NodeRecord) { r.State, r.SilentSince = pb.NodeRecord_ready, nil })
}

// jobFile is a job of one task for each group. The last three are HCL for those blocks.
type jobFile struct {
	name, kind, command string
	count, memory       int
	groups              []string
	job, group          string
	task                string // in place of the driver and the resources
}

func (j jobFile) text() string {
	var groups string
	for _, name := range j.groups {
		task := cmp.Or(j.task, fmt.Sprintf("driver = \"raw_exec\"\nconfig { command = %q }\nresources { memory = %d }", j.command, j.memory))
		groups += fmt.Sprintf("group %q {\ncount = %d\n%s\ntask \"t\" {\n%s\n}\n}\n", name, j.count, j.group, task)
	}
	return fmt.Sprintf("job %q {\ntype = %q\n%s\n%s}\n", j.name, j.kind, j.job, groups)
}

// change applies one of the store's rules, and returns its refusal if it makes one.
func (w *world) change(name string, act func(*store.Change) (pb.Receipt_Effect, error)) error {
	c := w.Change(keyOf(name), w.now, "tester")
	_, err := act(c)
	if _, refused := errors.AsType[store.Refusal](err); refused {
		return err
	}
	w.must(err)
	w.seen(Plan{Changes: []*store.Change{c}})
	w.must(w.Commit(c))
	return nil
}

func (w *world) submit(j jobFile) (warnings []string, err error) {
	file, err := jobspec.Read("job.hcl", []byte(j.text()), jobspec.Inputs{})
	if err != nil {
		return nil, err
	}
	w.jobs++
	return warnings, w.change(j.name, func(c *store.Change) (pb.Receipt_Effect, error) {
		effect, err := c.Submit("job"+strconv.Itoa(w.jobs), file.Spec, file.Source)
		if effect == pb.Receipt_new_version {
			if warnings = Warnings(w.State, c.Preview()); file.Spec.OneOff() {
				return c.Trigger(&pb.Run{Trigger: pb.Run_submit})
			}
		}
		return effect, err
	})
}

// allocs returns every alloc in a fixed order.
func (w *world) allocs() []*store.Alloc {
	return slices.SortedFunc(w.Allocs(), func(a, b *store.Alloc) int { return strings.Compare(a.ID, b.ID) })
}

// report is an agent's word that an alloc is in a state.
func (w *world) report(a *store.Alloc, state pb.Status_State, health pb.Status_Health) {
	task := &pb.TaskStatus{Name: "t", State: pb.TaskStatus_State(pb.TaskStatus_State_value[state.String()]), Since: pb.Time(w.now)}
	status := &pb.Status{State: state, Version: a.Version(), Health: health, Claimed: a.Placed.Claim, Tasks: []*pb.TaskStatus{task}}
	if state == pb.Status_running && a.Placed.Run != "" {
		status.Started = cmp.Or(a.Status.GetStarted(), pb.Time(w.now))
	} else {
		status.Started = a.Status.GetStarted()
	}
	if old := a.Status.GetInputRestart(); old != nil {
		status.InputRestart = proto.CloneOf(old)
		if old.Cause != "" && !a.WantsRestart() { // its turn has come
			status.InputRestart.Cause, status.InputRestart.Recovering = "", true
		}
		if health == pb.Status_healthy {
			status.InputRestart.Recovering = false
		}
	}
	if old := a.Status; old.GetState() == state {
		task.Since = old.Tasks[0].Since
	}
	switch {
	case state == pb.Status_failed:
		status.Cause, task.ExitCode = "exited with code 1", new(int32(1))
	case health == pb.Status_unhealthy:
		status.Cause = "not healthy in time"
	}
	w.must(w.PutStatuses([]store.Report{{Node: a.Placed.Node, Alloc: a.ID, Status: status}}))
}

// changeInput is an agent's word that a running alloc's templates have changed.
func (w *world) changeInput(a *store.Alloc) {
	status := proto.CloneOf(a.Status)
	last := status.GetInputRestart()
	if last.GetCause() == "" {
		status.InputRestart = &pb.InputRestart{Number: last.GetNumber() + 1, Cause: "template env changed", Recovering: last.GetRecovering()}
	}
	w.must(w.PutStatuses([]store.Report{{Node: a.Placed.Node, Alloc: a.ID, Status: status}}))
}

// obey has the agents that are in touch start and stop what they were told to,
// and reports whether there was anything.
func (w *world) obey(only func(*store.Alloc) bool) (acted bool) {
	for _, a := range w.allocs() {
		if n := w.Node(a.Placed.Node); n == nil || !n.Ready() || !a.Assigned() || !only(a) {
			continue
		}
		before := a.Status
		switch {
		case !a.Wanted():
			w.report(a, pb.Status_stopped, pb.Status_undecided)
		case a.Placed.Run != "":
			w.report(a, pb.Status_running, pb.Status_undecided)
		case a.Health() != pb.Status_unhealthy:
			w.report(a, pb.Status_running, pb.Status_healthy)
		}
		acted = acted || !proto.Equal(before, a.Status)
	}
	for _, r := range slices.SortedFunc(w.Remnants(), func(a, b *store.Remnant) int { return strings.Compare(a.ID, b.ID) }) {
		if n := w.Node(r.Node); n != nil && n.Ready() {
			w.must(w.PutStatuses(w.Vanished(r.Node, nil)))
			acted = true
		}
	}
	return acted
}

func purge(c *store.Change) (pb.Receipt_Effect, error) { return c.PurgeJob(false) }

func anyAlloc(*store.Alloc) bool { return true }

// settle lets the agents and the planner take turns until both are done.
func (w *world) settle() {
	w.t.Helper()
	for range 100 {
		if w.reconcile(); !w.obey(anyAlloc) {
			return
		}
	}
	w.t.Fatalf("the planner and the agents do not come to rest")
}

// checkPlacements looks at the allocs themselves, and trusts none of the indexes.
func (w *world) checkPlacements(plan Plan) {
	w.t.Helper()
	for _, c := range plan.Changes {
		for i, p := range c.Place {
			a := w.Alloc(p.Alloc)
			if why := w.naiveObstacle(a.Job, a.Job.Versions[a.Version()].Spec, a.Group(), w.Node(a.Placed.Node), a, c.Place[i+1:]); why != "" {
				w.t.Fatalf("%s was placed on %s, which %s", a.Job.SlotName(a.Slot()), a.Placed.Node, why)
			}
			for _, other := range a.Job.Slots[a.Slot()].Allocs {
				moved := other != a && other == w.lastStarted(a) && other.Placed.Node != a.Placed.Node && w.Node(other.Placed.Node) != nil
				if moved && a.Group().Anchored() && other.Group().Anchored() && !w.givenUp(other) && !w.renamedSince(other) {
					w.t.Fatalf("%s has left its data on %s", a.Job.SlotName(a.Slot()), other.Placed.Node)
				}
				if other != a && other.Assigned() && !a.Group().GetDisconnect().GetReplace() && a.Placed.Run == "" {
					w.t.Fatalf("%s has a second copy", a.Job.SlotName(a.Slot()))
				}
			}
		}
		for _, p := range c.Preempt {
			victim, by := w.Alloc(p.Alloc.ID), w.Alloc(p.By)
			if by == nil || by.Placed.Node != victim.Placed.Node || by.Priority() < victim.Priority()+10 || by.Job == victim.Job {
				w.t.Fatalf("%s was evicted for %v", victim.Job.SlotName(victim.Slot()), by)
			}
		}
	}
}

// givenUp reports whether an alloc's data was abandoned, by itself or with its node. Another node may have that name now.
func (w *world) givenUp(a *store.Alloc) bool {
	removed := pb.AsTime(w.Removed(a.Placed.Node).GetTime()).After(a.Placed.Time.AsTime())
	return removed || a.Intent.GetAbandonedIn() != 0 || a.Intent.GetStop() == pb.Intent_node_removed
}

// renamedSince reports whether another group has had the alloc's index in a later change, and so perhaps its data.
func (w *world) renamedSince(a *store.Alloc) bool {
	return slices.ContainsFunc(w.allocs(), func(later *store.Alloc) bool {
		renamed := later.Job == a.Job && later.Placed.Group != a.Placed.Group && a.Job.Spec().Group(later.Placed.Group) == nil
		return renamed && later.Placed.Index == a.Placed.Index && later.Placed.Change > a.Placed.Change
	})
}

// lastStarted returns the newest alloc of a's slot that was started, or nil.
func (w *world) lastStarted(a *store.Alloc) (last *store.Alloc) {
	for _, other := range a.Job.Slots[a.Slot()].Allocs {
		if other.Claimed() || !other.Placed.Claim && other.Status != nil {
			last = other
		}
	}
	return last
}

// naiveObstacle says why a node cannot hold an alloc of a group beside all its wanted allocs but self.
// Those placed later may be of a version with other constraints, so they count only for room.
func (w *world) naiveObstacle(job *store.Job, spec *pb.JobSpec, g *pb.Group, n *store.Node, self *store.Alloc, later []store.Placement) string {
	r := n.Record
	if !n.Online || r.Drain != nil || r.DiskPressure != "" || r.Cordoned && spec.Type != pb.JobSpec_system {
		return "takes no work"
	}
	others := slices.DeleteFunc(w.allocs(), func(a *store.Alloc) bool { return a == self || !a.Wanted() || w.Node(a.Placed.Node) == nil })
	memory, ports := g.Needs().Memory, []string{}
	disk, cores := g.EphemeralDisk.GetSize(), g.Needs().Cores
	cpu := g.Needs().Cpu + cores*r.Info.Capacity.Cpu/uint32(max(1, len(r.Info.Cores)))
	for _, p := range g.Ports {
		ports = append(ports, fmt.Sprint(cmp.Or(r.Info.HostNetworks[p.HostNetwork], r.Info.Host()), " ", p.Static))
	}
	held := func(p *pb.Placed) (ports []string) {
		for name, port := range p.Ports {
			ports = append(ports, fmt.Sprint(p.Host(name, r.Info), " ", port))
		}
		return ports
	}
	if self != nil {
		ports = held(self.Placed)
	}
	for _, a := range others {
		if a.Placed.Node == n.Name {
			cpu += a.Placed.Cpu
			memory, disk, cores = memory+a.Placed.Memory, disk+a.Placed.Disk, cores+uint32(len(a.Placed.Cores))
			if self != nil && slices.ContainsFunc(a.Placed.Cores, func(core uint32) bool { return slices.Contains(self.Placed.Cores, core) }) {
				return "has given out the core"
			}
			if slices.ContainsFunc(held(a.Placed), func(port string) bool { return slices.Contains(ports, port) }) {
				return "has given out the port"
			}
		}
	}
	if cpu > r.Info.Capacity.Cpu || memory > r.Info.Capacity.Memory || disk > r.Info.Disk || int(cores) > len(r.Info.Cores) {
		return "is overcommitted"
	}
	others = slices.DeleteFunc(others, func(a *store.Alloc) bool {
		return slices.ContainsFunc(later, func(p store.Placement) bool { return p.Alloc == a.ID })
	})
	for _, c := range g.Constraints {
		value := func(n *store.Node) (string, bool) {
			if c.Operator == constraint.DistinctHosts {
				return n.Name, true
			}
			return constraint.Node{Name: n.Name, Info: n.Record.Info}.Value(c.Attribute)
		}
		mine, known := value(n)
		sharing := len(slices.DeleteFunc(slices.Clone(others), func(a *store.Alloc) bool {
			theirs, ok := value(w.Node(a.Placed.Node))
			return a.Job != job || !c.JobWide && a.Placed.Group != g.Name || !ok || theirs != mine
		}))
		most, _ := strconv.Atoi(c.Value)
		if test, _ := constraint.Compile(c); constraint.Counts(c) && (!known || sharing >= max(1, most)) || !constraint.Counts(c) && !test(constraint.Node{Name: n.Name, Info: r.Info}) {
			return "breaks " + constraint.Describe(c)
		}
	}
	return ""
}
