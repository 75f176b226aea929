package store

import (
	"cmp"
	"iter"
	"strings"

	"muster/pb"
)

// This file holds the State's jobs, and applies the records that a job has one or a few of.

// Job returns the job with that key, or nil.
func (s *State) Job(key JobKey) *Job {
	if j := s.jobs[key]; j != nil && j.exists() {
		return j
	}
	return nil
}

// HasJob reports whether the job with that id is there. One that was purged and submitted again has another id.
func (s *State) HasJob(key JobKey, id string) bool {
	j := s.Job(key)
	return j != nil && j.Record.Id == id
}

// Jobs returns a snapshot of every job, in order of key.
func (s *State) Jobs() iter.Seq[*Job] { return s.jobsByKey.all() }

// JobsFrom returns a snapshot, in order of key, of the jobs whose key is not
// before first. They are those of one namespace, or with "" those of all.
func (s *State) JobsFrom(namespace string, first JobKey) iter.Seq[*Job] {
	if first.Namespace < namespace {
		first = JobKey{Namespace: namespace}
	}
	jobs := s.jobsByKey.from(&Job{Key: first})
	if namespace == "" {
		return jobs
	}
	return func(yield func(*Job) bool) {
		for j := range jobs {
			if j.Key.Namespace != namespace || !yield(j) {
				return
			}
		}
	}
}

// JobCount returns how many jobs a namespace has, or with "" how many there are in all.
func (s *State) JobCount(namespace string) int {
	if namespace == "" {
		return s.jobsByKey.len()
	}
	return s.jobsInNamespace[namespace]
}

// JobsNamed returns the jobs that have that name, in order of namespace.
func (s *State) JobsNamed(name string) []*Job {
	return s.jobsByName.collect(&Job{Key: JobKey{Name: name}}, func(j *Job) bool { return j.Key.Name == name })
}

func compareJobKeys(a, b *Job) int { return a.Key.Compare(b.Key) }

func compareJobNames(a, b *Job) int {
	return cmp.Or(strings.Compare(a.Key.Name, b.Key.Name), strings.Compare(a.Key.Namespace, b.Key.Namespace))
}

// jobEntry returns the entry of a job, which it makes if there is none. The caller ends with jobChanged.
func (s *State) jobEntry(key JobKey) *Job {
	j := s.jobs[key]
	if j == nil {
		j = newJob(key)
		s.jobs[key] = j
	}
	return j
}

// jobChanged marks a job as changed, and drops its entry if its last key has gone.
func (s *State) jobChanged(j *Job, d *Delta) {
	s.nextGeneration(j)
	d.markJob(j.Key)
	if j.Record != nil || j.Deployment != nil || j.Schedule != nil || j.health != nil {
		return
	}
	if len(j.Versions)+len(j.Slots)+len(j.Events)+len(j.Notices)+len(j.runsByName) == 0 {
		delete(s.jobs, j.Key)
	}
}

func (s *State) nextGeneration(j *Job) {
	s.generation++
	j.Generation = s.generation
}

func (s *State) setJobRecord(key *keyParts, record *pb.JobRecord, revision int64, d *Delta) {
	j := s.jobEntry(key.job)
	existed, oldAfter := j.exists(), j.after()
	j.Record = record
	j.revision = revision

	switch {
	case j.exists() && !existed:
		s.countJob(j, +1)
	case !j.exists() && existed:
		s.countJob(j, -1)
	}
	s.indexFollower(j.Key, oldAfter, j.after())
	s.jobChanged(j, d)
}

func (s *State) countJob(j *Job, sign int) {
	s.jobsByKey.set(j, sign > 0)
	s.jobsByName.set(j, sign > 0)
	addCount(s.jobsInNamespace, j.Key.Namespace, sign)
}

func (s *State) setVersion(key *keyParts, record *pb.Version, _ int64, d *Delta) {
	j := s.jobEntry(key.job)
	oldAfter := j.after()
	old := j.Versions[key.version]
	setOrDelete(j.Versions, key.version, record)
	s.indexHosts(j, old, record)
	s.indexClusterPorts(j, record)
	s.indexFollower(j.Key, oldAfter, j.after())

	// Whether an alloc is ailing depends on its spec, which comes after it while the mirror is loaded.
	if j.liveVersions[key.version] > 0 {
		for _, slot := range j.Slots {
			j.classifySlot(slot)
		}
	}
	s.jobChanged(j, d)
}

func (s *State) setDeployment(key *keyParts, record *pb.Deployment, _ int64, d *Delta) {
	j := s.jobEntry(key.job)
	j.Deployment = record
	s.jobChanged(j, d)
}

func (s *State) setSchedule(key *keyParts, record *pb.ScheduleRecord, revision int64, d *Delta) {
	j := s.jobEntry(key.job)
	j.Schedule = record
	j.scheduleRevision = revision
	s.jobChanged(j, d)
}

func (s *State) setNotice(key *keyParts, record *pb.Notice, _ int64, d *Delta) {
	j := s.jobEntry(key.job)
	j.Notices = withEntry(j.Notices, key.id, record)
	s.jobChanged(j, d)
}
