package pb

import (
	"cmp"
	"net"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
)

// This file holds what the leader and the node must read alike in a group.

// What a node can consent to, as --allow spells it.
const (
	AllowPrivileged = "privileged"
	AllowHostPaths  = "host-paths"
)

// DefaultCapabilities are those that a task may have with no consent from its node.
var DefaultCapabilities = strings.Fields(`AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD
	NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_CHROOT`)

// Needs returns what one alloc of the group takes from its node: the most that its
// tasks take at one time. Cores are not handed from task to task, so they are summed.
func (g *Group) Needs() *Resources {
	var sidecars, before, during, after Resources
	var cores uint32
	for _, t := range g.GetTasks() {
		phase := &during
		switch l := t.Lifecycle; {
		case l.GetSidecar():
			phase = &sidecars
		case l.GetHook() == Lifecycle_prestart:
			phase = &before
		case l.GetHook() == Lifecycle_poststop:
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

// CoresOf returns a task's share of the cores that an alloc has reserved.
func (g *Group) CoresOf(task *Task, p *Placed) []uint32 {
	var first uint32
	for _, t := range g.Tasks {
		if t.Name < task.Name { // the order of the tasks may change in place
			first += t.Resources.GetCores()
		}
	}
	held := uint32(len(p.Cores))
	return p.Cores[min(first, held):min(first+task.Resources.GetCores(), held)]
}

// Transient reports whether the task is a hook that is meant to end while its alloc goes on, or after it.
func (t *Task) Transient() bool { return t.GetLifecycle() != nil && !t.Lifecycle.Sidecar }

// On returns the task as that node runs it.
func (t *Task) On(node *NodeInfo) *Task {
	raw := t.GetRawExec()
	if !raw.GetOrExec() || slices.Contains(node.GetDrivers(), "raw_exec") {
		return t
	}
	t = proto.CloneOf(t)
	t.Driver = &Task_Exec{&Exec{Command: raw.Command, Args: raw.Args, WorkDir: raw.WorkDir}}
	return t
}

// Consent is something that a node must allow, and the setting that asks for it.
type Consent struct{ Allow, Setting string }

// Consents returns what the task needs its node to allow. A setting that the
// node has yet to resolve is taken at its worst.
func (t *Task) Consents() []Consent {
	var needed []Consent
	need := func(allow, setting string, asked bool) {
		if asked {
			needed = append(needed, Consent{allow, setting})
		}
	}
	unusual := func(capability string) bool { return !slices.Contains(DefaultCapabilities, capability) }
	if e := t.GetExec(); e != nil {
		user, _, _ := strings.Cut(t.User, ":")
		need(AllowPrivileged, "user", user == "root" || user == "0")
		need(AllowPrivileged, "pid_mode", e.HostPid)
		need(AllowPrivileged, "ipc_mode", e.HostIpc)
		// Even the usual ones would open the host's files, which the task can see.
		need(AllowPrivileged, "cap_add", slices.ContainsFunc(e.CapAdd, func(c string) bool { return c != "NET_BIND_SERVICE" }))
	}
	if d := t.GetDocker(); d != nil {
		need(AllowPrivileged, "privileged", d.Privileged)
		need(AllowPrivileged, "cap_add", slices.ContainsFunc(d.CapAdd, unusual))
		need(AllowPrivileged, "devices", len(d.Devices) > 0)
		need(AllowPrivileged, "security_opt", slices.ContainsFunc(d.SecurityOpt, func(o string) bool { return !strings.HasPrefix(o, "no-new-privileges") }))
		need(AllowPrivileged, "network_mode", strings.HasPrefix(d.NetworkMode, "container:") || strings.Contains(d.NetworkMode, "${"))
		need(AllowPrivileged, "pid_mode", d.PidMode != "")
		need(AllowPrivileged, "ipc_mode", !slices.Contains([]string{"", "none", "private", "shareable"}, d.IpcMode))
		need(AllowPrivileged, "uts_mode", d.UtsMode != "")
		need(AllowPrivileged, "userns_mode", d.UsernsMode != "")
		for _, m := range d.Mounts {
			// A volume's options can name any path or device.
			need(AllowHostPaths, "the mount of "+cmp.Or(m.Source, m.Target), m.Type == Mount_host || len(m.DriverOptions) > 0)
			need(AllowPrivileged, "shared propagation", m.Propagation >= Mount_shared)
		}
	}
	for _, m := range t.VolumeMounts {
		need(AllowPrivileged, "propagation_mode", m.PropagationMode >= Mount_shared)
	}
	return needed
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

// Host returns the host part of the node's address.
func (n *NodeInfo) Host() string {
	host, _, _ := net.SplitHostPort(n.GetAddress())
	return host
}

// Host returns the address that the alloc holds a port on.
func (p *Placed) Host(port string, node *NodeInfo) string {
	return cmp.Or(p.Addresses[port], node.Host())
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

// Satisfied reports whether the check, in that state, lets its alloc be healthy.
func (c *Check) Satisfied(s *CheckStatus) bool {
	return s.GetPassing() || c.GetOnUpdate() == Check_ignore || c.GetOnUpdate() == Check_ignore_warnings && s.GetWarning()
}

// Settled reports whether the task, in that state, lets its alloc be healthy.
func (t *Task) Settled(s *TaskStatus) bool {
	switch hook := t.GetLifecycle().GetHook(); {
	case hook == Lifecycle_poststop:
		return true
	case t.Transient() && s.GetState() == TaskStatus_complete:
		return true
	default:
		return s.GetState() == TaskStatus_running && (!t.Transient() || hook == Lifecycle_poststart)
	}
}

// Data says what the group keeps on its node, or "" if nothing.
func (g *Group) Data() string {
	if volumes := g.DataVolumes(); len(volumes) > 0 {
		return volumes[0]
	} else if g.GetEphemeralDisk().GetSticky() {
		return "a sticky disk"
	}
	return ""
}

// Anchored reports whether a slot of the group waits for the node that it has
// run on. For a sticky disk that node is only preferred.
func (g *Group) Anchored() bool { return !g.GetDisconnect().GetReplace() && len(g.DataVolumes()) > 0 }

// DataVolumes names, as people read them, the volumes and mounts of its node that the group can write to.
func (g *Group) DataVolumes() (names []string) {
	for _, v := range g.GetVolumes() {
		mounted, written := false, false
		for _, t := range g.Tasks {
			for _, m := range t.VolumeMounts {
				if m.Volume == v.Name {
					mounted, written = true, written || !m.ReadOnly
				}
			}
		}
		if written || !mounted && !v.ReadOnly { // raw_exec uses one by its path
			names = append(names, "the host volume "+v.Source)
		}
	}
	for _, t := range g.GetTasks() {
		for _, m := range t.GetDocker().GetMounts() {
			local := m.Type == Mount_volume && m.Source != "" && cmp.Or(m.Driver, "local") == "local" && len(m.DriverOptions) == 0
			if !m.Readonly && (m.Type == Mount_host || local) {
				names = append(names, "the mount of "+m.Source)
			}
		}
	}
	return names
}

// WritesToAny reports whether one of the names is among the group's DataVolumes.
func (g *Group) WritesToAny(names []string) bool {
	return slices.ContainsFunc(g.DataVolumes(), func(name string) bool { return slices.Contains(names, name) })
}

// Checks returns those of all of the group's services.
func (g *Group) Checks() (checks []*Check) {
	for _, s := range g.GetServices() {
		checks = append(checks, s.Checks...)
	}
	return checks
}

// SameChecks reports whether two versions of a group have the same checks.
func (g *Group) SameChecks(other *Group) bool {
	return slices.EqualFunc(g.Checks(), other.Checks(), func(a, b *Check) bool { return proto.Equal(a, b) })
}

// StopsAfter returns how long after its last word from a leader a node has ended
// the group's tasks by itself, or zero if it never does.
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
