package store

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file holds the rules of a job's life. Each method adds one request to a
// Change and says what effect it has, or refuses and adds nothing.

// How many of its newest transitions and receipts a job's record holds.
const (
	keepTransitions = 20
	keepReceipts    = 8
)

// Refusal is the error of a request that makes no sense in the state as it is. Its text says why.
type Refusal string

func (r Refusal) Error() string { return string(r) }

func refusef(format string, args ...any) error { return Refusal(fmt.Sprintf(format, args...)) }

// refuse is refusef for a method that also returns an effect.
func refuse(format string, args ...any) (pb.Receipt_Effect, error) {
	return pb.Receipt_no_effect, refusef(format, args...)
}

// ApplyOnce calls apply unless the request with that id has already taken effect, and
// returns the request's receipt either way.
func (c *Change) ApplyOnce(request string, apply func() (pb.Receipt_Effect, error)) (*pb.Receipt, error) {
	if c.job != nil {
		for _, receipt := range c.job.Record.Receipts {
			if receipt.Request == request {
				return receipt, nil
			}
		}
	}
	effect, err := apply()
	if err != nil {
		return nil, err
	}

	record := c.record()
	receipt := &pb.Receipt{
		Request:       request,
		Effect:        effect,
		Version:       record.GetVersion(),
		Change:        record.GetChange(),
		Run:           c.receiptRun,
		WithinRollout: c.Version != nil && record.ScaledFrom != nil,
	}
	if c.Record != nil && request != "" {
		c.Record.Receipts = lastN(append(c.Record.Receipts, receipt), keepReceipts)
	}
	return receipt, nil
}

// Submit makes spec the job's current version and starts the job. An unchanged
// spec makes no version. id is for the job, if it is new.
func (c *Change) Submit(id string, spec *pb.JobSpec, source *pb.Source) (pb.Receipt_Effect, error) {
	if err := cmp.Or(c.checkChain(spec), c.checkClaims(spec)); err != nil {
		return pb.Receipt_no_effect, err
	}
	if c.job == nil {
		c.Record = &pb.JobRecord{Id: id, Change: 1}
		c.Version = c.newVersion(0, spec, source, "")
		c.scheduleFromNow(spec)
		c.logVersion("version 0 submitted")
		return pb.Receipt_new_version, nil
	}

	old := c.job.Spec()
	if old.Type != spec.Type {
		return refuse("job %s is a %s job and cannot become a %s job; "+
			"give the new one another name, or remove this one with `muster stop --purge %[1]s`", c.Key.Name, old.Type, spec.Type)
	}
	if c.job.isAlready(spec, source) {
		return c.Start()
	}
	c.addVersion(spec, source, "")
	c.clearStopped()
	return pb.Receipt_new_version, nil
}

// isAlready reports whether the job's current version has that spec, and hides all that the source does.
func (j *Job) isAlready(spec *pb.JobSpec, source *pb.Source) bool {
	hidden := j.Current().Source.GetSensitive()
	isShown := func(secret string) bool {
		_, found := slices.BinarySearch(hidden, secret)
		return !found
	}
	return proto.Equal(j.Spec(), spec) && !slices.ContainsFunc(source.GetSensitive(), isShown)
}

// ExpectVersion refuses unless the job's current version is n.
func (c *Change) ExpectVersion(n uint32) error {
	if c.job == nil {
		return refusef("job %s does not exist, so it is not at version %d; leave out --if-version to create it", c.Key.Name, n)
	}
	if v := c.job.Current(); v.Version != n {
		return refusef("job %s is at version %d (by %s), not %d; see what changed with `muster history --diff %[1]s`",
			c.Key.Name, v.Version, v.Author(), n)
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
	g, err := c.groupToScale(spec, group)
	if err != nil {
		return pb.Receipt_no_effect, err
	}
	if g.Count == count {
		return pb.Receipt_unchanged, nil
	}

	note := fmt.Sprintf("scaled %s from %d to %d", g.Name, g.Count, count)
	g.Count = count
	if !c.job.rollingOut() {
		c.addVersion(spec, current.Source, note)
		return pb.Receipt_new_version, nil
	}

	record := c.editRecord()
	record.ScaledFrom = new(c.job.BaseVersion())
	if !slices.Contains(record.ScaledGroups, g.Name) {
		record.ScaledGroups = append(record.ScaledGroups, g.Name)
	}
	c.putVersion(spec, current.Source, note)
	return pb.Receipt_new_version, nil
}

// groupToScale returns the group of that name, or with no name the only one.
func (c *Change) groupToScale(spec *pb.JobSpec, name string) (*pb.Group, error) {
	if name == "" && len(spec.Groups) == 1 {
		return spec.Groups[0], nil
	}
	if g := spec.Group(name); g != nil {
		return g, nil
	}

	var names []string
	for _, g := range spec.Groups {
		names = append(names, g.Name)
	}
	if name == "" {
		return nil, refusef("name one of the groups of job %s: %s", c.Key.Name, strings.Join(names, ", "))
	}
	return nil, refusef("job %s has no group %q; name one of its groups: %s", c.Key.Name, name, strings.Join(names, ", "))
}

// Revert makes a new version from an old one's spec, and starts the job.
func (c *Change) Revert(to *pb.Version) (pb.Receipt_Effect, error) {
	current := c.job.Current()
	if to.Version == current.Version {
		return refuse("version %d is the current version of job %s, so there is nothing to revert; "+
			"`muster history %[2]s` lists the others", to.Version, c.Key.Name)
	}
	if c.job.isAlready(to.Spec, to.Source) {
		return c.Start()
	}
	if err := cmp.Or(c.checkChain(to.Spec), c.checkClaims(to.Spec)); err != nil {
		return pb.Receipt_no_effect, err
	}
	c.addVersion(to.Spec, to.Source, fmt.Sprintf("reverted to version %d", to.Version))
	c.clearStopped()
	return pb.Receipt_new_version, nil
}

// RollBack is a Revert that the cluster makes by itself. It has no canaries, as
// no one would promote them. Groups that were scaled during the rollout keep their
// counts. It reports false, and does nothing, if that leaves nothing to undo, or
// another job has since taken a port or a host of that version.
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
	if err := c.checkClaims(spec); err != nil {
		c.Log(pb.Event_deployment, "cannot roll back to version %d: %v", to.Version, err)
		return false
	}
	c.addVersion(spec, to.Source, fmt.Sprintf("rolled back to version %d", to.Version))
	c.Record.Promoted = c.Record.Change
	return true
}

// RetryRollout begins a new deployment of the current version, if that would otherwise stay failed.
func (c *Change) RetryRollout() {
	if c.job == nil {
		return
	}
	alreadyBegun := c.record().Change != c.job.Record.Change
	if !alreadyBegun && c.job.deploymentIs(pb.Deployment_failed) {
		c.beginChange()
		c.logAct(pb.Event_deployment, "the rollout of version %d is tried again", c.record().Version)
	}
}

// beginChange raises the record's count of changes that ask for work. Each of those gets a deployment of its own.
func (c *Change) beginChange() *pb.JobRecord {
	record := c.editRecord()
	record.Change++
	record.ScaledFrom = nil
	return record
}

// addVersion begins a change with a new version.
func (c *Change) addVersion(spec *pb.JobSpec, source *pb.Source, note string) {
	c.beginChange().ScaledGroups = nil
	c.putVersion(spec, source, note)
}

// putVersion makes a new version the current one. note says how it came about, if not by a submitted file.
func (c *Change) putVersion(spec *pb.JobSpec, source *pb.Source, note string) {
	record := c.editRecord()
	record.Version++
	c.Version = c.newVersion(record.Version, spec, source, note)
	if !sameDueTimes(c.job.Spec(), spec) {
		c.scheduleFromNow(spec)
	}
	if note == "" {
		c.logVersion(fmt.Sprintf("version %d submitted", record.Version))
	} else {
		c.logVersion(fmt.Sprintf("version %d: %s", record.Version, note))
	}
}

// logVersion tells of the version that the change adds. The event outlives the version, so it says what that runs.
func (c *Change) logVersion(message string) {
	c.audit(Act{Class: AuditChanges, Kind: pb.Event_job, Message: message, Detail: c.Version.Outline()})
}

func (c *Change) newVersion(number uint32, spec *pb.JobSpec, source *pb.Source, note string) *pb.Version {
	c.noteServiceNames(spec)
	return &pb.Version{
		Version:          number,
		Time:             pb.Time(c.now),
		By:               c.by,
		Note:             note,
		Spec:             spec,
		Source:           source,
		RequiredFeatures: requiredFeatures(c.job, spec),
	}
}

// Start brings a stopped job back.
func (c *Change) Start() (pb.Receipt_Effect, error) {
	if !c.job.Stopped() {
		return pb.Receipt_unchanged, nil
	}
	if err := c.checkClaims(c.job.Spec()); err != nil {
		return pb.Receipt_no_effect, err
	}
	c.beginChange()
	c.clearStopped()
	return pb.Receipt_started, nil
}

// clearStopped starts the job if it is stopped.
func (c *Change) clearStopped() {
	if c.job.Stopped() {
		c.editRecord().Stopped = false
		c.scheduleFromNow(c.spec())
		c.addTransition(pb.Transition_start, "started")
	}
}

// StopJob ends the job's tasks and keeps everything else.
func (c *Change) StopJob() (pb.Receipt_Effect, error) {
	if c.job.Stopped() {
		return pb.Receipt_unchanged, nil
	}
	c.beginChange().Stopped = true
	c.withdrawEarlyRuns("the job was stopped")
	if len(c.job.LiveRuns()) > 0 {
		c.cancelLiveRuns("the job was stopped")
	}
	c.addTransition(pb.Transition_stop, "stopped")
	return pb.Receipt_stopped, nil
}

// StopAlloc ends one alloc, and so has its slot filled anew. For one on a silent
// node, that is the operator's word that it no longer runs. A slot with data
// stays on its node unless abandonData is set, which also works on an alloc that has ended.
func (c *Change) StopAlloc(a *Alloc, abandonData bool) (pb.Receipt_Effect, error) {
	slot := a.Slot()
	home := c.state.Home(c.job, slot)
	if home != nil && !abandonData {
		if err := c.checkCanGoHome(a, home); err != nil {
			return pb.Receipt_no_effect, err
		}
	}
	abandons := home != nil && abandonData
	if abandons {
		if last := c.job.Slots[slot].Last(); !a.Assigned() && last.Wanted() {
			return refuse("alloc %.8s has ended, and %s now has alloc %.8s; name that one", a.ID, c.job.SlotName(slot), last.ID)
		}
		c.AbandonData(slot)
	}

	var why pb.Intent_Stop
	outOfTouch := a.Ended() || a.State() == pb.Alloc_unknown
	switch {
	case a.Assigned() && outOfTouch:
		why = pb.Intent_released
	case a.Wanted():
		why = pb.Intent_by_operator
	case abandons:
		return pb.Receipt_alloc_stopped, nil
	default:
		return refuse("alloc %s has already ended or been told to stop", a.ID)
	}

	c.editRecord() // which fails a plan that was made without this
	c.Stop = append(c.Stop, Stop{Alloc: AllocRefOf(a), Why: why})
	c.logAct(pb.Event_alloc, "ending %s on %s: %s", c.job.SlotName(slot), a.Placed.Node, StopCause(why, a.Placed.Node))
	return pb.Receipt_alloc_stopped, nil
}

// checkCanGoHome refuses to stop an alloc whose successor must start on a node that cannot take it.
func (c *Change) checkCanGoHome(a *Alloc, home *pb.Home) error {
	group := cmp.Or(a.Group(), c.spec().Group(a.Placed.Group))
	obstacle := c.state.homeObstacle(home)
	lacks := func(feature string) bool { return !c.state.HomeNode(home).Record.Info.HasFeature(feature) }
	if obstacle == "" && slices.ContainsFunc(c.job.Current().FeaturesOf(a.Placed.Group), lacks) {
		obstacle = "runs too old a muster for the job; upgrade the node"
	}
	if !group.Anchored() || obstacle == "" {
		return nil
	}
	return refusef("%s could not start again, as %s is on node %s, which %s, "+
		"or start it elsewhere without its data with `muster alloc stop %.8s --abandon-data`",
		c.job.SlotName(a.Slot()), DescribeVolumes(home), home.Node, obstacle, a.ID)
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
	if c.job.Promoted() || c.job.deploymentIs(pb.Deployment_succeeded) {
		record.Promoted = record.Change
	}
	c.addTransition(pb.Transition_restart, "restarted")
	return pb.Receipt_restarted, nil
}

// addTransition records a change that makes no version, in the job's record and in its history.
func (c *Change) addTransition(kind pb.Transition_Kind, message string) {
	t := &pb.Transition{Kind: kind, Version: c.Record.Version, Time: pb.Time(c.now), By: c.by}
	c.Record.Transitions = lastN(append(c.Record.Transitions, t), keepTransitions)
	c.logAct(pb.Event_job, "%s", message)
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
	c.editRecord().Promoted = c.job.Record.Change
	c.logAct(pb.Event_deployment, "canaries of version %d promoted", c.job.BaseVersion())
}

// MarkRolledOut records that the current version's deployment has succeeded, and whether that makes it stable.
func (c *Change) MarkRolledOut(stable bool) {
	// Writing the record fails a scale that still took the rollout to be under way.
	c.editRecord().ScaledGroups = nil
	if stable {
		c.MarkStable(c.job.Record.Version, true)
	}
}
