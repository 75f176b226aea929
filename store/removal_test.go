package store

import (
	"errors"
	"testing"
	"time"

	"muster/pb"
)

// withClaimedAlloc returns a store in which node a runs the one alloc of a job that must not run twice.
func withClaimedAlloc(t *testing.T, claimed bool) (*Memory, JobKey) {
	m, key, now := NewMemory(), JobKey{"default", "db"}, time.Now()
	must := func(err error) {
		if t.Helper(); err != nil {
			t.Fatal(err)
		}
	}
	must(m.EditNodes(now, map[string]NodeEdit{"a": func(r *pb.NodeRecord) (string, error) {
		r.Id = "id-of-a"
		return "joined", nil
	}}))
	c := m.Change(key, now, "")
	_, err := c.Submit("id", &pb.JobSpec{Type: pb.JobSpec_service, Groups: []*pb.Group{{Name: "g", Count: 1, Disconnect: &pb.Disconnect{}}}}, nil)
	must(err)
	c.Place = []Placement{{Alloc: "01", Placed: &pb.Placed{Group: "g", Node: "a", Claim: true}}}
	must(m.Commit(c))
	if claimed {
		must(m.PutStatuses([]Report{{Node: "a", Alloc: "01", Status: &pb.Status{Claimed: true}}}))
	}
	return m, key
}

func TestAPurgeFailsIfAnAllocIsClaimedOnItsWay(t *testing.T) {
	m, key := withClaimedAlloc(t, false)
	c := m.Change(key, time.Now(), "")
	_, err := c.PurgeJob(false)
	if err = errors.Join(err, m.PutStatuses([]Report{{Node: "a", Alloc: "01", Status: &pb.Status{Claimed: true}}})); err != nil {
		t.Fatal(err)
	}
	if err := m.Commit(c); !errors.Is(err, ErrConflict) {
		t.Errorf("the purge gave %v", err)
	}
}

func TestARemovedNodeLeavesNothingInTheState(t *testing.T) {
	for _, purgeFirst := range []bool{true, false} {
		m, key := withClaimedAlloc(t, true)
		purge := func() error {
			c := m.Change(key, time.Now(), "")
			_, err := c.PurgeJob(false)
			return errors.Join(err, m.Commit(c))
		}
		remove := func() error { return m.RemoveNode("a", time.Now(), Removal{Force: true}) }
		if !purgeFirst {
			purge, remove = remove, purge
		}
		if err := errors.Join(purge(), remove()); err != nil {
			t.Fatal(err)
		}
		if len(m.nodes)+len(m.remnants)+len(m.slotRemnants) > 0 {
			t.Errorf("the state still holds %v and %v", m.nodes, m.remnants)
		}
	}
}
