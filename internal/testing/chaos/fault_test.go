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
	// mostFaults at once can cost five nodes their quorum.
	mostFaults   = 3
	longestFault = 12 * time.Second
)

// A fault does something to a node, and maybe to a second, and returns how to undo it.
type fault struct {
	name string
	// inHost faults come one at a time to a node. With its agent and its keeper
	// both out of action, nothing is left to end a tethered task.
	inHost bool
	begin  func(s *scene, n, second *rig.Node) (undo func())
}

var faults = []fault{
	{"isolate", false, func(s *scene, n, _ *rig.Node) func() { return s.Isolate(n) }},
	{"isolate with another", false, func(s *scene, n, second *rig.Node) func() { return s.Isolate(n, second) }},
	{"drop all from", false, func(s *scene, n, _ *rig.Node) func() { return s.Drop([]*rig.Node{n}, s.Others(n)) }},
	{"drop all to", false, func(s *scene, n, _ *rig.Node) func() { return s.Drop(s.Others(n), []*rig.Node{n}) }},
	{"drop one link from", false, func(s *scene, n, second *rig.Node) func() { return s.Drop([]*rig.Node{n}, []*rig.Node{second}) }},
	{"block calls to", false, func(s *scene, n, _ *rig.Node) func() { return s.BlockCalls(s.Others(n), n) }},
	{"kill the agent of", true, func(_ *scene, n, _ *rig.Node) func() {
		n.Agent.Kill()
		return func() { revive(n) }
	}},
	{"crash", true, func(_ *scene, n, _ *rig.Node) func() {
		n.Crash()
		return func() { revive(n) }
	}},
	{"kill the keeper of", true, func(s *scene, n, _ *rig.Node) func() {
		killed := awaitKeeper(s, n, 0)
		expect.NoError(s.t, syscall.Kill(killed, syscall.SIGKILL))
		return func() { awaitKeeper(s, n, killed) }
	}},
	{"freeze the agent of", true, func(_ *scene, n, _ *rig.Node) func() {
		n.Agent.Signal(syscall.SIGSTOP)
		return func() { n.Agent.Signal(syscall.SIGCONT) }
	}},
	// A failed write ends etcd, and the agent with it.
	{"fill the disk of", true, func(_ *scene, n, _ *rig.Node) func() { return n.FillDisk() }},
}

// revive allows for an agent that a full disk ended before the kill did, which is back already.
func revive(n *rig.Node) {
	if !n.Agent.Running() {
		n.Start()
	}
}

func awaitKeeper(s *scene, n *rig.Node, not int) int {
	return await(s.t, "a keeper on "+n.Name, func() int {
		s.supervise()
		return n.Keeper()
	}, func(pid int) bool { return pid != 0 && pid != not })
}

// supervise goes before whatever counts on the agents. One that ends for any other cause than a full disk stays down.
func (s *scene) supervise() {
	for _, n := range s.Nodes {
		n.Supervise()
	}
}

// affliction is a fault that is in force.
type affliction struct {
	fault
	node  *rig.Node
	until time.Time
	undo  func()
}

// afflict brings faults about for a span, and undoes them all. The seed decides
// their kinds, nodes and lengths; who leads and how the processes race, it cannot.
func (s *scene) afflict(seed uint64, span time.Duration) {
	random, began := rand.New(rand.NewPCG(seed, 0)), time.Now()
	say := func(what string) { s.t.Logf("%s %s", time.Now().UTC().Format("15:04:05.000"), what) }
	var active []affliction
	busy := func(n *rig.Node) bool {
		return slices.ContainsFunc(active, func(a affliction) bool { return a.inHost && a.node == n })
	}
	liftFirst := func() {
		a := active[0]
		active = active[1:]
		time.Sleep(time.Until(a.until))
		say(fmt.Sprintf("undo: %s %s", a.name, a.node.Name))
		a.undo()
		s.supervise()
	}

	var deck []int // dealt to its end before any fault comes again, so that a short run sees each
	for dealt := 0; time.Since(began) < span || dealt < len(faults); dealt++ {
		next := time.Now().Add(time.Duration(random.Int64N(int64(3 * time.Second))))
		for len(active) == mostFaults || len(active) > 0 && active[0].until.Before(next) {
			liftFirst()
		}
		time.Sleep(time.Until(next))
		s.supervise()

		if len(deck) == 0 {
			deck = random.Perm(len(faults))
		}
		f, nodes := faults[deck[0]], slices.Clone(s.Nodes)
		deck = deck[1:]
		random.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
		if random.IntN(3) == 0 {
			s.leaderFirst(nodes)
		}
		if f.inHost {
			nodes = slices.DeleteFunc(nodes, busy)
		}
		length := time.Duration(random.Int64N(int64(longestFault)))
		say(fmt.Sprintf("%s %s (%s) for %s", f.name, nodes[0].Name, nodes[1].Name, length.Round(time.Millisecond)))
		active = append(active, affliction{f, nodes[0], time.Now().Add(length), f.begin(s, nodes[0], nodes[1])})
		slices.SortFunc(active, func(a, b affliction) int { return a.until.Compare(b.until) })
	}
	for len(active) > 0 {
		liftFirst()
	}
}

// leaderFirst leaves the order as it is if the first node cannot say who leads.
func (s *scene) leaderFirst(nodes []*rig.Node) {
	list, _ := call(nodes[0], 500*time.Millisecond, listNodes)
	for _, n := range list.GetNodes() {
		if i := slices.Index(nodes, s.Node(n.Name)); n.Leader {
			nodes[0], nodes[i] = nodes[i], nodes[0]
		}
	}
}
