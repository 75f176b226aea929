package store

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file copies the keys out of one etcd and into another, and takes stock afterwards.

// Keys are handed over this many at a time, unless they come to more bytes.
const (
	copyPage  = 2000
	copyBytes = 1 << 20
)

// exportPatience is how long compaction waits for the reader of an export to take more.
const exportPatience = 10 * time.Second

// Export hands every key to take, a few at a time, as this member has them at
// one revision. That needs no quorum.
func Export(ctx context.Context, client *clientv3.Client, take func([]*pb.Entry) error) error {
	return list(ctx, client, func(kvs []keyValue, _ int64) error {
		for len(kvs) > 0 {
			var entries []*pb.Entry
			for size := 0; len(kvs) > 0 && len(entries) < copyPage && size < copyBytes; kvs = kvs[1:] {
				entries, size = append(entries, &pb.Entry{Key: kvs[0].key, Value: kvs[0].value}), size+len(kvs[0].key)+len(kvs[0].value)
			}
			if err := take(entries); err != nil {
				return err
			}
		}
		return nil
	})
}

// Export is the function of that name for a running cluster, with compaction held off while there is room.
func (s *Store) Export(ctx context.Context, take func([]*pb.Entry) error) error {
	if err := s.Confirm(ctx); err != nil {
		return err
	}
	pin := func() { s.space.pinned.Store(new(time.Now().Add(exportPatience))) }
	pin()
	err := Export(ctx, s.client, func(entries []*pb.Entry) error {
		defer pin()
		return take(entries)
	})
	if errors.Is(err, ErrFellBehind) {
		return Refusal("the backup was read too slowly, and its revision has been compacted; try again")
	}
	return err
}

// Import fills an empty etcd with the keys that source hands over, as a new
// epoch. Epochs are times, so that restoring one backup twice makes two. It returns the nodes, by name.
func Import(ctx context.Context, client *clientv3.Client, now time.Time, source func(take func([]*pb.Entry) error) error) (map[string]*pb.NodeRecord, error) {
	state := newState()
	commit := func(t *txn) error {
		_, err := client.Txn(ctx).Then(t.ops()...).Commit()
		return errors.Join(t.err, err)
	}
	err := source(func(entries []*pb.Entry) error {
		var t txn
		for _, e := range entries {
			edit, err := decode(keyValue{key: e.Key, value: e.Value})
			switch {
			case err != nil:
				return err
			case !strings.HasPrefix(e.Key, Prefix):
				return fmt.Errorf("the key %q is not Muster's", e.Key)
			case e.Key == clusterKey:
				edit(state, nil)
			case strings.HasPrefix(e.Key, nodeKey("")):
				edit(state, NewDelta())
				fallthrough
			case e.Key != leaderKey:
				t.writes = append(t.writes, write{key: e.Key, value: string(e.Value)})
			}
		}
		return commit(&t)
	})
	if err != nil {
		return nil, err
	} else if state.Cluster == nil {
		return nil, errors.New("it holds no cluster's state")
	}
	nodes := map[string]*pb.NodeRecord{}
	for _, n := range state.Nodes() {
		nodes[n.Name] = n.Record
	}
	var t txn
	t.put(clusterKey, &pb.ClusterRecord{Id: state.Cluster.Id, Epoch: max(state.Cluster.Epoch+1, uint32(now.Unix())), Restoring: true})
	return nodes, commit(&t)
}

// RestoreGrace is how long the nodes of a restored cluster have to find its leader.
const RestoreGrace = 30 * time.Second

// TakeStock is the first thing that the leader of a restored cluster does. It
// does nothing in any other, and goes on where it was cut short. The world has
// moved on from this state, so whatever might have run since is never started.
func (s *Store) TakeStock(self, selfID string, now time.Time) error {
	var cluster *pb.ClusterRecord
	var runs []*Change
	edits := []map[string]NodeEdit{{}}
	s.View(func(state *State) {
		if cluster = proto.CloneOf(state.Cluster); !cluster.Restoring {
			return
		}
		for job := range state.Jobs() {
			runs = append(runs, state.seal(job, now)...)
		}
		for _, n := range state.Nodes() {
			if len(edits[0]) == copyPage {
				edits = append([]map[string]NodeEdit{{}}, edits...)
			}
			edits[0][n.Name] = func(record *pb.NodeRecord) (string, error) { return expectBack(record, now), nil }
		}
	})
	if !cluster.Restoring {
		return nil
	}
	var err error
	for _, c := range runs {
		err = errors.Join(err, s.Commit(c))
	}
	for _, some := range edits {
		err = errors.Join(err, s.EditNodes(now, some))
	}
	if err != nil {
		return err
	}
	return s.update(func(state *State, t *txn) error {
		if n := state.Node(self); n != nil && n.Record.Id != selfID { // this machine takes the name of one that is gone
			state.forgetNode(t, n, Act{Time: now}) // its homes stay, so no slot takes this disk for that one
		}
		cluster.Restoring, cluster.RestoredAt = false, pb.Time(now)
		t.put(clusterKey, cluster)
		state.logCluster(t, Act{Time: now.Add(time.Millisecond)}, "restored on node %s", self)
		return nil
	})
}

func expectBack(record *pb.NodeRecord, now time.Time) (event string) {
	if record.Role != pb.NodeRecord_worker {
		record.Role = pb.NodeRecord_standby
	}
	if record.State == pb.NodeRecord_ready {
		record.AwayUntil, record.Cause = pb.Time(now.Add(RestoreGrace)), "not heard from since the restore"
	}
	return record.Cause
}

// sealWeight bounds each change that seal returns.
const sealWeight = 1000

// seal returns changes, of bounded size, that keep a job's live runs from
// starting anything, and the runs that have ended elsewhere from starting it.
func (s *State) seal(job *Job, now time.Time) (changes []*Change) {
	if job.Spec().After != nil {
		changes = append(changes, s.Change(job.Key, now, ""))
		changes[0].Answer(s.Revision)
	}
	for i, run := range job.LiveRuns() {
		if i == 0 || changes[len(changes)-1].Weight() >= sealWeight {
			changes = append(changes, s.Change(job.Key, now, ""))
		}
		record := proto.CloneOf(run.Run)
		record.Sealed = true
		changes[len(changes)-1].putRun(record, run.Revision)
	}
	return changes
}

// jobSlot names a slot among those of all jobs.
type jobSlot struct {
	job  JobKey
	slot SlotID
}

// Orphaned reports whether an orphan fills the slot on some node.
func (s *State) Orphaned(job JobKey, slot SlotID) bool { return s.orphans[jobSlot{job, slot}] > 0 }

// OrphanedRun reports whether an orphan does the work of some run of the job.
func (s *State) OrphanedRun(job JobKey) bool { return s.Orphaned(job, SlotID{}) }

func (s *State) countOrphans(n *Node, sign int, d *Delta) {
	for _, o := range n.Record.GetOrphans() {
		if p := o.Placed; p != nil {
			at := jobSlot{JobKey{o.Namespace, o.Job}, SlotOf(p)}
			n.Used = n.Used.Plus(int64(sign), UsageOf(p))
			if tally(s.orphans, at, sign); p.Run != "" {
				tally(s.orphans, jobSlot{job: at.job}, sign)
			}
			d.slots(at.job).Add(at.slot)
		}
	}
}
