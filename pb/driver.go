package pb

import (
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// What a node can allow its tasks, as --allow spells it.
const (
	AllowPrivileged = "privileged"
	AllowHostPaths  = "host-paths"
)

// DefaultCapabilities are those that a task may have on a node that has not allowed privileged tasks.
var DefaultCapabilities = strings.Fields(`AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD
	NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_CHROOT`)

// A case of Task.Driver implements these interfaces if it has something to say.
// A driver that needs no permission and keeps no data implements neither.
type (
	// needsConsent is a driver with settings that a node must allow.
	needsConsent interface {
		addConsents(t *Task, needed consentList) consentList
	}
	// keepsData is a driver with settings that keep data on the node.
	keepsData interface {
		appendDataVolumes(names []string) []string
	}
	// choosesNetwork is a driver that has networks of its own, and can give a task one in place of its group's.
	choosesNetwork interface {
		hasOwnNetwork() bool
	}
)

// DriverFields returns the fields of Task that each hold one driver's config.
// A field has the name of its driver.
func DriverFields() protoreflect.OneofDescriptor {
	return (*Task)(nil).ProtoReflect().Descriptor().Oneofs().ByName("driver")
}

// DriverName returns the task's driver as a job file spells it, or "" if it has none.
func (t *Task) DriverName() string {
	if field := t.ProtoReflect().WhichOneof(DriverFields()); field != nil {
		return string(field.Name())
	}
	return ""
}

// DriverConfig returns the config of the task's driver, or nil if it has none.
func (t *Task) DriverConfig() proto.Message {
	m := t.ProtoReflect()
	if field := m.WhichOneof(DriverFields()); field != nil {
		return m.Get(field).Message().Interface()
	}
	return nil
}

// ForNode returns the task as that node runs it: with exec in place of raw_exec, if
// the task allows that and the node does not offer raw_exec.
func (t *Task) ForNode(node *NodeInfo) *Task {
	raw := t.GetRawExec()
	if !raw.GetOrExec() || slices.Contains(node.GetDrivers(), "raw_exec") {
		return t
	}

	t = proto.CloneOf(t)
	t.Driver = &Task_Exec{Exec: &Exec{Command: raw.Command, Args: raw.Args, WorkDir: raw.WorkDir}}
	return t
}

// Consent is something that a node must allow, and the setting that asks for it.
type Consent struct{ Allow, Setting string }

type consentList []Consent

// addIf returns the list with one more entry if the setting asks for it.
func (l consentList) addIf(asked bool, allow, setting string) consentList {
	if asked {
		return append(l, Consent{Allow: allow, Setting: setting})
	}
	return l
}

// Consents returns what the task needs its node to allow. A setting that the
// node has yet to resolve is taken at its worst.
func (t *Task) Consents() []Consent {
	var needed consentList
	if driver, ok := t.GetDriver().(needsConsent); ok {
		needed = driver.addConsents(t, needed)
	}
	for _, m := range t.VolumeMounts {
		needed = needed.addIf(m.PropagationMode >= Mount_shared, AllowPrivileged, "propagation_mode")
	}
	return needed
}

func (driver *Task_Exec) addConsents(t *Task, needed consentList) consentList {
	config := driver.Exec
	user, _, _ := strings.Cut(t.User, ":")
	// Even the default capabilities would open the host's files, which the task can see.
	addsCapability := slices.ContainsFunc(config.GetCapAdd(), func(c string) bool { return c != "NET_BIND_SERVICE" })

	return needed.
		addIf(user == "root" || user == "0", AllowPrivileged, "user").
		addIf(config.GetHostPid(), AllowPrivileged, "pid_mode").
		addIf(config.GetHostIpc(), AllowPrivileged, "ipc_mode").
		addIf(addsCapability, AllowPrivileged, "cap_add")
}
