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

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/job"
	"muster/internal/job/hcl"
	"muster/pb"
	"muster/store"
)

// testingT is what *testing.T, *testing.B and *rapid.T have in common.
type testingT interface {
	Helper()
	Fatalf(format string, args ...any)
}

// testCluster is a planner over a store in memory, with a clock and agents that
// move only when told to.
type testCluster struct {
	*store.Memory
	t       testingT
	planner *Planner
	now     time.Time
	rng     *rand.Rand
	// submits counts the job files submitted, which gives each new job its id.
	submits int
	// planLimit, if set, cuts plans into small transactions.
	planLimit int
	// beforeCommit is called with each plan of reconcile, and with each change that a user makes.
	beforeCommit func(Plan)
	// secondFeed, if set, is also told of every change that the planner is told of.
	secondFeed *store.Delta
}

// startTime is a Monday.
var startTime = time.Date(2030, 1, 7, 9, 0, 0, 0, time.UTC)

func newTestCluster(t testingT) *testCluster {
	return &testCluster{
		Memory:       store.NewMemory(),
		t:            t,
		planner:      NewPlanner(),
		now:          startTime,
		rng:          rand.New(rand.NewPCG(1, 2)),
		beforeCommit: func(Plan) {},
	}
}

func (tc *testCluster) must(err error) {
	tc.t.Helper()
	if err != nil {
		tc.t.Fatalf("%v", err)
	}
}

func keyOf(name string) store.JobKey {
	if namespace, rest, ok := strings.Cut(name, "/"); ok {
		return store.JobKey{Namespace: namespace, Name: rest}
	}
	return store.JobKey{Namespace: job.DefaultNamespace, Name: name}
}

// allocs returns every alloc, in a fixed order.
func (tc *testCluster) allocs() []*store.Alloc {
	return slices.SortedFunc(tc.Allocs(), func(a, b *store.Alloc) int { return strings.Compare(a.ID, b.ID) })
}

// allocsWhere returns those of allocs for which keep is true.
func (tc *testCluster) allocsWhere(keep func(*store.Alloc) bool) []*store.Alloc {
	return slices.DeleteFunc(tc.allocs(), func(a *store.Alloc) bool { return !keep(a) })
}

// The leader.

func (tc *testCluster) plan() Plan {
	if tc.planLimit > 0 {
		tc.planner.planLimit = tc.planLimit
		tc.planner.jobLimit = tc.planLimit
	}
	return tc.planner.Plan(tc.State, tc.takeDelta(), tc.now, tc.rng)
}

func (tc *testCluster) takeDelta() *store.Delta {
	if tc.secondFeed == nil {
		return tc.Take()
	}
	return tc.TakeShared(tc.secondFeed)
}

func (tc *testCluster) commit(plan Plan) {
	tc.t.Helper()
	tc.must(tc.Commit(plan.Changes...))
	tc.planner.Done(plan, nil, tc.now)
	tc.Note(plan.Notes...)
}

// reconcile plans and commits until there is nothing left to do now. It checks what must always
// hold after each commit.
func (tc *testCluster) reconcile() {
	tc.t.Helper()
	for range 10_000 {
		plan := tc.plan()
		tc.beforeCommit(plan)
		tc.commit(plan)
		tc.checkCommitted(plan)

		at, ok := tc.planner.Next()
		dueNow := ok && !at.After(tc.now)
		if len(plan.Changes) == 0 && !dueNow {
			return
		}
	}
	tc.t.Fatalf("the planner does not come to rest")
}

// reconcileUnchecked is reconcile without the checks, which are too slow for
// thousands of allocs. It returns how many passes were made and how many keys written.
func (tc *testCluster) reconcileUnchecked() (passes, keys int) {
	for {
		plan := tc.plan()
		tc.commit(plan)
		passes += len(plan.planned)
		for _, c := range plan.Changes {
			keys += c.KeyCount()
		}
		if len(plan.Changes) == 0 && tc.planner.queue.len() == 0 {
			return passes, keys
		}
	}
}

// settle lets the planner and the agents alternate until both are done.
func (tc *testCluster) settle() {
	tc.t.Helper()
	for range 100 {
		tc.reconcile()
		acted := tc.runAgents(everyAlloc)
		pulled := tc.finishPulls()
		if !acted && !pulled {
			return
		}
	}
	tc.t.Fatalf("the planner and the agents do not come to rest")
}

// wait moves the clock on, and reconciles at each of the planner's alarms and at the end.
func (tc *testCluster) wait(d time.Duration) {
	end := tc.now.Add(d)
	for tc.now.Before(end) {
		if at, ok := tc.planner.Next(); ok && at.Before(end) {
			tc.now = latest(at, tc.now)
		} else {
			tc.now = end
		}
		tc.reconcile()
	}
}

// elect brings in a leader that remembers nothing.
func (tc *testCluster) elect() {
	tc.must(tc.Elect(&pb.LeaderRecord{Node: "new"}))
	for _, n := range tc.Nodes() {
		tc.Note(store.NoteOnline(n.Ready(), n.Name))
	}
	tc.takeDelta()
	tc.planner = NewPlanner()
	tc.planner.observe(tc.State, tc.FullDelta(), tc.now)
}

// Nodes.

// editNode changes a node's record. The node has a session afterwards if it is ready.
func (tc *testCluster) editNode(name string, edit func(*pb.NodeRecord)) {
	tc.must(tc.EditNodes(tc.now, map[string]store.NodeEdit{name: func(r *pb.NodeRecord) (string, error) {
		edit(r)
		return "", nil
	}}))
	tc.Note(store.NoteOnline(tc.Node(name).Ready(), name))
}

func (tc *testCluster) join(name string, memory uint32, datacenter string, labels map[string]string) {
	tc.editNode(name, func(r *pb.NodeRecord) {
		r.Id = name
		r.State = pb.NodeRecord_ready
		r.SilentSince = nil
		r.Info = &pb.NodeInfo{
			Address:     "192.0.2.1:7460",
			Datacenter:  datacenter,
			Labels:      labels,
			Drivers:     []string{"raw_exec", "docker"},
			Features:    pb.FeatureNames(),
			Capacity:    &pb.Resources{Cpu: 100_000, Memory: memory},
			Disk:        1000,
			Cores:       []uint32{0, 1, 2, 3},
			HostVolumes: map[string]*pb.HostVolume{"data": {Path: "/data"}},
			Timeout:     durationpb.New(5 * time.Second),
		}
	})
}

// joinMany adds n nodes of 1000 MiB.
func (tc *testCluster) joinMany(n int) {
	for i := range n {
		tc.join(fmt.Sprint("node-", i), 1000, "dc1", nil)
	}
}

func (tc *testCluster) disconnect(name string) {
	tc.editNode(name, func(r *pb.NodeRecord) {
		if r.State == pb.NodeRecord_ready {
			r.State = pb.NodeRecord_disconnected
			r.SilentSince = pb.Time(tc.now)
		}
	})
}

func (tc *testCluster) reconnect(name string) {
	tc.editNode(name, func(r *pb.NodeRecord) {
		r.State = pb.NodeRecord_ready
		r.SilentSince = nil
	})
}

// Jobs.

// jobFile describes a job whose groups are all alike, and have one task each.
type jobFile struct {
	name    string
	kind    string
	groups  []string
	count   int
	command string
	memory  int
	// confined has a token of the job's namespace submit it.
	confined bool

	// jobHCL and groupHCL are added to those blocks.
	jobHCL   string
	groupHCL string
	// taskHCL, if set, takes the place of the task's driver, command and memory.
	taskHCL string
}

// Blocks that several tests add to a jobFile.
const (
	parameterizedHCL = `parameterized { meta_optional = ["m"] }`
	dataVolumeHCL    = `volume "v" { source = "data" }`
	staticPortHCL    = "network {\nport \"p\" { static = 80 }\n}"
)

// simpleJob returns a service with one group, which needs 1 MiB for each alloc.
func simpleJob(name string, count int) jobFile {
	return jobFile{name: name, kind: "service", groups: []string{"app"}, count: count, command: "x", memory: 1}
}

func (j jobFile) read() (*pb.JobSpec, *pb.Source, error) {
	defaultTask := fmt.Sprintf("driver = \"raw_exec\"\nconfig { command = %q }\nresources { memory = %d }", j.command, j.memory)
	task := cmp.Or(j.taskHCL, defaultTask)
	var groups string
	for _, name := range j.groups {
		groups += fmt.Sprintf("group %q {\ncount = %d\n%s\ntask \"t\" {\n%s\n}\n}\n", name, j.count, j.groupHCL, task)
	}
	text := fmt.Sprintf("job %q {\ntype = %q\n%s\n%s}\n", j.name, j.kind, j.jobHCL, groups)

	file, err := hcl.Read("job.hcl", []byte(text), hcl.Inputs{})
	if err != nil {
		return nil, nil, err
	}
	return file.Spec, file.Source, nil
}

// jobAction is something that a user does to a job.
type jobAction func(*store.Change) (pb.Receipt_Effect, error)

// changeJob commits an action. It returns the store's refusal if there is one, and fails the
// test on any other error.
func (tc *testCluster) changeJob(name string, action jobAction) error {
	c := tc.Change(keyOf(name), tc.now, "tester")
	_, err := action(c)
	if _, refused := errors.AsType[store.Refusal](err); refused {
		return err
	}
	tc.must(err)

	tc.beforeCommit(Plan{Changes: []*store.Change{c}})
	tc.must(tc.Commit(c))
	return nil
}

// submit does what `muster run` does.
func (tc *testCluster) submit(j jobFile) (warnings []string, err error) {
	name, key := j.name, keyOf(j.name)
	if key.Name != name {
		j.name = key.Name
		j.jobHCL += fmt.Sprintf("\nnamespace = %q\n", key.Namespace)
	}
	spec, source, err := j.read()
	if err != nil {
		return nil, err
	}

	tc.submits++
	err = tc.changeJob(name, func(c *store.Change) (pb.Receipt_Effect, error) {
		effect, err := c.Submit("job"+strconv.Itoa(tc.submits), spec, source)
		if effect != pb.Receipt_new_version {
			return effect, err
		}
		if j.confined {
			tc.must(c.Confine(effect))
		}
		warnings = Warnings(tc.State, c.Preview())
		if spec.OneOff() {
			return c.Trigger(&pb.Run{Trigger: pb.Run_submit})
		}
		return effect, err
	})
	return warnings, err
}

func (tc *testCluster) mustSubmit(j jobFile) {
	tc.t.Helper()
	_, err := tc.submit(j)
	tc.must(err)
}

// trigger launches runs by hand, each with the given value for the meta key of parameterizedHCL.
func (tc *testCluster) trigger(name string, runs int, meta string) {
	for range runs {
		tc.must(tc.changeJob(name, func(c *store.Change) (pb.Receipt_Effect, error) {
			return c.Trigger(&pb.Run{Trigger: pb.Run_manual, Meta: map[string]string{"m": meta}})
		}))
	}
}
