package store

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file holds the rules for a token that is kept to a namespace.
//
// Such a token may ask a job for work only if the job keeps within what its namespace is allowed. From the
// first time that one does, the job is confined, whoever changes it later. Its new allocs then evict nothing
// of other namespaces, its exec tasks are not shown the host's files, and its services yield their names to others.

// Denial is the error of a request that its namespace has not been allowed. Its text names the command that would allow it.
type Denial string

func (d Denial) Error() string { return string(d) }

// excess is what some groups need beyond what their namespace is allowed.
type excess struct {
	namespace string
	allowed   *pb.NamespaceRecord

	settings []string // as people read them
	allow    []string
	volumes  []string
	priority uint32 // zero if it is within the limit
}

func (s *State) newExcess(namespace string) *excess {
	return &excess{namespace: namespace, allowed: s.Namespace(namespace)}
}

func (s *State) excessOf(spec *pb.JobSpec) *excess {
	e := s.newExcess(spec.Namespace)
	for _, group := range spec.Groups {
		e.addGroup(group)
	}
	if spec.Priority > e.allowed.PriorityLimit() {
		e.priority = spec.Priority
		e.settings = append(e.settings, fmt.Sprintf("the priority %d", spec.Priority))
	}
	return e
}

// nodeReference matches a ${name}, which a pattern of volumes covers with a star.
var nodeReference = regexp.MustCompile(`\$\{[^}]*\}`)

func (e *excess) addGroup(group *pb.Group) {
	reach := group.Reach()
	for _, need := range reach.Allowances {
		e.addAllowance(need.Allow, need.Setting)
	}
	for _, volume := range reach.Volumes {
		if !e.allowed.AllowsVolume(volume) {
			e.settings = appendNew(e.settings, "the volume "+volume)
			e.volumes = appendNew(e.volumes, nodeReference.ReplaceAllString(volume, "*"))
		}
	}
}

func (e *excess) addAllowance(allow, setting string) {
	if !e.allowed.Allows(allow) {
		e.settings = appendNew(e.settings, setting)
		e.allow = appendNew(e.allow, allow)
	}
}

func (e *excess) isEmpty() bool { return len(e.settings) == 0 }

// denial returns nil if nothing is in excess. subject is what has the settings, and otherCure may be empty.
func (e *excess) denial(subject, otherCure string) error {
	if e.isEmpty() {
		return nil
	}

	// A list replaces the namespace's own, so it has what is allowed already too.
	command := []string{"muster namespace set", pb.ShellWord(e.namespace)}
	if len(e.allow) > 0 {
		command = append(command, "allow="+strings.Join(slices.Concat(e.allowed.GetAllow(), e.allow), ","))
	}
	if len(e.volumes) > 0 {
		command = append(command, "volumes="+pb.ShellWord(strings.Join(slices.Concat(e.allowed.GetVolumes(), e.volumes), ",")))
	}
	if e.priority > 0 {
		command = append(command, fmt.Sprintf("max_priority=%d", e.priority))
	}
	if otherCure != "" {
		otherCure += ", or "
	}
	return Denial(fmt.Sprintf("%s has %s, which a token of the namespace %s may not use; %san admin can allow that with `%s`",
		subject, strings.Join(e.settings, " and "), e.namespace, otherCure, strings.Join(command, " ")))
}

// CheckAllowed returns a Denial unless a token of the spec's namespace may ask for that work.
func (s *State) CheckAllowed(spec *pb.JobSpec) error {
	return s.excessOf(spec).denial("job "+spec.Name, "")
}

// CheckMayEnter returns a Denial unless a token of the alloc's namespace may run a command in it.
func (s *State) CheckMayEnter(a *Alloc) error {
	e := s.newExcess(a.Job.Key.Namespace)
	e.addGroup(a.Group())

	subject := fmt.Sprintf("alloc %.8s", a.ID)
	if e.isEmpty() && a.seesHostFiles() {
		return s.denySight(a.Job, subject)
	}
	return e.denial(subject, "")
}

func (a *Alloc) seesHostFiles() bool { return a.Group().SeesHostFiles() && !a.Placed.Confined }

// denySight returns a Denial, unless the job's namespace may see the host's files.
func (s *State) denySight(job *Job, subject string) error {
	e := s.newExcess(job.Key.Namespace)
	e.addAllowance(pb.AllowHostPaths, "sight of the host's files")
	cure := "replace it with `muster restart " + pb.ShellWord(job.Key.Name) + "`"
	if job.Spec().Batch() {
		cure = "confine the job by a `muster run` or `muster trigger` with this token"
	}
	return e.denial(subject, cure)
}

// liveAllocWhere returns one of a job's live allocs of which a test holds, or nil.
func (j *Job) liveAllocWhere(holds func(*Alloc) bool) *Alloc {
	for _, slot := range j.Slots {
		for _, a := range slot.Allocs {
			if !a.Ended() && holds(a) {
				return a
			}
		}
	}
	return nil
}

// checkScriptChecks keeps a new version from bringing a command to an alloc that sees the host's files. Checks change in place.
func (c *Change) checkScriptChecks() error {
	if c.job == nil || c.Version == nil || !slices.ContainsFunc(c.Version.Spec.Groups, func(g *pb.Group) bool { return len(scriptsOf(g)) > 0 }) {
		return nil
	}
	a := c.job.liveAllocWhere(func(a *Alloc) bool {
		if !a.seesHostFiles() {
			return false
		}
		had := scriptsOf(a.Group())
		isNew := func(script *pb.Check) bool {
			return !slices.ContainsFunc(had, func(old *pb.Check) bool { return proto.Equal(old, script) })
		}
		return slices.ContainsFunc(scriptsOf(c.Version.Spec.Group(a.Placed.Group)), isNew)
	})
	if a == nil {
		return nil
	}
	return c.state.denySight(c.job, fmt.Sprintf("alloc %.8s, which would run the new script check,", a.ID))
}

func scriptsOf(g *pb.Group) []*pb.Check {
	if g == nil {
		return nil
	}
	return slices.DeleteFunc(g.Checks(), func(c *pb.Check) bool { return c.Command == "" })
}

// CheckMayFeed returns a Denial if a variable with those readers could be read by the templates
// of a job that a token of its namespace may not run. What a template renders may well be code.
func (s *State) CheckMayFeed(key VariableKey, readers []string) error {
	v := &Variable{Key: key, VariableRecord: &pb.VariableRecord{Readers: readers}}
	for job := range s.JobsFrom(key.Namespace, JobKey{}) {
		if !v.ReadableBy(job.Key) {
			continue
		}
		subject := "job " + job.Key.Name + ", which can read this variable,"
		for n, version := range job.Versions {
			mayRun := job.liveVersions[n] > 0 || n == job.Record.Version
			if !mayRun || !hasTemplates(version.Spec) {
				continue
			}
			if err := s.excessOf(version.Spec).denial(subject, ""); err != nil {
				return err
			}
		}

		willSee := !job.Record.Confined && hasTemplates(job.Spec()) && slices.ContainsFunc(job.Spec().Groups, (*pb.Group).SeesHostFiles)
		sees := func(a *Alloc) bool { return a.seesHostFiles() && groupHasTemplates(a.Group()) }
		if willSee || job.liveAllocWhere(sees) != nil {
			if err := s.denySight(job, subject); err != nil {
				return err
			}
		}
	}
	return nil
}

func hasTemplates(spec *pb.JobSpec) bool { return slices.ContainsFunc(spec.Groups, groupHasTemplates) }

func groupHasTemplates(g *pb.Group) bool {
	return slices.ContainsFunc(g.GetTasks(), func(t *pb.Task) bool { return len(t.Templates) > 0 })
}

// Confine completes a change that a token of the job's namespace has made, and that had that effect.
// If the change asks for work, it checks that work and confines the job. After a Denial the change must not be committed.
func (c *Change) Confine(effect pb.Receipt_Effect) error {
	switch effect {
	case pb.Receipt_tagged:
		return c.checkStableMarks()
	case pb.Receipt_stopped, pb.Receipt_paused, pb.Receipt_cancelled, pb.Receipt_alloc_stopped, pb.Receipt_purged, pb.Receipt_unchanged:
		return nil
	}

	if err := c.state.CheckAllowed(c.spec()); err != nil {
		return err
	}
	if err := c.checkScriptChecks(); err != nil {
		return err
	}
	if err := c.confineOlderVersions(); err != nil {
		return err
	}
	c.markConfined()
	return nil
}

func (c *Change) markConfined() {
	if !c.record().Confined {
		c.editRecord().Confined = true
		c.Record.ConfinedSince = pb.Time(c.now)
	}
}

// checkStableMarks keeps a token from choosing, by a stable mark, a version to roll back to that it could not revert to.
func (c *Change) checkStableMarks() error {
	stable := c.record().Stable
	if len(stable) == 0 || slices.Equal(stable, c.job.Record.Stable) {
		return nil
	}
	target := c.job.Versions[slices.Max(stable)]
	return c.state.excessOf(target.Spec).denial(fmt.Sprintf("version %d, which a failed deployment would go back to,", target.Version), "")
}

// confineOlderVersions deals with the versions that a failed rollout falls back on, if the namespace is not allowed
// them. What runs may go on, so that a team can replace such a version. But it is not started again, nor scaled up.
func (c *Change) confineOlderVersions() error {
	if c.job == nil || c.Version == nil {
		return nil
	}
	if c.job.Stopped() {
		record := c.editRecord()
		record.Stable = slices.DeleteFunc(record.Stable, func(n uint32) bool { return !c.state.excessOf(c.job.Versions[n].Spec).isEmpty() })
		return nil
	}

	for _, n := range sortedKeys(c.job.liveVersions) {
		running := c.job.Versions[n].GetSpec()
		grows := func(g *pb.Group) bool { return g.Count < c.spec().Group(g.Name).GetCount() }
		if running.Batch() || !slices.ContainsFunc(running.GetGroups(), grows) {
			continue
		}
		subject := fmt.Sprintf("version %d, which the added slots might be given,", n)
		if err := c.state.excessOf(running).denial(subject, "raise the count once that is replaced"); err != nil {
			return err
		}
	}
	return nil
}

// noteServiceNames records when the job began to use each name that a new version has and the last did not.
func (c *Change) noteServiceNames(spec *pb.JobSpec) {
	var had []string
	if c.job != nil {
		had = c.job.Spec().ClaimedNames()
	}
	before := c.Record.ServicesSince
	c.Record.ServicesSince = nil
	for _, name := range spec.ClaimedNames() {
		since := before[name]
		if !slices.Contains(had, name) {
			since = pb.Time(c.now)
		}
		if since != nil {
			c.Record.ServicesSince = withEntry(c.Record.ServicesSince, name, since)
		}
	}
}
