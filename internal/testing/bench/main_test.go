// Package bench measures the built binary, with on-disk state and default
// settings. Times come from what the tasks write, and never from what Muster
// says of itself. Each benchmark is one trial: run it with -benchtime 1x.
package bench

import (
	"flag"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"muster/internal/testing/rig"
)

var seed = flag.Uint64("bench.seed", 1, "the seed of the benchmarks' random delays and keys")

func TestMain(m *testing.M) { rig.Main(m) }

// newRandom returns a source that gives the same numbers in each run.
func newRandom() *rand.Rand { return rand.New(rand.NewPCG(*seed, 0)) }

// sleepUpTo sleeps for a random part of limit.
func sleepUpTo(random *rand.Rand, limit time.Duration) {
	time.Sleep(time.Duration(random.Int64N(int64(limit))))
}

// orchestrator is Muster or Nomad, for the benchmarks that measure both.
type orchestrator interface {
	// submit submits a job, and returns the time at which it sent the request.
	submit(job) time.Time
	// stop returns when the job's tasks have ended.
	stop(name string)
	// awaitDeployed returns when the rollout of the job's latest version has succeeded.
	awaitDeployed(name string)
	// pids returns all of its processes, tasks included.
	pids() []int
	// logBytes returns the size of one node's raft log.
	logBytes() int
}

// runOnEachOrchestrator runs a trial on three nodes of Muster and, if NOMAD_BIN is set, of Nomad, each at a size that suits it.
func runOnEachOrchestrator(b *testing.B, size, nomadSize int, trial func(b *testing.B, o orchestrator, size int)) {
	b.Run("muster", func(b *testing.B) {
		c := startCluster(b, 3)
		c.api = c.follower().Control() // Each call then pays for being forwarded.
		trial(b, c, size)
	})
	if os.Getenv("NOMAD_BIN") != "" {
		b.Run("nomad", func(b *testing.B) { trial(b, startNomad(b, 3), nomadSize) })
	}
}
