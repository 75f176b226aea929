package e2e

import (
	"bytes"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// firstSegment is the name of the only file of a short write-ahead log.
const firstSegment = "0000000000000000-0000000000000000.wal"

// awaitJobInDatabase waits until etcd's database file holds the job's key.
func awaitJobInDatabase(t *testing.T, database, name string) {
	t.Helper()
	expect.Eventually(t, name+" in "+database, func() bool {
		content, _ := os.ReadFile(database)
		return bytes.Contains(content, []byte("/jobs/default/"+name))
	})
}

func TestDataThatIsCutShortIsRefusedAndLeftAlone(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	n := c.Nodes[0]
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	n.Stop()
	log, mark, database := etcdFiles(n)
	expect.NoError(t, os.Remove(mark)) // A lone voter's database is enough to show that its log is short.
	for path, size := range map[string]int64{database: 16384, filepath.Join(log, firstSegment): 1024} {
		expect.NoError(t, os.Rename(path, filepath.Join(n.Dir, "whole")))
		whole, err := os.ReadFile(filepath.Join(n.Dir, "whole"))
		expect.NoError(t, errors.Join(err, os.WriteFile(path, whole[:size], 0o600)))
		n.Launch().Wait().Exits(1, "is cut short", "muster cluster restore")
		n.Run("cluster", "recover").Exits(1, "is cut short")
		if left, _ := os.ReadFile(path); !slices.Equal(left, whole[:size]) {
			t.Errorf("%s was changed", path)
		}
		expect.NoError(t, os.Rename(filepath.Join(n.Dir, "whole"), path))
	}
	n.Start()
	c.Run("status", "web").Exits(0)
}

func TestAVoterThatLostWhatItAcknowledgedIsRefused(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	n := c.Nodes[2]
	log, mark, database := etcdFiles(n)
	segment := filepath.Join(log, firstSegment)
	submit := func(name string) {
		c.Submit(job{name: name, script: sleep}.String(), "--detach").Exits(0)
		awaitJobInDatabase(t, database, name)
	}
	refusedWithout := func(name string) {
		whole, err := os.ReadFile(segment)
		expect.NoError(t, err)
		kept, _, _ := bytes.Cut(whole, []byte("/jobs/default/"+name))
		for _, size := range []int{len(kept), len(whole)} { // The end is missing, or reads as zeros.
			expect.NoError(t, errors.Join(os.WriteFile(segment, kept, 0o600), os.Truncate(segment, int64(size))))
			damaged, _ := os.ReadFile(segment)
			n.Launch().Wait().Exits(1, "its log", "move that directory away")
			if left, _ := os.ReadFile(segment); !bytes.Equal(left, damaged) {
				t.Errorf("%s was changed", segment)
			}
		}
		expect.NoError(t, os.WriteFile(segment, whole, 0o600))
	}

	t.Log("after a stop")
	submit("web")
	n.Stop()
	refusedWithout("web")

	t.Log("after a crash")
	n.Start()
	submit("cache")
	for range 2 { // The first change of the mark may be for an entry from before the job.
		old, _ := os.ReadFile(mark)
		c.Run("var", "put", "grows", "log="+rand.Text()).Exits(0)
		expect.Eventually(t, "the mark to follow", func() bool {
			now, _ := os.ReadFile(mark)
			return !bytes.Equal(now, old)
		})
	}
	n.Crash()
	refusedWithout("cache")
	expect.NoError(t, os.RemoveAll(log))
	n.Launch().Wait().Exits(1, "its log cannot be read", "move that directory away")

	t.Log("the advice works")
	expect.NoError(t, os.Rename(filepath.Dir(mark), filepath.Join(n.Dir, "damaged")))
	n.Start()
	awaitJobInDatabase(t, database, "cache")
	c.AwaitVoters(3)
}

// A member that catches up applies entries while it logs them, so a crash or a full disk can leave its database ahead.
func TestAMemberThatAppliedMoreThanItLoggedComesBack(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	n := c.Nodes[2]
	others := c.Nodes[:2]
	log, mark, database := etcdFiles(n)
	catchUpOn := func(name string) {
		n.Start()
		c.AwaitVoters(3)
		c.Submit(job{name: name, script: sleep}.String(), "--detach").Exits(0)
		awaitJobInDatabase(t, database, name)
	}
	n.Stop()
	before := rig.TempDir(t)
	marked, err := os.ReadFile(mark)
	expect.NoError(t, errors.Join(err, os.CopyFS(before, os.DirFS(log))))
	loseWhatWasLogged := func() {
		// Once both others have every entry and neither remembers leading, it is as if n had acknowledged none.
		n.Stop()
		c.Run("var", "put", "needs/both", "new="+rand.Text()).Exits(0)
		for _, other := range others {
			other.Crash()
		}
		expect.NoError(t, errors.Join(os.RemoveAll(log), os.CopyFS(log, os.DirFS(before)), os.WriteFile(mark, marked, 0o600)))
	}

	catchUpOn("web")
	loseWhatWasLogged()
	for _, other := range others {
		other.Start()
	}
	catchUpOn("cache")

	loseWhatWasLogged()
	n.Run("cluster", "recover").Exits(0, "recovered as node c")
	n.Start()
	n.Run("status").Exits(0, "web", "cache")
}
