// Package chaos tests the built binary under real faults: partitions between
// network namespaces, killed and frozen processes, full and stalled disks, and greedy neighbours.
// The tests learn what has run from a journal that the tasks write themselves, and not from the cluster.
package chaos

import (
	"flag"
	"testing"

	"muster/internal/testing/rig"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for timeouts, so more can run at once than there are cores.
	_ = flag.Set("test.parallel", "6")
	rig.Main(m)
}
