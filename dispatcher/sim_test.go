package dispatcher

import (
	"container/heap"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"muster/store"
)

// The simulation runs the planner, the roster and the store's transactions from
// one goroutine, on a clock of its own. Every choice comes from one seed.
//
//	sim_leader_test.go  stands in for the goroutines of a leader, and for the network
//	sim_agent_test.go   a model of a node agent and its tasks
//	sim_story_test.go   what people do, and what goes wrong
//	sim_check_test.go   what must hold, with sim_health_test.go and sim_data_test.go

var (
	seeds     = flag.Int("seeds", 300, "how many seeds to simulate")
	firstSeed = flag.Uint64("first-seed", 1, "the first of them")
	oneSeed   = flag.Uint64("seed", 0, "simulate only this seed, and print what happens")
)

func TestSimulation(t *testing.T) {
	if *oneSeed != 0 {
		s := simulate(*oneSeed, true)
		if t.Log("\n" + strings.Join(s.trace, "\n")); s.failure != "" {
			t.Fatal(s.failure)
		}
		return
	}
	defer debug.SetGCPercent(debug.SetGCPercent(1000)) // little is live, so the default collects all the time

	const mostFailures = 15
	var taken, failures atomic.Int64
	var workers sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for n := taken.Add(1); n <= int64(*seeds) && failures.Load() < mostFailures; n = taken.Add(1) {
				if s := simulate(*firstSeed+uint64(n-1), false); s.failure != "" {
					failures.Add(1)
					t.Errorf("%s\nreplay it with: go test ./dispatcher -run 'TestSimulation$' -seed %d", s.failure, s.seed)
				}
			}
		})
	}
	workers.Wait()
}

func TestASeedReplaysExactly(t *testing.T) {
	for seed := range uint64(10) {
		if first, second := simulate(seed+1, true), simulate(seed+1, true); !slices.Equal(first.trace, second.trace) {
			t.Errorf("seed %d went two ways", seed+1)
		}
	}
}

var simEpoch = time.Date(2030, 1, 7, 9, 0, 0, 0, time.UTC)

type sim struct {
	*store.Memory
	seed    uint64
	rng     *rand.Rand
	now     time.Time
	events  events
	counter int // orders the events of one instant, and names jobs
	joined  int // names nodes

	leader *simLeader // nil during an election
	agents []*simAgent
	// calm is set once the faults are over.
	calm bool
	// ambush has the leader deposed while its next plan is on the way.
	ambush bool
	// skew is how far ahead the clock of whoever leads is, and clockMoved whether it has ever been wrong.
	skew       time.Duration
	clockMoved bool
	// inputs holds the value that each job's templates read. A task is unhealthy with one that is negative.
	inputs map[string]int
	checks

	tracing bool
	trace   []string
	failure string
}

type simFailure string

func simulate(seed uint64, tracing bool) (s *sim) {
	s = &sim{Memory: store.NewMemory(), seed: seed, rng: rand.New(rand.NewPCG(seed, 0)), now: simEpoch, checks: newChecks(), tracing: tracing}
	s.inputs = map[string]int{}
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case simFailure:
			s.failure = fmt.Sprintf("seed %d at %s: %s", seed, s.now.Sub(simEpoch), cause)
		default:
			s.failure = fmt.Sprintf("seed %d at %s: %v\n%s", seed, s.now.Sub(simEpoch), cause, debug.Stack())
		}
	}()
	s.story()
	return s
}

func (s *sim) fail(format string, args ...any) { panic(simFailure(fmt.Sprintf(format, args...))) }

func (s *sim) must(err error) {
	if err != nil {
		s.fail("%v", err)
	}
}

func (s *sim) say(format string, args ...any) {
	if s.tracing {
		s.trace = append(s.trace, fmt.Sprintf("%8.3f ", s.now.Sub(simEpoch).Seconds())+fmt.Sprintf(format, args...))
	}
}

// wall returns what the leader's clock reads.
func (s *sim) wall() time.Time { return s.now.Add(s.skew) }

func (s *sim) next() int {
	s.counter++
	return s.counter
}

func (s *sim) oneIn(n int) bool { return s.rng.IntN(n) == 0 }

func (s *sim) between(least, most time.Duration) time.Duration {
	return (least + time.Duration(s.rng.Int64N(int64(most-least)+1))).Truncate(time.Millisecond)
}

func pick[T any](s *sim, choices ...T) T { return choices[s.rng.IntN(len(choices))] }

func (s *sim) at(when time.Time, do func()) {
	heap.Push(&s.events, &event{max(when.Sub(simEpoch), s.now.Sub(simEpoch)), s.next(), do})
}

func (s *sim) after(d time.Duration, do func()) { s.at(s.now.Add(d), do) }

// pass moves the clock on. Each event is a step, which the checks follow.
func (s *sim) pass(d time.Duration) {
	end := s.now.Sub(simEpoch) + d
	for s.step(); len(s.events) > 0 && s.events[0].at <= end; s.step() {
		e := heap.Pop(&s.events).(*event)
		s.now = simEpoch.Add(e.at)
		e.do()
	}
	s.now = simEpoch.Add(end)
}

func (s *sim) step() {
	s.checkStore()
	if s.leader != nil {
		s.leader.react()
	}
}

type event struct {
	at    time.Duration
	order int
	do    func()
}

type events []*event

func (q events) Len() int { return len(q) }
func (q events) Less(i, j int) bool {
	return q[i].at < q[j].at || q[i].at == q[j].at && q[i].order < q[j].order
}
func (q events) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *events) Push(e any)   { *q = append(*q, e.(*event)) }
func (q *events) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}
