package reconciler

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"muster/internal/job/specdiff"
	"muster/internal/testing/expect"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

func oneOf[T any](t *rapid.T, label string, choices ...T) T {
	return rapid.SampledFrom(choices).Draw(t, label)
}

func randomJob(t *rapid.T) jobFile {
	name := oneOf(t, "job", "service-1", "service-2", "service-3", "system-1", "batch-1", "sysbatch-1")
	kind, _, _ := strings.Cut(name, "-")
	j := jobFile{name: name, kind: kind, count: 1, command: oneOf(t, "command", "x", "y"), memory: oneOf(t, "memory", 100, 300, 600)}
	j.groups = oneOf(t, "groups", []string{"app"}, []string{"app"}, []string{"app", "db"})
	if !strings.HasPrefix(kind, "sys") {
		j.count = rapid.IntRange(0, 5).Draw(t, "count")
	}
	j.job = fmt.Sprintf("priority = %d\n", oneOf(t, "priority", 20, 50, 55, 80)) + oneOf(t, "job rule", "", "", "constraint { distinct_hosts = true }")
	j.group = oneOf(t, "rule", "", "",
		"constraint {\nattribute = \"${meta.rack}\"\nvalue = \"r1\"\n}",
		"constraint {\ndistinct_property = \"${meta.rack}\"\nvalue = 2\n}",
		"spread { attribute = \"${meta.rack}\" }",
		"network {\nport \"p\" { static = 80 }\nport \"q\" {}\n}",
		"ephemeral_disk { size = 400 }", "ephemeral_disk { sticky = true }", `volume "v" { source = "data" }`) + "\n"
	if oneOf(t, "pinned", false, false, false, true) {
		j.task = fmt.Sprintf("driver = \"raw_exec\"\nconfig { command = %q }\nresources {\nmemory = %d\ncores = 1\n}", j.command, j.memory)
	}
	if kind == "service" {
		j.group += oneOf(t, "policy", "", "update { canary = 1 }", "update {\nmax_parallel = 2\nauto_revert = true\n}",
			"disconnect { replace = false }", "disconnect { stop_on_client_after = \"10s\" }", "disconnect {\nreplace = true\nreconcile = \"keep_replacement\"\n}")
	}
	return j
}

// step does one random thing that a person, a node or an agent might.
func (w *world) step(t *rapid.T) {
	node := oneOf(t, "node", "a", "b", "c", "d")
	live := slices.DeleteFunc(w.allocs(), func(a *store.Alloc) bool { return !a.Assigned() })
	switch action := oneOf(t, "action", "submit", "submit", "submit", "join", "join", "agents", "agents", "agents", "node", "report", "input", "job", "job", "wait", "elect", "setting"); {
	case action == "submit":
		_, err := w.submit(randomJob(t))
		w.must(err)
	case action == "join":
		if w.Node(node) == nil {
			w.join(node, 1000, "dc1", oneOf(t, "labels", nil, map[string]string{"rack": "r1"}, map[string]string{"rack": "r2"}))
		}
	case action == "agents":
		w.obey(anyAlloc)
	case action == "node" && w.Node(node) != nil:
		w.disturb(node, oneOf(t, "how", "silence", "silence", "heal", "heal", "drain", "cordon", "fill", "open", "remove"))
	case action == "report" && len(live) > 0:
		a := live[rapid.IntRange(0, len(live)-1).Draw(t, "alloc")]
		if a.Placed.Run != "" && (a.Claimed() || a.Wanted()) {
			w.report(a, oneOf(t, "result", pb.Status_failed, pb.Status_complete), pb.Status_undecided)
		} else if a.Placed.Run == "" {
			w.report(a, oneOf(t, "state", pb.Status_failed, pb.Status_running), pb.Status_unhealthy)
		}
	case action == "input" && len(live) > 0:
		if a := live[rapid.IntRange(0, len(live)-1).Draw(t, "alloc")]; a.Placed.Run == "" && a.State() == pb.Alloc_running {
			w.changeInput(a)
		}
	case action == "job":
		if name := randomJob(t).name; w.Job(keyOf(name)) != nil {
			act := oneOf(t, "act", (*store.Change).StopJob, (*store.Change).Start, (*store.Change).Restart, (*store.Change).Promote, purge, scaleTo(rapid.IntRange(0, 5).Draw(t, "count")))
			_ = w.change(name, act) // a refusal changes nothing
		}
	case action == "wait":
		w.wait(oneOf(t, "time", time.Second, 40*time.Second, 3*time.Minute, 2*time.Hour))
	case action == "elect":
		w.elect()
	case action == "setting":
		w.must(w.UpdateSettings(&pb.Settings{Preemption: new(rapid.Bool().Draw(t, "preemption")), KeepVersions: 1, KeepRuns: 1}))
	}
}

func scaleTo(count int) func(*store.Change) (pb.Receipt_Effect, error) {
	return func(c *store.Change) (pb.Receipt_Effect, error) { return c.Scale("app", uint32(count)) }
}

func (w *world) disturb(node, how string) {
	switch how {
	case "silence":
		w.silence(node)
	case "heal":
		w.heal(node)
	case "remove": // at an instant of its own, which tells the allocs of this machine from those of the next with its name
		w.must(w.RemoveNode(node, w.now.Add(time.Millisecond), store.Removal{Force: true, AbandonData: true}))
		w.now = w.now.Add(2 * time.Millisecond)
	default:
		w.editNode(node, func(r *pb.NodeRecord) {
			r.Cordoned, r.Drain, r.DiskPressure = how == "cordon", nil, map[string]string{"fill": "full"}[how]
			if how == "drain" {
				r.Drain = &pb.Drain{Deadline: pb.Time(w.now.Add(time.Minute))}
			}
		})
	}
}

// The world checks each commit: no node is overcommitted, constraints hold, and
// evictions come with their placements. With a small limit the commits are the
// prefixes of what would have been one plan.
//
// The histories are the same in each run, so that a failure points at the
// change that made it. `task explore` looks for new ones.
func TestAnyHistoryIsSafeAtEveryCommitAndComesToRest(t *testing.T) {
	given := false
	if flag.Visit(func(f *flag.Flag) { given = given || strings.HasPrefix(f.Name, "rapid.") }); !given {
		expect.NoError(t, flag.Set("rapid.seed", "1"))
	}
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t)
		w.planLimit = oneOf(t, "limit", 1, 3, 1000)
		w.seen = func(plan Plan) {
			if len(plan.Changes) > 0 {
				t.Logf("%s", strings.Join(w.describe(plan), "\n"))
			}
		}
		w.join("a", 1000, "dc1", map[string]string{"rack": "r1"})
		w.join("b", 1000, "dc1", map[string]string{"rack": "r2"})
		for range rapid.IntRange(10, 60).Draw(t, "steps") {
			if w.step(t); rapid.IntRange(0, 4).Draw(t, "skip") > 0 {
				w.reconcile()
				w.checkAtRest()
			}
		}
		for _, n := range w.Nodes() {
			w.heal(n.Name)
		}
		w.settle()
		w.checkAtRest()
		w.checkNothingWaitsThatFits()
	})
}

// checkNothingWaitsThatFits is the indexed placer against the naive one.
func (w *world) checkNothingWaitsThatFits() {
	for job := range w.Jobs() {
		for _, waiting := range job.Waiting {
			if waiting.Kind != pb.Waiting_no_room {
				continue
			}
			spec := w.specThatWaits(job, waiting)
			g := spec.Group(waiting.Group)
			for _, n := range w.nodesWaitedFor(job, spec, waiting) {
				if w.naiveObstacle(job, spec, g, n, nil, nil) == "" {
					w.t.Fatalf("%s waits, and fits on %s", job.GroupName(g.Name), n.Name)
				}
			}
		}
	}
}

// specThatWaits returns the version that is said to fit nowhere.
func (w *world) specThatWaits(job *store.Job, waiting *pb.Waiting) *pb.JobSpec {
	if waiting.KeptVersion != nil {
		return job.Versions[*waiting.KeptVersion].Spec
	}
	if run := w.Run(waiting.Run); run != nil {
		if own := job.Versions[run.Version].Spec; specdiff.Replaces(own.Group(waiting.Group), job.Spec().Group(waiting.Group)) {
			return own
		}
	}
	return job.Spec()
}

// guarded reports whether a group's slots may be given either of two versions.
func guarded(job *store.Job, group string) bool {
	progress := job.Deployment.Group(group)
	if progress == nil || progress.FallbackVersion == nil {
		return false
	}
	trusted := progress.Proof == pb.GroupProgress_proven && job.Deployment.State != pb.Deployment_failed
	return !trusted && specdiff.Replaces(job.Versions[*progress.FallbackVersion].Spec.Group(group), job.Spec().Group(group))
}

// nodesWaitedFor returns the nodes on which room would end the wait of some slot.
func (w *world) nodesWaitedFor(job *store.Job, spec *pb.JobSpec, waiting *pb.Waiting) (nodes []*store.Node) {
	// A slot that has failed waits for its next attempt, and one of a run may be done.
	vacant := func(id store.SlotID) bool {
		slot := job.Slots[id]
		if slot != nil && (slot.Record != nil || slices.ContainsFunc(slot.Allocs, (*store.Alloc).Assigned)) {
			return false
		}
		// While there are two versions, a slot that the new one has had waits with that, and any other with the old.
		if guarded(job, id.Group) {
			last := slot.Last()
			hadNew := last != nil && !specdiff.Replaces(last.Group(), job.Spec().Group(id.Group)) && last.Intent.GetStop() != pb.Intent_scaled_down
			return hadNew == (waiting.KeptVersion == nil)
		}
		return true
	}
	id := store.SlotID{Run: waiting.Run, Group: waiting.Group}
	if spec.PerNode() {
		return slices.DeleteFunc(slices.Clone(w.Nodes()), func(n *store.Node) bool {
			id.Node = n.Name
			return !vacant(id) || waiting.Run == "" && !placement.NewRequest(job, job.Current(), id.Group).Suits(n)
		})
	}
	count := job.Spec().Group(id.Group).GetCount()
	if run := w.Run(waiting.Run); run != nil {
		count = job.Versions[run.Version].Spec.Group(id.Group).Count
	}
	for id.Index = range count {
		switch home := w.Home(job, id); {
		case !vacant(id):
		case home == nil || !spec.Group(id.Group).Anchored():
			return w.Nodes()
		case w.HomeNode(home) != nil:
			nodes = append(nodes, w.HomeNode(home))
		}
	}
	return nodes
}

func simpleJob(name string, count int) jobFile {
	return jobFile{name: name, kind: "service", command: "x", count: count, memory: 1, groups: []string{"app"}}
}

func (w *world) mustSubmit(j jobFile) {
	_, err := w.submit(j)
	w.must(err)
}

func TestAPlanThatNamesACollectedAllocFailsWholeAndIsMadeAgain(t *testing.T) {
	w := newWorld(t)
	w.join("a", 1000, "dc1", nil)
	w.mustSubmit(simpleJob("web", 2))
	w.settle()
	next := simpleJob("web", 2)
	next.command, next.group = "y", "update { max_parallel = 2 }"
	w.mustSubmit(next)
	w.mustSubmit(simpleJob("other", 1))

	plan := w.plan()
	collection := w.Change(keyOf("web"), w.now, "")
	collection.Collect = []string{w.allocs()[0].ID}
	w.must(w.Commit(collection))
	before := w.Keys()
	if err := w.Commit(plan.Changes...); !errors.Is(err, store.ErrConflict) || len(plan.Changes) != 2 {
		t.Fatalf("a plan of %d changes gave %v", len(plan.Changes), err)
	}
	if !slices.Equal(before, w.Keys()) {
		t.Errorf("part of the plan was applied: %q became %q", before, w.Keys())
	}

	w.planner.Done(plan, store.ErrConflict, w.now)
	w.settle()
	for name, count := range map[string]int{"web": 2, "other": 1} {
		if job := w.Job(keyOf(name)); job.Live() != count || job.Deployment.State != pb.Deployment_succeeded {
			t.Errorf("%s has %d allocs, and its deployment is %s", name, job.Live(), job.Deployment.State)
		}
	}
}
