package store

import (
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// RestoreGrace is how long the nodes of a restored cluster have to find its leader.
const RestoreGrace = 30 * time.Second

// These bound the transactions that finish a restore.
const (
	restoreNodesPerCommit = 2000
	maxSealWeight         = 1000
)

// FinishRestore is the first thing that the leader of a restored cluster does. It
// does nothing in any other cluster, and goes on where it was cut short. The
// world has moved on from the restored state, so whatever might have run since is
// never started. self and selfID are the leader's node.
func (s *Store) FinishRestore(self, selfID string, now time.Time) error {
	var cluster *pb.ClusterRecord
	var seals []*Change
	var nodes []string
	s.View(func(state *State) {
		cluster = proto.CloneOf(state.Cluster)
		if !cluster.Restoring {
			return
		}
		for job := range state.Jobs() {
			seals = append(seals, state.sealRuns(job, now)...)
		}
		for _, n := range state.Nodes() {
			nodes = append(nodes, n.Name)
		}
	})
	if !cluster.Restoring {
		return nil
	}

	var errs []error
	for _, c := range seals {
		errs = append(errs, s.Commit(c))
	}
	for names := range slices.Chunk(nodes, restoreNodesPerCommit) {
		edits := map[string]NodeEdit{}
		for _, name := range names {
			edits[name] = expectBack(now)
		}
		errs = append(errs, s.EditNodes(now, edits))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}

	cluster.Restoring = false
	cluster.RestoredAt = pb.Time(now)
	return s.update(s.ctx, func(state *State, t *txn) error {
		if n := state.Node(self); n != nil && n.Record.Id != selfID {
			// This machine takes the name of one that is gone. The old one's
			// homes stay, so that no slot mistakes this disk for that one.
			state.deleteNode(t, n, Attribution{Time: now})
		}
		t.put(clusterKey, cluster)
		state.logCluster(t, Attribution{Time: now.Add(time.Millisecond), By: "someone@" + self},
			"restored on node %s; what was done since the events above is not on record", self)
		return nil
	})
}

// expectBack returns the edit that gives a node time to find the restored
// cluster. A member becomes a standby, as the new etcd does not have it.
func expectBack(now time.Time) NodeEdit {
	return func(record *pb.NodeRecord) (string, error) {
		if record.Role != pb.NodeRecord_worker {
			record.Role = pb.NodeRecord_standby
		}
		if record.State == pb.NodeRecord_ready {
			record.AwayUntil = pb.Time(now.Add(RestoreGrace))
			record.Cause = "not heard from since the restore"
		}
		return record.Cause, nil
	}
}

// sealRuns returns changes, of bounded size, that keep a job's live runs from
// starting anything, and that keep the ended runs of other jobs from launching it.
func (s *State) sealRuns(job *Job, now time.Time) []*Change {
	var changes []*Change
	if job.Spec().After != nil {
		c := s.Change(job.Key, now, "")
		c.MarkAfterHandled(s.Revision)
		changes = append(changes, c)
	}

	var c *Change
	for _, run := range job.LiveRuns() {
		if c == nil || c.Weight() >= maxSealWeight {
			c = s.Change(job.Key, now, "")
			changes = append(changes, c)
		}
		record := proto.CloneOf(run.Run)
		record.Sealed = true
		c.putRun(record, run.Revision)
	}
	return changes
}
