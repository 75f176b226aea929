package placement

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"pgregory.net/rapid"

	"muster/internal/job/jobspec"
	"muster/pb"
	"muster/store"
)

// naive is the twin of a Picker. It counts everything anew for each choice.
type naive struct {
	nodes  []*store.Node
	allocs []held

	memory                                        uint32
	port, apart, twoPerRack, notR3, drawn, spread bool
}

type held struct {
	id, node         string
	memory, priority uint32
	port, own        bool
}

const askPriority = 50

func rack(n *store.Node) string { return n.Record.Info.Labels["rack"] }

func racksOf(nodes []*store.Node) store.Set[string] {
	racks := store.Set[string]{}
	for _, n := range nodes {
		racks.Add(rack(n))
	}
	return racks
}

func (s *naive) copies(where func(*store.Node) bool) (count int) {
	for _, n := range s.nodes {
		for _, a := range s.allocs {
			if a.own && a.node == n.Name && where(n) {
				count++
			}
		}
	}
	return count
}

func (s *naive) onNode(n *store.Node) int {
	return s.copies(func(other *store.Node) bool { return other == n })
}

func (s *naive) inRack(n *store.Node) int {
	return s.copies(func(other *store.Node) bool { return rack(other) == rack(n) })
}

// fits leaves out the allocs that are gone, and also returns the memory that is free.
func (s *naive) fits(n *store.Node, gone func(held) bool) (ok bool, free int) {
	ok = n.Online && !n.Record.Cordoned && (!s.notR3 || rack(n) != "r3") && (!s.apart || s.onNode(n) == 0) && (!s.twoPerRack || s.inRack(n) < 2)
	free = int(n.Record.Info.Capacity.Memory)
	for _, a := range s.allocs {
		if a.node == n.Name && !gone(a) {
			free, ok = free-int(a.memory), ok && (!s.port || !a.port)
		}
	}
	return ok && free >= int(s.memory), free
}

// open returns the nodes that fit if all allocs up to a priority are evicted.
func (s *naive) open(priority uint32) []*store.Node {
	return slices.DeleteFunc(slices.Clone(s.nodes), func(n *store.Node) bool {
		ok, _ := s.fits(n, func(a held) bool { return a.priority <= priority })
		return !ok
	})
}

// compare puts the better of two nodes with room first. due is each rack's share of the copies.
func (s *naive) compare(a, b *store.Node, due float64) int {
	preference := func(n *store.Node) (weight float64) {
		if s.drawn && rack(n) == "r1" {
			weight += 30
		}
		if s.spread {
			weight += 50 * (due - float64(s.inRack(n))) / due
		}
		return weight
	}
	spare := func(n *store.Node) float64 {
		_, free := s.fits(n, func(held) bool { return false })
		cpu := 10_000
		for _, a := range s.allocs {
			if a.node == n.Name {
				cpu -= 100
			}
		}
		return float64(free)/float64(n.Record.Info.Capacity.Memory) + float64(cpu)/10_000
	}
	nearly := func(x, y float64) int { return cmp.Compare(math.Round((x-y)*1e9), 0) }
	return cmp.Or(nearly(preference(b), preference(a)), cmp.Compare(s.onNode(a), s.onNode(b)), nearly(spare(a), spare(b)))
}

func must(t *rapid.T, err error) {
	if err != nil {
		t.Fatal(err)
	}
}

func submit(t *rapid.T, m *store.Memory, name string, count int, memory uint32, rules string) *store.Job {
	file, err := jobspec.Read("job.hcl", fmt.Appendf(nil,
		"job %q {\ngroup \"g\" {\ncount = %d\n%s\ntask \"t\" {\ndriver = \"raw_exec\"\nconfig { command = \"x\" }\nresources {\ncpu = 100\nmemory = %d\n}\n}\n}\n}\n",
		name, count, rules, memory), jobspec.Inputs{})
	must(t, err)
	c := m.Change(store.JobKey{Namespace: file.Spec.Namespace, Name: name}, time.Unix(1, 0), "")
	_, err = c.Submit(name, file.Spec, nil)
	must(t, cmp.Or(err, m.Commit(c)))
	return m.Job(c.Key)
}

// randomCluster returns nodes that are partly filled with the allocs of another job.
func randomCluster(t *rapid.T) (*store.Memory, *naive) {
	m, s := store.NewMemory(), &naive{}
	c := m.Change(submit(t, m, "other", 1, 100, "").Key, time.Unix(1, 0), "")
	for i := range rapid.IntRange(1, 12).Draw(t, "nodes") {
		name, free := fmt.Sprint("n", i), rapid.SampledFrom([]uint32{500, 1000, 2000}).Draw(t, "capacity")
		must(t, m.EditNodes(time.Unix(1, 0), map[string]store.NodeEdit{name: func(r *pb.NodeRecord) (string, error) {
			r.Id, r.State, r.Cordoned = name, pb.NodeRecord_ready, rapid.IntRange(0, 9).Draw(t, "cordoned") == 9
			r.Info = &pb.NodeInfo{
				Labels:  map[string]string{"rack": rapid.SampledFrom([]string{"r1", "r2", "r3"}).Draw(t, "rack")},
				Drivers: []string{"raw_exec"}, Capacity: &pb.Resources{Cpu: 10_000, Memory: free}, Timeout: durationpb.New(time.Second),
			}
			return "", nil
		}}))
		m.Note(store.NoteOnline(rapid.IntRange(0, 9).Draw(t, "offline") < 9, name))
		for j := range rapid.IntRange(0, 5).Draw(t, "allocs") {
			a := held{
				id: fmt.Sprint(name, "-", j), node: name, port: j == 0 && rapid.Bool().Draw(t, "holds the port"),
				memory:   min(free, rapid.SampledFrom([]uint32{100, 250, 600}).Draw(t, "holds")),
				priority: rapid.SampledFrom([]uint32{10, 40, 41, 70}).Draw(t, "priority"),
			}
			placed := &pb.Placed{Group: "g", Index: uint32(len(s.allocs)), Node: name, Cpu: 100, Memory: a.memory, Priority: a.priority}
			if a.port {
				placed.Ports = map[string]uint32{"p": 80}
			}
			free, s.allocs, c.Place = free-a.memory, append(s.allocs, a), append(c.Place, store.Placement{Alloc: a.id, Placed: placed})
		}
	}
	must(t, m.Commit(c))
	s.nodes = m.Nodes()
	return m, s
}

func (s *naive) randomRules(t *rapid.T) (rules string) {
	for _, rule := range []struct {
		applies *bool
		text    string
	}{
		{&s.port, "network {\nport \"p\" { static = 80 }\n}"},
		{&s.apart, "constraint { distinct_hosts = true }"},
		{&s.twoPerRack, "constraint {\ndistinct_property = \"${meta.rack}\"\nvalue = 2\n}"},
		{&s.notR3, "constraint {\nattribute = \"${meta.rack}\"\noperator = \"!=\"\nvalue = \"r3\"\n}"},
		{&s.drawn, "affinity {\nattribute = \"${meta.rack}\"\nvalue = \"r1\"\nweight = 30\n}"},
		{&s.spread, "spread {\nattribute = \"${meta.rack}\"\nweight = 50\n}"},
	} {
		if *rule.applies = rapid.IntRange(0, 2).Draw(t, rule.text) == 2; *rule.applies {
			rules += rule.text + "\n"
		}
	}
	return rules
}

func TestThePickerAgreesWithANaiveScan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m, s := randomCluster(t)
		count := rapid.IntRange(1, 30).Draw(t, "count")
		s.memory = rapid.SampledFrom([]uint32{100, 300, 700}).Draw(t, "memory")
		job := submit(t, m, "web", count, s.memory, s.randomRules(t))
		ask, ledger := NewRequest(job, job.Current(), "g"), NewLedger(m.State)
		// The copies are shared among the racks that have room at first, and again once room must be made.
		picker, racks, evicting := ledger.Picker(ask), racksOf(s.open(0)), false
		compare := func(a, b *store.Node) int { return s.compare(a, b, float64(count)/float64(len(racks))) }

		for range count {
			avoid := rapid.SampledFrom([]string{"", "", "n0", "n1"}).Draw(t, "avoid")
			spot, fits := picker.Pick(avoid)
			if possible := s.open(askPriority - priorityGap); fits != (len(possible) > 0) {
				t.Fatalf("the picker finds a spot: %t; %d nodes could take it", fits, len(possible))
			} else if !fits {
				return
			}
			if open := s.open(0); len(open) > 0 {
				if len(open) > 1 {
					open = slices.DeleteFunc(open, func(n *store.Node) bool { return n.Name == avoid })
				}
				if best := slices.MinFunc(open, compare); len(spot.Evict) > 0 || !slices.Contains(open, spot.Node) || compare(best, spot.Node) < 0 {
					t.Fatalf("the picker takes %s and evicts %d; the best is %s", spot.Node.Name, len(spot.Evict), best.Name)
				}
			} else if !evicting {
				racks, evicting = racksOf(s.open(askPriority-priorityGap)), true
			}
			s.evict(t, spot)
			ledger.Reserve(ask, spot, rand.New(rand.NewPCG(1, 2)))
			s.allocs = append(s.allocs, held{node: spot.Node.Name, memory: s.memory, priority: askPriority, port: s.port, own: true})
		}
	})
}

// evict checks that a spot's victims make room, that each is needed, and that no node has lesser ones.
func (s *naive) evict(t *rapid.T, spot Spot) {
	evicted := func(a held) bool {
		return slices.ContainsFunc(spot.Evict, func(victim *store.Alloc) bool { return victim.ID == a.id })
	}
	if ok, _ := s.fits(spot.Node, evicted); !ok {
		t.Fatalf("the alloc does not fit on %s", spot.Node.Name)
	}
	for _, victim := range spot.Evict {
		if ok, _ := s.fits(spot.Node, func(a held) bool { return evicted(a) && a.id != victim.ID }); ok {
			t.Fatalf("%s need not be evicted", victim.ID)
		}
		if priority := victim.Priority(); priority > askPriority-priorityGap || len(s.open(uint32(priority-1))) > 0 {
			t.Fatalf("%s is evicted with the priority %d", victim.ID, priority)
		}
	}
	s.allocs = slices.DeleteFunc(s.allocs, evicted)
}

// With 25 copies for three racks, a rack that is drawn and has five is worth exactly what an empty one is.
func TestRoundingDoesNotSplitATie(t *testing.T) {
	for count := 1.0; count <= 1000; count++ {
		due, has := count/3, count/5
		if drawn, empty := roundPreference(30+50*(due-has)/due), roundPreference(50*due/due); drawn != empty {
			t.Fatalf("with %v copies, %v and %v differ", count, drawn, empty)
		}
	}
}
