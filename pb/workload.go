package pb

import (
	"path"
	"slices"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
)

// This file holds the questions about a group and its tasks that the leader and
// the node must answer in the same way.

// Task returns the task of that name, or nil.
func (g *Group) Task(name string) *Task {
	for _, t := range g.GetTasks() {
		if t.Name == name {
			return t
		}
	}
	return nil
}

// Needs returns what one alloc of the group takes from its node: the most that its
// tasks take at one time. Cores are not handed from task to task, so they are summed.
func (g *Group) Needs() *Resources {
	var sidecars, before, during, after Resources
	var cores uint32
	for _, t := range g.GetTasks() {
		phase := &during
		switch {
		case t.Lifecycle.GetSidecar():
			phase = &sidecars
		case t.Lifecycle.GetHook() == Lifecycle_prestart:
			phase = &before
		case t.Lifecycle.GetHook() == Lifecycle_poststop:
			phase = &after
		}
		phase.Cpu += t.Resources.GetCpu()
		phase.Memory += t.Resources.GetMemory()
		cores += t.Resources.GetCores()
	}

	return &Resources{
		Cpu:    sidecars.Cpu + max(before.Cpu, during.Cpu, after.Cpu),
		Memory: sidecars.Memory + max(before.Memory, during.Memory, after.Memory),
		Cores:  cores,
	}
}

// CoresOf returns a task's share of the cores that an alloc has reserved. Shares
// go by the tasks' names, because an update in place may reorder the tasks.
func (g *Group) CoresOf(task *Task, p *Placed) []uint32 {
	var first uint32
	for _, t := range g.Tasks {
		if t.Name < task.Name {
			first += t.Resources.GetCores()
		}
	}

	held := uint32(len(p.Cores))
	return p.Cores[min(first, held):min(first+task.Resources.GetCores(), held)]
}

// Transient reports whether the task is a lifecycle hook that is meant to end,
// which is any that is not a sidecar.
func (t *Task) Transient() bool { return t.GetLifecycle() != nil && !t.Lifecycle.Sidecar }

// Settled reports whether the task, in that state, lets its alloc be healthy.
func (t *Task) Settled(s *TaskStatus) bool {
	hook := t.GetLifecycle().GetHook()
	running := s.GetState() == TaskStatus_running
	complete := s.GetState() == TaskStatus_complete
	switch {
	case hook == Lifecycle_poststop:
		return true
	case !t.Transient():
		return running
	case hook == Lifecycle_poststart:
		return running || complete
	default:
		return complete
	}
}

// Labels returns the names under which a task's variables show the port.
func (p *Port) Labels(task string) []string {
	switch p.Task {
	case "":
		return []string{p.Name}
	case task:
		return []string{p.Label, p.Task + "_" + p.Label}
	}
	return []string{p.Task + "_" + p.Label}
}

// Checks returns the checks of all of the group's services.
func (g *Group) Checks() []*Check {
	var checks []*Check
	for _, s := range g.GetServices() {
		checks = append(checks, s.Checks...)
	}
	return checks
}

// Check returns the check of that name, or nil.
func (g *Group) Check(name string) *Check {
	for _, s := range g.GetServices() {
		for _, c := range s.Checks {
			if c.Name == name {
				return c
			}
		}
	}
	return nil
}

// SameChecks reports whether two versions of a group have the same checks.
func (g *Group) SameChecks(other *Group) bool {
	return slices.EqualFunc(g.Checks(), other.Checks(), func(a, b *Check) bool { return proto.Equal(a, b) })
}

// Satisfied reports whether the check, in that state, lets its alloc be healthy.
func (c *Check) Satisfied(s *CheckStatus) bool {
	switch c.GetOnUpdate() {
	case Check_ignore:
		return true
	case Check_ignore_warnings:
		return s.GetPassing() || s.GetWarning()
	default:
		return s.GetPassing()
	}
}

// HealthPolicy is what an update and a migration have in common.
type HealthPolicy interface {
	GetHealthCheck() Update_HealthCheck
	GetMinHealthyTime() *durationpb.Duration
	GetHealthyDeadline() *durationpb.Duration
}

// HealthPolicy returns the policy that judges an alloc while it runs that version of the group.
func (g *Group) HealthPolicy(p *Placed, version uint32) HealthPolicy {
	if p.Purpose == Placed_migration && p.Version == version {
		return g.GetMigrate()
	}
	return g.GetUpdate()
}

// Exclusive reports whether two copies of one of the group's slots must never run.
func (g *Group) Exclusive() bool {
	d := g.GetDisconnect()
	if d == nil {
		return false
	}
	return !d.Replace || d.StopOnClientAfter != nil
}

// StopsAfter returns how long after it last heard from a leader a node is sure
// to have stopped the group's tasks by itself, or zero if it never stops them.
func (g *Group) StopsAfter() time.Duration {
	limit := g.GetDisconnect().GetStopOnClientAfter().AsDuration()
	if limit == 0 {
		return 0
	}

	var grace time.Duration
	for _, t := range g.Tasks {
		grace = max(grace, t.KillTimeout.AsDuration())
	}
	return limit + grace
}

// Data describes what the group keeps on its node, or returns "" if it keeps nothing.
func (g *Group) Data() string {
	if volumes := g.DataVolumes(); len(volumes) > 0 {
		return volumes[0]
	}
	if g.GetEphemeralDisk().GetSticky() {
		return "a sticky disk"
	}
	return ""
}

// Anchored reports whether a slot of the group waits for the node that it has
// run on. A sticky disk does not anchor a slot: its node is only preferred.
func (g *Group) Anchored() bool { return !g.GetDisconnect().GetReplace() && len(g.DataVolumes()) > 0 }

// DataVolumes describes, for people, each volume and mount of its node that the group can write to.
func (g *Group) DataVolumes() []string {
	var names []string
	for _, v := range g.GetVolumes() {
		if g.writesTo(v) {
			names = append(names, "the host volume "+v.Source)
		}
	}
	for _, t := range g.GetTasks() {
		if driver, ok := t.GetDriver().(keepsData); ok {
			names = driver.appendDataVolumes(names)
		}
	}
	return names
}

// writesTo reports whether a task of the group can write to the volume.
func (g *Group) writesTo(v *Volume) bool {
	mounted := false
	for _, t := range g.Tasks {
		for _, m := range t.VolumeMounts {
			if m.Volume != v.Name {
				continue
			}
			if !m.ReadOnly {
				return true
			}
			mounted = true
		}
	}
	// A raw_exec task cannot mount a volume, and uses it by its path on the host.
	return !mounted && !v.ReadOnly
}

// WritesToAny reports whether one of the names is among the group's DataVolumes.
func (g *Group) WritesToAny(names []string) bool {
	return slices.ContainsFunc(g.DataVolumes(), func(name string) bool { return slices.Contains(names, name) })
}

// MaxVariablePath bounds the length of a variable's path.
const MaxVariablePath = 256

// IsVariablePath reports whether a variable could have that path.
func IsVariablePath(p string) bool {
	return p != "" && len(p) <= MaxVariablePath && path.Clean("/"+p) == "/"+p && !strings.ContainsFunc(p, unicode.IsControl)
}
