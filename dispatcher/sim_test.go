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

// The simulation runs the real planner, node tracker and store transactions
// against model agents, on one goroutine and a fake clock. Every choice comes
// from one seed, so a seed replays exactly.
//
//	sim_test.go           the clock, the queue of events and the random source
//	sim_leader_test.go    stands in for the goroutines of a leader
//	sim_session_test.go   stands in for a session and its network
//	sim_agent_test.go     a model of a node agent
//	sim_alloc_test.go     a model of an alloc on its node
//	sim_jobs_test.go      the jobs that are submitted
//	sim_scenario_test.go  one seed's history, and what users do in it
//	sim_fault_test.go     what goes wrong, and the recovery from it
//	sim_check_*_test.go   what must hold, with sim_check_test.go

var (
	seedCount = flag.Uint64("seeds", 300, "how many seeds to simulate")
	firstSeed = flag.Uint64("first-seed", 1, "the first of the seeds to simulate")
	newSeeds  = flag.Bool("new-seeds", false, "choose the first seed at random")
	onlySeed  = flag.Uint64("seed", 0, "simulate only this seed, and print what happens")
)

func TestSimulation(t *testing.T) {
	if *onlySeed != 0 {
		s := simulate(*onlySeed, true)
		t.Log("\n" + strings.Join(s.trace, "\n"))
		if s.failure != "" {
			t.Fatal(s.failure)
		}
		return
	}

	first := *firstSeed
	if *newSeeds {
		first = 1 + rand.Uint64N(1e12)
	}
	t.Logf("simulating with -first-seed %d -seeds %d", first, *seedCount)

	// Little memory is live, so by default the collector would run all the time.
	gcPercent := debug.SetGCPercent(1000)
	defer debug.SetGCPercent(gcPercent)

	const maxFailures = 15
	var started, failures atomic.Uint64
	var workers sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for failures.Load() < maxFailures {
				n := started.Add(1) - 1
				if n >= *seedCount {
					return
				}
				s := simulate(first+n, false)
				if s.failure != "" {
					failures.Add(1)
					t.Errorf("%s\nreplay it with: go test ./dispatcher -run 'TestSimulation$' -seed %d", s.failure, s.seed)
				}
			}
		})
	}
	workers.Wait()
}

func TestASeedReplaysExactly(t *testing.T) {
	for seed := uint64(1); seed <= 10; seed++ {
		first, second := simulate(seed, true), simulate(seed, true)
		if !slices.Equal(first.trace, second.trace) {
			t.Errorf("seed %d went two ways", seed)
		}
	}
}

// simEpoch is when every simulation begins.
var simEpoch = time.Date(2030, 1, 7, 9, 0, 0, 0, time.UTC)

// sim is the world of one seed. The models of leaders, sessions and agents
// embed it, for its clock and its random source.
type sim struct {
	seed    uint64
	rng     *rand.Rand
	now     time.Time
	events  eventQueue
	counter int // for nextID

	store       *store.Memory
	leader      *simLeader // nil during an election
	agents      []*simAgent
	nodesJoined int // counts the nodes, to name them
	// inputs holds the value that each job's templates read, by the job's name.
	// A task is unhealthy with a negative one.
	inputs map[string]int

	faultsOver bool
	// deposeMidPlan has the leader deposed while its next placement is on the way to the store.
	deposeMidPlan bool
	// clockSkew is how far ahead the clock of whoever leads is.
	clockSkew     time.Duration
	clockWasWrong bool

	observed observations

	tracing bool
	trace   []string
	failure string // empty if every check held
}

// simFailure is the panic with which a check ends the simulation.
type simFailure string

// simulate runs one seed, to its end or to its first failure.
func simulate(seed uint64, tracing bool) (s *sim) {
	s = &sim{
		seed:     seed,
		rng:      rand.New(rand.NewPCG(seed, 0)),
		now:      simEpoch,
		store:    store.NewMemory(),
		inputs:   map[string]int{},
		observed: newObservations(),
		tracing:  tracing,
	}
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case simFailure:
			s.failure = fmt.Sprintf("seed %d at %s: %s", seed, s.elapsed(), cause)
		default:
			s.failure = fmt.Sprintf("seed %d at %s: %v\n%s", seed, s.elapsed(), cause, debug.Stack())
		}
	}()
	s.runScenario()
	return s
}

func (s *sim) fatalf(format string, args ...any) { panic(simFailure(fmt.Sprintf(format, args...))) }

func (s *sim) must(err error) {
	if err != nil {
		s.fatalf("%v", err)
	}
}

func (s *sim) tracef(format string, args ...any) {
	if s.tracing {
		s.trace = append(s.trace, fmt.Sprintf("%8.3f ", s.elapsed().Seconds())+fmt.Sprintf(format, args...))
	}
}

func (s *sim) elapsed() time.Duration { return s.now.Sub(simEpoch) }

// leaderClock returns what the leader's wall clock reads.
func (s *sim) leaderClock() time.Time { return s.now.Add(s.clockSkew) }

// nextID returns a positive number that is higher than any it has returned.
func (s *sim) nextID() int {
	s.counter++
	return s.counter
}

func (s *sim) oneIn(n int) bool { return s.rng.IntN(n) == 0 }

// rareFault is oneIn until the faults are over, and then false.
func (s *sim) rareFault(n int) bool { return !s.faultsOver && s.oneIn(n) }

// between returns a random whole number of milliseconds.
func (s *sim) between(least, most time.Duration) time.Duration {
	extra := time.Duration(s.rng.Int64N(int64(most-least) + 1))
	return (least + extra).Truncate(time.Millisecond)
}

// pick returns one of the choices. One that is listed twice is twice as likely.
func pick[T any](s *sim, choices ...T) T { return choices[s.rng.IntN(len(choices))] }

// at schedules an event. Those of one instant run in the order in which they were scheduled.
func (s *sim) at(when time.Time, run func()) {
	heap.Push(&s.events, &event{at: max(when.Sub(simEpoch), s.elapsed()), order: s.nextID(), run: run})
}

func (s *sim) after(d time.Duration, run func()) { s.at(s.now.Add(d), run) }

// runFor moves the clock on, and runs the events that fall due.
func (s *sim) runFor(d time.Duration) {
	end := s.elapsed() + d
	s.afterStep()
	for len(s.events) > 0 && s.events[0].at <= end {
		e := heap.Pop(&s.events).(*event)
		s.now = simEpoch.Add(e.at)
		e.run()
		s.afterStep()
	}
	s.now = simEpoch.Add(end)
}

// afterStep checks what the last event or request has written, and lets the leader see it.
func (s *sim) afterStep() {
	s.checkStore()
	if s.leader != nil {
		s.leader.react()
	}
}

type event struct {
	at    time.Duration // since simEpoch
	order int
	run   func()
}

// eventQueue is a heap.Interface with the earliest event first.
type eventQueue []*event

func (q eventQueue) Len() int      { return len(q) }
func (q eventQueue) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *eventQueue) Push(e any)   { *q = append(*q, e.(*event)) }

func (q eventQueue) Less(i, j int) bool {
	if q[i].at != q[j].at {
		return q[i].at < q[j].at
	}
	return q[i].order < q[j].order
}

func (q *eventQueue) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}
