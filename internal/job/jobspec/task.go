package jobspec

import (
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2/hclsyntax"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// The most that one task may ask for, so that a group's sum fits its type.
const maxResource = 1 << 26

var signals = strings.Fields(`SIGABRT SIGALRM SIGCONT SIGHUP SIGINT SIGIO SIGKILL SIGPIPE SIGPROF SIGPWR SIGQUIT
	SIGTERM SIGTSTP SIGTTIN SIGTTOU SIGURG SIGUSR1 SIGUSR2 SIGVTALRM SIGWINCH SIGXCPU SIGXFSZ`)

var userName = regexp.MustCompile(`^[^\s:]+(:[^\s:]+)?$`)

// asGroup returns the group that a task directly inside a job stands for.
func (b *block) asGroup() *block {
	task := &hclsyntax.Block{Type: "task", Labels: []string{b.label}, Body: b.body, TypeRange: b.at}
	group := b.inner("group", b.at, &hclsyntax.Body{Blocks: hclsyntax.Blocks{task}})
	group.what, group.label = b.what, b.label
	return group
}

// task reads all but the task's services, and leaves done to the caller.
func (b *block) task(spec *pb.JobSpec, g *pb.Group, meta map[string]string, groupRestart *block) *pb.Task {
	t := &pb.Task{
		Name:        b.label,
		Env:         b.textMap("env", nil),
		Meta:        b.textMap("meta", meta),
		Restart:     restart(spec, groupRestart, b.one("restart")),
		Resources:   &pb.Resources{Cpu: 100, Memory: 300},
		Logs:        &pb.Logs{MaxFiles: 10, MaxFileSize: 10},
		KillSignal:  "SIGINT",
		KillTimeout: seconds(5),
	}
	// The name becomes a directory beside the one called alloc.
	if strings.ContainsAny(t.Name, `/\`) || slices.Contains([]string{".", "..", ".inputs", "alloc"}, t.Name) {
		b.fail(b.at, `%q cannot be a task's name: it must not hold a slash, or be ".", "..", ".inputs" or "alloc"`, t.Name)
	}
	if resources := b.one("resources"); resources != nil {
		resources.resources(g, t)
	}
	b.driver(g, t)
	if b.text("user", &t.User); unresolved(t.User) {
		b.resolvedHere("user", t.User)
	} else if t.User != "" && !userName.MatchString(t.User) {
		b.fail(b.where("user"), `user must be a name or a number, with a group after a colon if need be, such as "app" or "1000:1000"`)
	}
	b.role(t)
	for _, child := range b.atMost(maxInputs, b.all("artifact")) {
		a := child.artifact()
		if t.Artifacts = append(t.Artifacts, a); a.Chown && t.GetDocker() != nil && strings.IndexAny(t.User, "0123456789") != 0 {
			b.warn(child.where("chown"), "chown has no effect, as only the image knows the container's user; give the task a user by number")
		}
	}
	b.templates(t)
	b.volumeMounts(g, t)
	b.noConsul()
	b.payloadFile(spec, t)
	b.duration("kill_timeout", &t.KillTimeout, 0)
	b.duration("shutdown_delay", &t.ShutdownDelay, 0)
	b.signal("kill_signal", &t.KillSignal)
	if logs := b.one("logs"); logs != nil {
		logs.number("max_files", &t.Logs.MaxFiles, 1, 1000)
		logs.number("max_file_size", &t.Logs.MaxFileSize, 1, 2048)
		logs.boolean("disabled", &t.Logs.Disabled)
		if enabled := !t.Logs.Disabled; logs.has("enabled") {
			logs.boolean("enabled", &enabled)
			t.Logs.Disabled = !enabled
		}
		logs.done()
	}
	return t
}

func (b *block) signal(setting string, dst *string) {
	if !b.text(setting, dst) {
		return
	}
	if *dst = "SIG" + strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(*dst)), "SIG"); !slices.Contains(signals, *dst) {
		b.fail(b.where(setting), "%s is not a signal that a task can be sent%s", *dst, textfmt.Suggest(*dst, signals, `; use a name such as "SIGTERM"`))
	}
}

func (b *block) resources(g *pb.Group, t *pb.Task) {
	r := t.Resources
	b.number("cpu", &r.Cpu, 1, maxResource)
	b.number("memory", &r.Memory, 1, maxResource)
	b.memoryMax("memory_max", r)
	if b.number("cores", &r.Cores, 0, 4096); r.Cores > 0 {
		if r.Cpu = 0; b.has("cpu") {
			b.fail(b.where("cores"), "give either cpu or cores")
		}
	}
	b.noEffect("disk", "disk is reserved by the group's ephemeral_disk")
	b.noEffect("iops", "it is not scheduled")
	if network := b.one("network"); network != nil {
		network.taskNetwork(g, t.Name)
	}
	b.done()
}

func (b *block) memoryMax(setting string, r *pb.Resources) {
	var limit uint32
	if b.equals(setting, -1) {
		limit = maxResource
	} else if b.number(setting, &limit, 0, maxResource); limit > 0 && limit < r.Memory {
		b.fail(b.where(setting), "%s must be at least the task's memory, which is %d", setting, r.Memory)
	}
	r.MemoryMax = max(r.MemoryMax, limit)
}

// role reads what the task is to the others in its group.
func (b *block) role(t *pb.Task) {
	lifecycle := b.one("lifecycle")
	if b.boolean("leader", &t.Leader); lifecycle == nil {
		return
	}
	l := &pb.Lifecycle{}
	lifecycle.require("hook")
	choice(lifecycle, "hook", &l.Hook, named[pb.Lifecycle_Hook](pb.Lifecycle_Hook_value))
	if lifecycle.boolean("sidecar", &l.Sidecar); l.Sidecar && l.Hook == pb.Lifecycle_poststop {
		b.warn(lifecycle.where("sidecar"), "sidecar has no effect: a poststop task has nothing to run beside")
		l.Sidecar = false
	}
	if lifecycle.done(); t.Leader {
		b.fail(b.where("leader"), "a task with a lifecycle block cannot lead the others; remove one of the two")
	}
	t.Lifecycle = l
}

func (b *block) checkRoles(g *pb.Group, tasks []*block) {
	var leader *pb.Task
	for i, t := range g.Tasks {
		if t.Leader && leader != nil {
			b.fail(tasks[i].where("leader"), "the group has a leader already, which is %q", leader.Name)
		} else if t.Leader {
			leader = t
		}
	}
	if len(tasks) > 0 && !slices.ContainsFunc(g.Tasks, func(t *pb.Task) bool { return t.Lifecycle == nil }) {
		b.fail(b.at, "every task of the group has a lifecycle block, so there is no main task for them to run around; remove one")
	}
}
