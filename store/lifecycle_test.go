package store

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"muster/internal/testing/property"
	"muster/pb"
)

// modelJob is all that a person can see of a job's life. A spec is just its count.
type modelJob struct {
	Specs   map[uint32]uint32
	Current uint32
	Stopped bool
	Tags    map[string]uint32
	Stable  []uint32
}

func (j *modelJob) submit(spec uint32) {
	j.Stopped = false
	if j.Specs[j.Current] != spec {
		j.Current++
		j.Specs[j.Current] = spec
	}
}

func (j *modelJob) prune(keep int) {
	numbers := slices.Sorted(maps.Keys(j.Specs))
	for _, n := range numbers[:max(0, len(numbers)-keep)] {
		tagged := slices.Contains(slices.Collect(maps.Values(j.Tags)), n)
		newestStable := len(j.Stable) > 0 && n == slices.Max(j.Stable)
		if !tagged && !newestStable {
			delete(j.Specs, n)
			j.Stable = slices.DeleteFunc(j.Stable, func(stable uint32) bool { return stable == n })
		}
	}
}

// modelOf returns the jobs of a state as the model would have them.
func modelOf(s *State) map[JobKey]*modelJob {
	jobs := map[JobKey]*modelJob{}
	for job := range s.Jobs() {
		j := &modelJob{
			Specs:   map[uint32]uint32{},
			Current: job.Record.Version,
			Stopped: job.Stopped(),
			Tags:    job.Record.Tags,
			Stable:  job.Record.Stable,
		}
		for n, v := range job.Versions {
			j.Specs[n] = v.Spec.Slots()
		}
		jobs[job.Key] = j
	}
	return jobs
}

// Each of these would be mistaken for another by a careless prefix.
var overlapping = []JobKey{
	{"default", "web"}, {"default", "web2"}, {"default", "web/0000000001"},
	{"default", "web%2F0000000001"}, {"default", "we"}, {"default2", "web"},
}

// randomStep does one random thing to the change and to the model, and says whether the model refuses it.
func randomStep(t *rapid.T, c *Change, jobs map[JobKey]*modelJob) (refused bool, err error) {
	j := jobs[c.Key]
	action := rapid.SampledFrom(strings.Fields("submit submit submit stop start revert tag stable purge")).Draw(t, "action")
	if j == nil || action == "submit" {
		spec := rapid.Uint32Range(1, 4).Draw(t, "spec")
		if j == nil {
			jobs[c.Key] = &modelJob{Specs: map[uint32]uint32{0: spec}, Tags: map[string]uint32{}}
		}
		jobs[c.Key].submit(spec)
		_, err = c.Submit("id", specOf(c.Key, spec), nil)
		return false, err
	}
	switch action {
	case "stop":
		j.Stopped = true
		_, err = c.StopJob()
	case "start":
		j.Stopped = false
		_, err = c.Start()
	case "purge":
		delete(jobs, c.Key)
		_, err = c.PurgeJob(false)
	default:
		return randomVersionStep(t, c, j, action)
	}
	return false, err
}

func randomVersionStep(t *rapid.T, c *Change, j *modelJob, action string) (refused bool, err error) {
	n := rapid.Uint32Range(0, j.Current+1).Draw(t, "version")
	spec, kept := j.Specs[n]
	v, err := c.job.FindVersion(fmt.Sprint(n))
	switch {
	case !kept || err != nil:
		return !kept, err
	case action == "revert":
		refused = n == j.Current
		if !refused {
			j.submit(spec)
		}
		_, err = c.Revert(v)
	case action == "tag":
		tag := rapid.SampledFrom([]string{"good", "better"}).Draw(t, "tag")
		j.Tags[tag] = n
		_, err = c.Tag(n, tag)
	default:
		j.Stable = slices.Compact(slices.Sorted(slices.Values(append(j.Stable, n))))
		c.MarkStable(n, true)
	}
	return refused, err
}

func TestAnyLifeOfJobsWithOverlappingNamesAgreesWithAModel(t *testing.T) {
	const keep = 2
	property.Check(t, func(t *rapid.T) {
		m, jobs, now := NewMemory(), map[JobKey]*modelJob{}, time.Unix(1e9, 0)
		for range rapid.IntRange(20, 150).Draw(t, "steps") {
			c := m.Change(rapid.SampledFrom(overlapping).Draw(t, "job"), now, "tester")
			refused, err := randomStep(t, c, jobs)
			_, isRefusal := errors.AsType[Refusal](err)
			wroteAnyway := refused && c.KeyCount() > 0
			if isRefusal != refused || wroteAnyway {
				t.Fatalf("got %v and %d writes, where the model refuses: %t", err, c.KeyCount(), refused)
			}
			err = m.Commit(c)
			if jobs[c.Key] != nil {
				jobs[c.Key].prune(keep)
				c = m.Change(c.Key, now, "")
				c.PruneVersions(keep, math.MaxInt, nil)
				err = errors.Join(err, m.Commit(c))
			}
			if diff := cmp.Diff(jobs, modelOf(m.State), cmpopts.EquateEmpty()); diff != "" || err != nil {
				t.Fatalf("%v (-model +store):\n%s", err, diff)
			}
		}
		for key := range jobs {
			if err := m.Commit(&Change{Key: key, Purge: true, revision: m.Job(key).revision}); err != nil {
				t.Fatal(err)
			}
		}
		isAudit := func(key string) bool { return strings.HasPrefix(key, jobAuditKind.prefix()) }
		if left := slices.DeleteFunc(m.Keys(), isAudit); len(left) > 0 {
			t.Fatalf("with every job purged, there is still %q", left)
		}
	})
}

func TestARepeatedRequestTakesEffectOnce(t *testing.T) {
	m := NewMemory()
	for _, step := range []struct {
		request     string
		count, want uint32
	}{{"first", 1, 0}, {"second", 2, 1}, {"first", 1, 0}, {"third", 1, 2}} {
		c := m.Change(web, time.Now(), "tester")
		receipt, err := c.ApplyOnce(step.request, func() (pb.Receipt_Effect, error) {
			return c.Submit("id", specOf(web, step.count), nil)
		})
		err = errors.Join(err, m.Commit(c))
		if err != nil || receipt.Version != step.want {
			t.Errorf("request %s gave %v and %v, want version %d", step.request, receipt, err, step.want)
		}
	}
}
