package store

import (
	"errors"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
)

// withExclusiveAlloc returns a store in which node a has alloc 01, of a job that must not run twice.
func withExclusiveAlloc(t *testing.T) (*Memory, JobKey) {
	m := NewMemory()
	key, now := JobKey{Namespace: "default", Name: "db"}, time.Now()
	expect.NoError(t, m.EditNodes(now, map[string]NodeEdit{"a": func(r *pb.NodeRecord) (string, error) {
		r.Id = "id-of-a"
		return "joined", nil
	}}))

	c := m.Change(key, now, "")
	group := &pb.Group{Name: "g", Count: 1, Disconnect: &pb.Disconnect{}}
	_, err := c.Submit("id", &pb.JobSpec{Type: pb.JobSpec_service, Groups: []*pb.Group{group}}, nil)
	expect.NoError(t, err)
	c.Place = []Placement{{Alloc: "01", Placed: &pb.Placed{Group: "g", Node: "a", Claim: true}}}
	expect.NoError(t, m.Commit(c))
	return m, key
}

func TestAPurgeFailsIfAnAllocIsClaimedOnItsWay(t *testing.T) {
	m, key := withExclusiveAlloc(t)
	c := m.Change(key, time.Now(), "")
	_, err := c.PurgeJob(false)
	expect.NoError(t, err)
	expect.NoError(t, m.PutStatuses(claimOf("01")))
	if err := m.Commit(c); !errors.Is(err, ErrConflict) {
		t.Errorf("the purge gave %v", err)
	}
}

func TestARemovedNodeLeavesNothingInTheState(t *testing.T) {
	for _, purgeFirst := range []bool{true, false} {
		m, key := withExclusiveAlloc(t)
		expect.NoError(t, m.PutStatuses(claimOf("01")))
		purge := func() error {
			c := m.Change(key, time.Now(), "")
			_, err := c.PurgeJob(false)
			return errors.Join(err, m.Commit(c))
		}
		remove := func() error { return m.RemoveNode("a", time.Now(), RemovalOptions{Force: true}) }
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
