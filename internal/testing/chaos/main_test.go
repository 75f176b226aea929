// Package chaos tests the built binary under real faults: partitions between
// network namespaces, killed and frozen processes, and full disks. What has run
// is judged by what the tasks themselves wrote, and not by what the cluster says.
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
