package store

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file holds the rules of a job's life. Each method adds one act to a
// Change and says what effect it has, or refuses and adds nothing.

const (
	keepTransitions = 20
	keepReceipts    = 8
	// maxTags bounds a job's tags, and so the versions that they keep.
	maxTags = 100
)

// Refusal is a request that makes no sense for the job as it is. Its text says why.
type Refusal string

func (r Refusal) Error() string { return string(r) }

func refuse(format string, args ...any) (pb.Receipt_Effect, error) {
	return pb.Receipt_no_effect, Refusal(fmt.Sprintf(format, args...))
}

// Once runs act unless the request with that id has already taken effect, and
// returns its receipt either way.
func (c *Change) Once(request string, act func() (pb.Receipt_Effect, error)) (*pb.Receipt, error) {
	var before *pb.JobRecord
	if c.job != nil {
		before = c.job.Record
	}
	for _, receipt := range before.GetReceipts() {
		if receipt.Request == request {
			return receipt, nil
		}
	}
	effect, err := act()
	if err != nil {
		return nil, err
	}
	after := cmp.Or(c.Record, before)
	receipt := &pb.Receipt{Request: request, Effect: effect, Version: after.GetVersion(), Change: after.GetChange(), Run: c.about}
	receipt.WithinRollout = c.Version != nil && after.ScaledFrom != nil
	if c.Record != nil && request != "" {
		c.Record.Receipts = newest(append(c.Record.Receipts, receipt), keepReceipts)
	}
	return receipt, nil
}

// Submit makes spec the job's current version and starts the job. An unchanged
// spec makes no version. id is for the job, if it is new.
func (c *Change) Submit(id string, spec *pb.JobSpec, source *pb.Source) (pb.Receipt_Effect, error) {
	if err := c.checkChain(spec); err != nil {
		return pb.Receipt_no_effect, err
	}
	if c.job == nil {
		c.Record = &pb.JobRecord{Id: id, Change: 1}
		c.Version = &pb.Version{Time: pb.Time(c.now), By: c.by, Spec: spec, Source: source}
		c.countFromNow(spec)
		c.Log(pb.Event_job, "version 0 submitted")
		return pb.Receipt_new_version, nil
	}
	if was := c.job.Spec(); was.Type != spec.Type {
		return refuse("job %s is a %s job and cannot become a %s job; give the new one another name, or remove this one with `muster stop --purge %[1]s`",
			c.Key.Name, was.Type, spec.Type)
	} else if proto.Equal(was, spec) {
		return c.Start()
	}
	c.addVersion(spec, source, "")
	c.start()
	return pb.Receipt_new_version, nil
}

// ExpectVersion refuses unless the job's current version is n.
func (c *Change) ExpectVersion(n uint32) error {
	if c.job == nil {
		return Refusal(fmt.Sprintf("job %s does not exist, so it is not at version %d; leave out --if-version to create it", c.Key.Name, n))
	}
	if v := c.job.Current(); v.Version != n {
		return Refusal(fmt.Sprintf("job %s is at version %d (by %s), not %d; see what changed with `muster history --diff %[1]s`",
			c.Key.Name, v.Version, v.Author(), n))
	}
	return nil
}

// Scale makes a version with another count for one group. A stopped job stays so.
// During a rollout, or after one that failed, it begins no new change, and so
// leaves the rollout's canaries, promotion and failure as they are.
func (c *Change) Scale(group string, count uint32) (pb.Receipt_Effect, error) {
	current := c.job.Current()
	spec := proto.CloneOf(current.Spec)
	if spec.PerNode() {
		return refuse("job %s is a %s job: it runs once on each node and has no count to scale", c.Key.Name, spec.Type)
	}
	if group == "" && len(spec.Groups) == 1 {
		group = spec.Groups[0].Name
	}
	g := spec.Group(group)
	if g == nil {
		var names []string
		for _, g := range spec.Groups {
			names = append(names, g.Name)
		}
		if group != "" {
			return refuse("job %s has no group %q; name one of its groups: %s", c.Key.Name, group, strings.Join(names, ", "))
		}
		return refuse("name one of the groups of job %s: %s", c.Key.Name, strings.Join(names, ", "))
	}
	if g.Count == count {
		return pb.Receipt_unchanged, nil
	}
	note := fmt.Sprintf("scaled %s from %d to %d", group, g.Count, count)
	g.Count = count
	if !c.job.rollingOut() {
		c.addVersion(spec, current.Source, note)
		return pb.Receipt_new_version, nil
	}
	record := c.record()
	record.ScaledFrom = new(c.job.BaseVersion())
	if !slices.Contains(record.ScaledGroups, group) {
		record.ScaledGroups = append(record.ScaledGroups, group)
	}
	c.putVersion(spec, current.Source, note)
	return pb.Receipt_new_version, nil
}

// Revert makes a new version from an old one's spec, and starts the job.
func (c *Change) Revert(to *pb.Version) (pb.Receipt_Effect, error) {
	if current := c.job.Current(); to.Version == current.Version {
		return refuse("version %d is the current version of job %s, so there is nothing to revert; `muster history %[2]s` lists the others",
			to.Version, c.Key.Name)
	} else if proto.Equal(to.Spec, current.Spec) {
		return c.Start()
	}
	if err := c.checkChain(to.Spec); err != nil {
		return pb.Receipt_no_effect, err
	}
	c.addVersion(to.Spec, to.Source, fmt.Sprintf("reverted to version %d", to.Version))
	c.start()
	return pb.Receipt_new_version, nil
}

// RollBack is Revert on the cluster's own account. With no one to promote them,
// it has no canaries. Groups that were scaled during the rollout keep their counts.
// It reports false, and does nothing, if that leaves nothing to undo.
func (c *Change) RollBack(to *pb.Version) bool {
	spec := proto.CloneOf(to.Spec)
	for _, g := range spec.Groups {
		if slices.Contains(c.job.Record.ScaledGroups, g.Name) {
			g.Count = c.job.Spec().Group(g.Name).GetCount()
		}
	}
	if proto.Equal(spec, c.job.Spec()) {
		return false
	}
	c.addVersion(spec, to.Source, fmt.Sprintf("rolled back to version %d", to.Version))
	c.Record.Promoted = c.Record.Change
	return true
}

// RetryRollout begins a new deployment of the current version, if that would otherwise stay failed.
func (c *Change) RetryRollout() {
	if c.job == nil || c.Record != nil && c.Record.Change != c.job.Record.Change {
		return
	}
	if d := c.job.Deployment; d.GetChange() == c.job.Record.Change && d.State == pb.Deployment_failed {
		c.beginChange()
	}
}

// beginChange makes a change that asks for work, which gets a deployment of its own.
func (c *Change) beginChange() *pb.JobRecord {
	record := c.record()
	record.Change++
	record.ScaledFrom = nil
	return record
}

// addVersion begins a change with a new version.
func (c *Change) addVersion(spec *pb.JobSpec, source *pb.Source, note string) {
	c.beginChange().ScaledGroups = nil
	c.putVersion(spec, source, note)
}

func (c *Change) putVersion(spec *pb.JobSpec, source *pb.Source, note string) {
	record := c.record()
	record.Version++
	c.Version = &pb.Version{Version: record.Version, Time: pb.Time(c.now), By: c.by, Note: note, Spec: spec, Source: source}
	if !sameDueTimes(c.job.Spec(), spec) {
		c.countFromNow(spec)
	}
	if note == "" {
		c.Log(pb.Event_job, "version %d submitted", record.Version)
	} else {
		c.Log(pb.Event_job, "version %d: %s", record.Version, note)
	}
}

// Start brings a stopped job back.
func (c *Change) Start() (pb.Receipt_Effect, error) {
	if !c.job.Stopped() {
		return pb.Receipt_unchanged, nil
	}
	c.beginChange()
	c.start()
	return pb.Receipt_started, nil
}

func (c *Change) start() {
	if c.job.Stopped() {
		c.record().Stopped = false
		c.countFromNow(c.spec())
		c.transition(pb.Transition_start, "started")
	}
}

// StopJob ends the job's tasks and keeps everything else.
func (c *Change) StopJob() (pb.Receipt_Effect, error) {
	if c.job.Stopped() {
		return pb.Receipt_unchanged, nil
	}
	c.beginChange().Stopped = true
	if c.withdrawEarly("the job was stopped"); len(c.job.LiveRuns()) > 0 {
		c.cancelLiveRuns("the job was stopped")
	}
	c.transition(pb.Transition_stop, "stopped")
	return pb.Receipt_stopped, nil
}

// StopAlloc ends one alloc, and so has its slot filled anew. For one on a silent
// node, that is the operator's word that it no longer runs. A slot with data
// stays on its node unless abandonData is set, which also works on an alloc that has ended.
func (c *Change) StopAlloc(a *Alloc, abandonData bool) (pb.Receipt_Effect, error) {
	home := c.state.Home(c.job, a.Slot())
	stays := home != nil && cmp.Or(a.Group(), c.spec().Group(a.Placed.Group)).Anchored()
	if stays && !abandonData {
		if obstacle := c.state.closedHome(home); obstacle != "" {
			return refuse("%s could not start again, as %s is on node %s, which %s, or start it elsewhere without its data with `muster alloc stop %.8s --abandon-data`",
				c.job.SlotName(a.Slot()), Volumes(home), home.Node, obstacle, a.ID)
		}
	}
	abandons := abandonData && home != nil
	if last := c.job.Slots[a.Slot()].Last(); abandons && !a.Assigned() && last.Wanted() {
		return refuse("alloc %.8s has ended, and %s now has alloc %.8s; name that one", a.ID, c.job.SlotName(a.Slot()), last.ID)
	} else if abandons {
		c.AbandonData(a.Slot())
	}

	why := pb.Intent_by_operator
	switch {
	case a.Assigned() && (a.Ended() || a.State() == pb.Alloc_unknown):
		why = pb.Intent_released
	case a.Wanted():
	case abandons:
		return pb.Receipt_alloc_stopped, nil
	default:
		return refuse("alloc %s has already ended or been told to stop", a.ID)
	}
	c.record() // fails a plan that was made without this
	c.Stop = append(c.Stop, Stop{Alloc: RefOf(a), Why: why})
	c.Log(pb.Event_alloc, "ending %s on %s: %s", c.job.SlotName(a.Slot()), a.Placed.Node, StopCause(why, a.Placed.Node))
	return pb.Receipt_alloc_stopped, nil
}

// Restart replaces the job's allocs by its update policy, without canaries.
func (c *Change) Restart() (pb.Receipt_Effect, error) {
	if c.job.Stopped() {
		return refuse("job %s is stopped; start it with `muster start %[1]s`", c.Key.Name)
	}
	if c.spec().Batch() {
		return refuse("job %s is a batch job; run it again with `muster trigger %[1]s`", c.Key.Name)
	}
	record := c.beginChange()
	record.Restarted = record.Change
	// A restart must not carry an unpromoted version past its canaries.
	if d := c.job.Deployment; c.job.Promoted() || d.GetChange() == c.job.Record.Change && d.GetState() == pb.Deployment_succeeded {
		record.Promoted = record.Change
	}
	c.transition(pb.Transition_restart, "restarted")
	return pb.Receipt_restarted, nil
}

func (c *Change) transition(kind pb.Transition_Kind, message string) {
	t := &pb.Transition{Kind: kind, Version: c.Record.Version, Time: pb.Time(c.now), By: c.by}
	c.Record.Transitions = newest(append(c.Record.Transitions, t), keepTransitions)
	c.Log(pb.Event_job, "%s", message)
}

// Promote lets a deployment whose canaries are healthy go on.
func (c *Change) Promote() (pb.Receipt_Effect, error) {
	d := c.job.Deployment
	hasCanaries := slices.ContainsFunc(d.GetGroups(), func(g *pb.GroupProgress) bool { return g.Canaries > 0 })
	switch {
	case d.GetChange() != c.job.Record.Change || !d.Active() || !hasCanaries || c.job.Promoted():
		return refuse("job %s has no canaries that await promotion; `muster status %[1]s` shows its deployment", c.Key.Name)
	case d.State != pb.Deployment_awaiting_promotion:
		return refuse("the canaries of job %s are not all healthy yet; `muster status %[1]s` shows them", c.Key.Name)
	}
	c.MarkPromoted()
	return pb.Receipt_promoted, nil
}

// MarkPromoted is Promote without its checks.
func (c *Change) MarkPromoted() {
	c.record().Promoted = c.job.Record.Change
	c.Log(pb.Event_deployment, "canaries of version %d promoted", c.job.BaseVersion())
}

// MarkRolledOut records that the current version's deployment has succeeded, and whether that makes it stable.
func (c *Change) MarkRolledOut(stable bool) {
	// Writing the record fails a scale that still took the rollout to be under way.
	c.record().ScaledGroups = nil
	if stable {
		c.MarkStable(c.job.Record.Version, true)
	}
}

// MarkStable sets or clears a version's stable mark.
func (c *Change) MarkStable(version uint32, stable bool) pb.Receipt_Effect {
	if c.job.Stable(version) == stable {
		return pb.Receipt_unchanged
	}
	record := c.record()
	if stable {
		record.Stable = append(record.Stable, version)
		slices.Sort(record.Stable)
		c.Log(pb.Event_job, "version %d is stable", version)
	} else {
		record.Stable = slices.DeleteFunc(record.Stable, func(n uint32) bool { return n == version })
		c.Log(pb.Event_job, "version %d is no longer stable", version)
	}
	return pb.Receipt_tagged
}

// Tag names a version, which also keeps it. A tag that another version has moves.
func (c *Change) Tag(version uint32, tag string) (pb.Receipt_Effect, error) {
	tags := c.job.Record.Tags
	at, exists := tags[tag]
	if _, err := parseVersion(tag); err == nil {
		return refuse("the tag %q would be taken for a version's number; choose a word", tag)
	} else if exists && at == version {
		return pb.Receipt_unchanged, nil
	} else if !exists && len(tags) >= maxTags {
		return refuse("job %s has %d tags, which is the limit; remove one with `muster tag --remove`", c.Key.Name, maxTags)
	}
	if c.record().Tags == nil {
		c.Record.Tags = map[string]uint32{}
	}
	c.Record.Tags[tag] = version
	c.Log(pb.Event_job, "version %d tagged %q", version, tag)
	return pb.Receipt_tagged, nil
}

// Untag takes a tag off a version.
func (c *Change) Untag(version uint32, tag string) (pb.Receipt_Effect, error) {
	if at, exists := c.job.Record.Tags[tag]; !exists || at != version {
		return refuse("version %d of job %s has no tag %q", version, c.Key.Name, tag)
	}
	delete(c.record().Tags, tag)
	c.Log(pb.Event_job, "tag %q removed from version %d", tag, version)
	return pb.Receipt_tagged, nil
}

// PruneVersions drops versions older than the newest keep, but never the newest
// stable one, a tagged one, one that a live alloc or run has, or one that is
// needed. It drops at most limit of them.
func (c *Change) PruneVersions(keep, limit int, needed []uint32) {
	j := c.job
	if len(j.Versions) <= keep {
		return
	}
	numbers := j.VersionNumbers()
	for _, n := range numbers[:len(numbers)-keep] {
		inUse := j.liveVersions[n] > 0 || slices.Contains(needed, n)
		if len(c.Prune) < limit && !inUse && j.Versions[n] != j.NewestStable() && len(j.Tags(n)) == 0 {
			c.Prune = append(c.Prune, n)
		}
	}
	if len(c.Prune) > 0 {
		// Writing the record also fails a tag or a revert that was racing with this.
		record := c.record()
		record.Stable = slices.DeleteFunc(record.Stable, func(n uint32) bool { return slices.Contains(c.Prune, n) })
	}
}

// FindVersion returns the version with that number or tag.
func (j *Job) FindVersion(name string) (*pb.Version, error) {
	n, tagged := j.Record.Tags[name]
	if !tagged {
		var err error
		if n, err = parseVersion(name); err != nil {
			return nil, Refusal(fmt.Sprintf("job %s has no version or tag %q; `muster history %[1]s` lists them", j.Key.Name, name))
		}
	}
	switch {
	case j.Versions[n] != nil:
		return j.Versions[n], nil
	case n < j.Record.Version:
		return nil, Refusal(fmt.Sprintf("version %d of job %s has been pruned; `muster history %[2]s` lists those that are kept", n, j.Key.Name))
	default:
		return nil, Refusal(fmt.Sprintf("job %s has no version %d; its newest is %d", j.Key.Name, n, j.Record.Version))
	}
}

func parseVersion(name string) (uint32, error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(name, "v"), 10, 32)
	return uint32(n), err
}

func newest[T any](list []T, n int) []T { return list[max(0, len(list)-n):] }
