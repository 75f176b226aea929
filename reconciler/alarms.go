package reconciler

import (
	"cmp"
	"time"

	"muster/store"
)

// alarm asks for a job to get a pass at a time.
type alarm struct {
	at  time.Time
	job store.JobKey
	// slot is to be diffed again first. It is zero in the job's own alarm.
	slot store.SlotID
}

// Compare puts the earlier alarm first.
func (a alarm) Compare(b alarm) int {
	return cmp.Or(a.at.Compare(b.at), compareJobKeys(a.job, b.job), a.slot.Compare(b.slot))
}

// alarms holds the times at which something changes with no write to the store,
// such as the end of a backoff.
//
// Each job has at most one alarm of its own, which each of its passes replaces.
// A slot's alarms are never cancelled: one that is no longer needed only costs a diff.
type alarms struct {
	byTime orderedSet[alarm]
	ofJob  map[store.JobKey]time.Time
}

func newAlarms() alarms { return alarms{ofJob: map[store.JobKey]time.Time{}} }

func (s *alarms) addForSlot(job store.JobKey, slot store.SlotID, at time.Time) {
	s.byTime.add(alarm{at: at, job: job, slot: slot})
}

// setForJob replaces the job's own alarm. The zero time only clears it.
func (s *alarms) setForJob(job store.JobKey, at time.Time) {
	old, wasSet := s.ofJob[job]
	if old.Equal(at) {
		return
	}

	if wasSet {
		s.byTime.remove(alarm{at: old, job: job})
		delete(s.ofJob, job)
	}
	if !at.IsZero() {
		s.byTime.add(alarm{at: at, job: job})
		s.ofJob[job] = at
	}
}

// next returns the time of the first alarm, or false if there is none.
func (s *alarms) next() (time.Time, bool) {
	first, ok := s.byTime.first()
	return first.at, ok
}

// popDue removes and returns the first alarm, or returns false if none is due.
func (s *alarms) popDue(now time.Time) (alarm, bool) {
	first, ok := s.byTime.first()
	if !ok || first.at.After(now) {
		return alarm{}, false
	}

	s.byTime.remove(first)
	if first.slot == (store.SlotID{}) {
		delete(s.ofJob, first.job)
	}
	return first, true
}
