package allocrunner

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"muster/internal/testing/expect"
	"muster/pb"
)

func TestAnEvictedAllocWaitsForNothingAndLeavesNoFiles(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("service",
			task("main", `shutdown_delay = "1h"`),
			task("tidy", block("lifecycle", `hook = "poststop"`)),
		))
		hoard := filepath.Join(n.config.dir("aa").Task("main").Own, "local", "hoard")
		expect.NoError(t, os.WriteFile(hoard, nil, 0o644))

		r.Evict(Eviction{Cause: "it filled the disk"})
		synctest.Wait()
		n.advance(0)

		r.wantState(pb.Status_failed, "it filled the disk")
		if starts := n.driver.Calls("start"); len(starts) != 1 {
			t.Errorf("want only the main task started, got %q", starts)
		}
		if _, err := os.Stat(hoard); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("its file is still there: %v", err)
		}
	})
}
