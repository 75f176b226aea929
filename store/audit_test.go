package store

import (
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
)

func auditCount(histories []*History) (n int) {
	for _, h := range histories {
		n += len(h.Events)
	}
	return n
}

func TestAnAuditEventGivesWayOnlyToItsOwnTrailOrToAge(t *testing.T) {
	m := NewMemory()
	began := time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
	noisy, quiet := JobKey{Namespace: "a", Name: "noisy"}, JobKey{Namespace: "b", Name: "quiet"}
	write := func(build func(*txn)) {
		var t2 txn
		build(&t2)
		expect.NoError(t, m.commit(&t2))
	}
	add := func(job JobKey, class AuditClass, at time.Time, n int) {
		write(func(t *txn) {
			for range n {
				act := Act{Attribution: Attribution{Time: at, By: "ann"}, Class: class}
				if job == quiet {
					act.Detail = strings.Repeat("é", maxAuditText)
				}
				m.audit(t, JobSubject(job), act)
			}
		})
	}
	prune := func(now time.Time) {
		for pruned := maxAuditPruned; pruned == maxAuditPruned; {
			write(func(t *txn) { pruned = m.pruneAudit(t, now) })
		}
	}

	add(quiet, AuditTriggers, began, 1)
	add(noisy, AuditChanges, began, 1)
	for range 5 {
		add(noisy, AuditTriggers, began.Add(time.Hour), AuditCapacity/5+1)
	}
	prune(began.Add(AuditRetention - time.Second))
	if a, b := auditCount(m.JobHistories(noisy)), auditCount(m.JobHistories(quiet)); a != AuditCapacity+1 || b != 1 {
		t.Errorf("the jobs have %d and %d events", a, b)
	}
	if a, b := m.AuditLoss("a"), m.AuditLoss("b"); !a.Through.Equal(began.Add(time.Hour)) || !b.Through.IsZero() {
		t.Errorf("the losses are %v and %v", a, b)
	}
	if detail := m.JobHistories(quiet)[0].Events[0].Detail; len(detail) > maxAuditText || !strings.HasSuffix(detail, "é…") {
		t.Errorf("the detail is %q", detail)
	}

	prune(began.Add(AuditRetention + time.Minute))
	if a, b := auditCount(m.JobHistories(noisy)), auditCount(m.JobHistories(quiet)); a != AuditCapacity || b != 0 {
		t.Errorf("after 30 days, the jobs have %d and %d events", a, b)
	}
	if m.AuditLoss("b").Through.IsZero() {
		t.Error("the loss is not on record")
	}
}
