package reconciler

import (
	"hash/fnv"
	"time"

	"muster/pb"
	"muster/store"
)

// This file applies a group's reschedule block: whether and when a slot gets another alloc
// after one has failed.

// recordFailure returns the record of a service's slot with the failure of its last alloc counted,
// and writes it if that is new.
func (d *slotDiffer) recordFailure() *pb.SlotRecord {
	last := d.slot.Last()
	if d.slot.Record.GetAttempt() == last.Placed.Attempt {
		return d.slot.Record
	}

	record := countFailure(d.group.spec().Reschedule, d.slot.Record, d.inputs.change, last, d.now)
	d.setRecord(record)
	return record
}

// mayRetry reports whether the record of a service's slot allows another attempt now. One from an
// earlier change has lapsed, and does.
func (d *slotDiffer) mayRetry(record *pb.SlotRecord) bool {
	if record.Change != d.inputs.change {
		return true
	}
	return record.RetryAt != nil && !d.backsOff(record)
}

// backsOff reports whether the slot's next attempt is still to come.
func (d *slotDiffer) backsOff(record *pb.SlotRecord) bool {
	retryAt := record.RetryAt.AsTime()
	delay := backoff(d.group.spec().Reschedule, record.Failures)
	maxJitter := delay / 10
	return stillToCome(retryAt, d.now, delay+maxJitter) && !d.hasCome(retryAt)
}

// countFailure returns a slot's record after one more failure, with the time
// of the next attempt if the policy allows one. old may be nil.
func countFailure(policy *pb.Reschedule, old *pb.SlotRecord, change uint32, failed *store.Alloc, now time.Time) *pb.SlotRecord {
	if old.GetChange() != change {
		old = nil // It has lapsed.
	}
	record := &pb.SlotRecord{
		Change:   change,
		Attempt:  failed.Placed.Attempt,
		Node:     failed.Placed.Node,
		Cause:    failed.Cause(),
		Failures: old.GetFailures() + 1,
	}

	// A service's alloc that outlived the longest delay was no part of a crash loop.
	lifetime := now.Sub(failed.Placed.Time.AsTime())
	if failed.Placed.Run == "" && lifetime > max(policy.MaxDelay.AsDuration(), time.Minute) {
		record.Failures = 1
	}

	if !policy.Unlimited {
		for _, at := range old.GetRecent() {
			if now.Sub(at.AsTime()) < policy.Interval.AsDuration() {
				record.Recent = append(record.Recent, at)
			}
		}
		if len(record.Recent) >= int(policy.Attempts) {
			return record
		}
		record.Recent = append(record.Recent, pb.Time(now))
	}

	record.RetryAt = pb.Time(now.Add(addJitter(backoff(policy, record.Failures), failed.ID)))
	return record
}

// backoff returns the delay after that many failures in a row.
func backoff(policy *pb.Reschedule, failures uint32) time.Duration {
	delay := policy.Delay.AsDuration()
	if policy.DelayFunction == pb.Reschedule_constant {
		return delay
	}

	maxDelay := policy.MaxDelay.AsDuration()
	var previous time.Duration
	for n := uint32(1); n < failures && delay < maxDelay; n++ {
		if policy.DelayFunction == pb.Reschedule_fibonacci {
			previous, delay = delay, previous+delay
		} else {
			delay *= 2
		}
	}
	return min(delay, maxDelay)
}

// addJitter adds up to a tenth to a delay, so that slots which failed together do not
// retry together. The alloc's id is random enough for that, and keeps the result repeatable.
func addJitter(delay time.Duration, allocID string) time.Duration {
	h := fnv.New32a()
	h.Write([]byte(allocID))
	return delay + delay/10_000*time.Duration(h.Sum32()%1000)
}
