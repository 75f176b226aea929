package chaos

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

const (
	// maxActiveFaults is how many faults are in force at once, which is enough to cost five nodes their quorum.
	maxActiveFaults = 3
	maxFaultLength  = 12 * time.Second
	// maxFaultGap is the longest time from the start of one fault to that of the next.
	maxFaultGap = 3 * time.Second
)

// fault is one kind of failure. inject applies it to a node, and maybe to a second, and returns how to undo it.
type fault struct {
	name string
	// onHost marks a fault of the node itself, and not of its network. A node gets only one of these
	// at a time: with its agent and its keeper both out of action, nothing is left to end a task with a disconnect lease.
	onHost bool
	inject func(s *scenario, n, second *rig.Node) (undo func())
}

var faults = []fault{
	{name: "isolate", inject: func(s *scenario, n, _ *rig.Node) func() {
		return s.Isolate(n)
	}},
	{name: "isolate with another", inject: func(s *scenario, n, second *rig.Node) func() {
		return s.Isolate(n, second)
	}},
	{name: "drop all from", inject: func(s *scenario, n, _ *rig.Node) func() {
		return s.Drop([]*rig.Node{n}, s.Others(n))
	}},
	{name: "drop all to", inject: func(s *scenario, n, _ *rig.Node) func() {
		return s.Drop(s.Others(n), []*rig.Node{n})
	}},
	{name: "drop one link from", inject: func(s *scenario, n, second *rig.Node) func() {
		return s.Drop([]*rig.Node{n}, []*rig.Node{second})
	}},
	{name: "block calls to", inject: func(s *scenario, n, _ *rig.Node) func() {
		return s.BlockCalls(s.Others(n), n)
	}},
	{name: "kill the agent of", onHost: true, inject: func(_ *scenario, n, _ *rig.Node) func() {
		n.Agent.Kill()
		return n.Start
	}},
	{name: "crash", onHost: true, inject: func(_ *scenario, n, _ *rig.Node) func() {
		n.Crash()
		return n.Start
	}},
	{name: "kill the keeper of", onHost: true, inject: func(s *scenario, n, _ *rig.Node) func() {
		killed := awaitKeeper(s, n, 0)
		expect.NoError(s.t, syscall.Kill(killed, syscall.SIGKILL))
		return func() { awaitKeeper(s, n, killed) }
	}},
	{name: "freeze the agent of", onHost: true, inject: func(_ *scenario, n, _ *rig.Node) func() {
		n.Agent.Signal(syscall.SIGSTOP)
		return func() { n.Agent.Signal(syscall.SIGCONT) }
	}},
	{name: "fill the disk of", onHost: true, inject: func(_ *scenario, n, _ *rig.Node) func() {
		return n.FillDisk()
	}},
}

// awaitKeeper waits until a node has a keeper other than oldPid, and returns its pid.
func awaitKeeper(s *scenario, n *rig.Node, oldPid int) int {
	return await(s.t, "a keeper on "+n.Name, n.Keeper, func(pid int) bool { return pid != 0 && pid != oldPid })
}

// activeFault is a fault that is in force.
type activeFault struct {
	fault
	node  *rig.Node
	until time.Time
	undo  func()
}

// injectFaults injects faults of these kinds for a span, and then undoes them all. The seed decides their kinds, nodes and
// lengths, but not which node leads or how the processes race.
func (s *scenario) injectFaults(faults []fault, seed uint64, span time.Duration) {
	random := rand.New(rand.NewPCG(seed, 0))
	began := time.Now()
	log := func(what string) { s.t.Logf("%s %s", time.Now().UTC().Format("15:04:05.000"), what) }
	var active []activeFault // in the order in which they end
	busy := func(n *rig.Node) bool {
		return slices.ContainsFunc(active, func(a activeFault) bool { return a.onHost && a.node == n })
	}
	undoEarliest := func() {
		a := active[0]
		active = active[1:]
		time.Sleep(time.Until(a.until))
		log(fmt.Sprintf("undo: %s %s", a.name, a.node.Name))
		a.undo()
		if !busy(a.node) {
			s.wantAgent(a.node)
		}
	}

	// Faults are dealt like cards from a shuffled deck, so that even a short run has each kind.
	var deck []int
	for dealt := 0; time.Since(began) < span || dealt < len(faults); dealt++ {
		next := time.Now().Add(time.Duration(random.Int64N(int64(maxFaultGap))))
		for len(active) > 0 {
			if len(active) < maxActiveFaults && !active[0].until.Before(next) {
				break
			}
			undoEarliest()
		}
		time.Sleep(time.Until(next))

		if len(deck) == 0 {
			deck = random.Perm(len(faults))
		}
		f := faults[deck[0]]
		nodes := slices.Clone(s.Nodes)
		deck = deck[1:]
		random.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
		if random.IntN(3) == 0 {
			s.moveLeaderFirst(nodes)
		}
		if f.onHost {
			nodes = slices.DeleteFunc(nodes, busy)
		}

		length := time.Duration(random.Int64N(int64(maxFaultLength)))
		log(fmt.Sprintf("%s %s (%s) for %s", f.name, nodes[0].Name, nodes[1].Name, length.Round(time.Millisecond)))
		end := time.Now().Add(length)
		undo := f.inject(s, nodes[0], nodes[1])
		active = append(active, activeFault{fault: f, node: nodes[0], until: end, undo: undo})
		slices.SortFunc(active, func(a, b activeFault) int { return a.until.Compare(b.until) })
	}
	for len(active) > 0 {
		undoEarliest()
	}
}

// wantAgent checks that a node's agent runs. Only a fault that is aimed at an agent may end it.
func (s *scenario) wantAgent(n *rig.Node) {
	s.t.Helper()
	if !n.Agent.Running() {
		s.t.Fatalf("the agent of %s has died", n.Name)
	}
}

// moveLeaderFirst moves the leader to the front of nodes. It changes nothing if the first node cannot say which one leads.
func (s *scenario) moveLeaderFirst(nodes []*rig.Node) {
	list, _ := callOnce(nodes[0], 500*time.Millisecond, listNodes)
	for _, n := range list.GetNodes() {
		if n.Leader {
			i := slices.Index(nodes, s.Node(n.Name))
			nodes[0], nodes[i] = nodes[i], nodes[0]
		}
	}
}
