package store

import (
	"time"

	"muster/pb"
)

// This file holds the records of the problems that have been told of. With them
// a new leader tells of none a second time, and does tell of their end.

// ToldProblems returns those of the job's problems that have been told of, and whose end has not.
func (j *Job) ToldProblems() []*pb.Problem {
	// An older build that purges a job leaves its record behind.
	if j.health.GetJobId() != j.Record.Id {
		return nil
	}
	return j.health.Problems
}

// ToldProblems is the same for the nodes and the cluster.
func (s *State) ToldProblems() []*pb.Problem { return s.health.GetProblems() }

// SetToldProblems has the change replace the job's ToldProblems.
func (c *Change) SetToldProblems(problems []*pb.Problem) {
	c.health = &pb.HealthRecord{JobId: c.record().Id, Problems: problems}
}

// TellClusterHealth replaces the cluster's ToldProblems. With that it logs the events, and queues the webhook, if there is one.
func (s *Store) TellClusterHealth(now time.Time, problems []*pb.Problem, events []string, body *pb.Notification) error {
	return s.update(s.ctx, func(state *State, t *txn) error {
		t.putHealth(clusterHealthKind.key(keyParts{}), &pb.HealthRecord{Problems: problems})
		for _, event := range events {
			state.logCluster(t, Attribution{Time: now}, "%s", event)
		}

		hook := state.clusterWebhook()
		switch {
		case hook == nil || !hook.On.Covers(pb.Outcome_failure):
		case len(state.Notices) >= maxNotices:
			state.logCluster(t, Attribution{Time: now}, droppedNotice, maxNotices)
		default:
			notice := newNotice(hook, body, digest(state.Cluster.Id, now.Format(time.RFC3339Nano)), now)
			t.put(clusterNoticeKind.key(keyParts{id: notice.Body.Id}), notice)
		}
		return nil
	})
}

func (t *txn) putHealth(key string, record *pb.HealthRecord) {
	if len(record.Problems) == 0 {
		t.delete(key)
	} else {
		t.put(key, record)
	}
}

func (s *State) setJobHealth(key *keyParts, record *pb.HealthRecord, _ int64, d *Delta) {
	j := s.jobEntry(key.job)
	j.health = record
	s.jobChanged(j, d)
}

func (s *State) setClusterHealth(_ *keyParts, record *pb.HealthRecord, _ int64, _ *Delta) {
	s.health = record
}
