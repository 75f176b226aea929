package job

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// The resources of a task that asks for none, in MHz and MiB.
const (
	defaultCPU    = 100
	defaultMemory = 300
)

// signals are those that a task can be sent.
var signals = []string{
	"SIGABRT", "SIGALRM", "SIGCONT", "SIGHUP", "SIGINT", "SIGIO", "SIGKILL", "SIGPIPE", "SIGPROF", "SIGPWR", "SIGQUIT",
	"SIGTERM", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGURG", "SIGUSR1", "SIGUSR2", "SIGVTALRM", "SIGWINCH", "SIGXCPU", "SIGXFSZ",
}

var userPattern = regexp.MustCompile(`^[^\s:]+(:[^\s:]+)?$`)

func (s scope) completeTask(g *pb.Group, t *pb.Task) {
	// The name becomes a directory, beside the ones that an alloc has for itself.
	if strings.ContainsAny(t.Name, `/\`) || slices.Contains([]string{".", "..", ".inputs", "alloc"}, t.Name) {
		s.errorf(self, `%q cannot be a task's name: it must not hold a slash, or be ".", "..", ".inputs" or "alloc"`, t.Name)
	}

	restart, resources := ensure(&t.Restart), ensure(&t.Resources)
	s.child("restart", restart).completeRestart(restart)
	s.child("resources", resources).completeResources(resources)
	s.completeDriver(g, t)
	s.checkUser(t)
	s.completeLifecycle(t)
	s.completeArtifacts(t)
	s.completeTemplates(t)
	for i, m := range t.VolumeMounts {
		s.element("volume_mounts", i, m).completeVolumeMount(g, t, m)
	}
	s.checkPayloadFile(t)

	defaultDuration(&t.KillTimeout, 5*time.Second)
	if s.isSet("kill_signal") {
		t.KillSignal = s.signal("kill_signal", t.KillSignal)
	} else if !driverOf(t).container {
		t.KillSignal = "SIGINT"
	}

	logs := ensure(&t.Logs)
	logs.MaxFiles = cmp.Or(logs.MaxFiles, 10)
	logs.MaxFileSize = cmp.Or(logs.MaxFileSize, 10)
}

func (s scope) completeResources(r *pb.Resources) {
	if r.Cores == 0 {
		r.Cpu = cmp.Or(r.Cpu, defaultCPU)
	} else if s.isMentioned("cpu") {
		s.errorf("cores", "give either cpu or cores")
	}
	r.Memory = cmp.Or(r.Memory, defaultMemory)
	if r.MemoryMax > 0 {
		s.check("memory_max", CheckMemoryMax(r, s.name("memory_max"), r.MemoryMax))
	}
}

// CheckMemoryMax says whether a task with those resources may have that limit on
// its memory, given in the setting of that name. Zero is no limit of its own.
func CheckMemoryMax(r *pb.Resources, name string, limit uint32) error {
	if memory := cmp.Or(r.GetMemory(), defaultMemory); limit > 0 && limit < memory {
		return fmt.Errorf("%s must be at least the task's memory, which is %d", name, memory)
	}
	return nil
}

func (s scope) checkUser(t *pb.Task) {
	s.checkResolved("user", t.User)
	if t.User != "" && !IsUnresolved(t.User) && !userPattern.MatchString(t.User) {
		s.errorf("user", `user must be a name or a number, with a group after a colon if need be, such as "app" or "1000:1000"`)
	}
}

func (s scope) completeLifecycle(t *pb.Task) {
	l := t.Lifecycle
	if l == nil {
		return
	}

	lifecycle := s.child("lifecycle", l)
	lifecycle.require("hook")
	if l.Sidecar && l.Hook == pb.Lifecycle_poststop {
		lifecycle.warnf("sidecar", "sidecar has no effect: a poststop task has nothing to run beside")
		l.Sidecar = false
	}
	if t.Leader {
		s.errorf("leader", "a task with a lifecycle block cannot lead the others; remove one of the two")
	}
}

// signal returns the stored form of a signal's name: in upper case, and with SIG.
func (s scope) signal(field, typed string) string {
	name := "SIG" + strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(typed)), "SIG")
	if !slices.Contains(signals, name) {
		hint := textfmt.Suggest(name, signals, `; use a name such as "SIGTERM"`)
		s.errorf(field, "%s is not a signal that a task can be sent%s", name, hint)
	}
	return name
}
