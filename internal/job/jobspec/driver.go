package jobspec

import (
	"path"
	"slices"
	"strings"

	"muster/internal/base/textfmt"
	"muster/internal/job/capability"
	"muster/pb"
)

// drivers holds the reader of each driver's config block.
var drivers = map[string]func(*block, *pb.Group, *pb.Task){"raw_exec": (*block).rawExec, "exec": (*block).exec, "docker": (*block).docker}

func (b *block) driver(g *pb.Group, t *pb.Task) {
	var read func(*block, *pb.Group, *pb.Task)
	b.require("driver")
	choice(b, "driver", &read, drivers)
	config := b.one("config")
	switch {
	case read == nil:
	case config == nil && !b.has("config"):
		b.fail(b.at, `the task needs a config block, such as: config { command = "/bin/date" }`)
	case config != nil:
		read(config, g, t)
		config.done()
	}
}

func (b *block) process(command *string, args *[]string, workDir *string) {
	b.require("command")
	if b.text("command", command) && strings.TrimSpace(*command) == "" {
		b.fail(b.where("command"), "command is empty; name the program to run")
	}
	b.texts("args", args)
	b.workDir(workDir)
}

func (b *block) workDir(dst *string) {
	if b.text("work_dir", dst) && !path.IsAbs(*dst) && !strings.HasPrefix(*dst, "${") {
		b.fail(b.where("work_dir"), "work_dir must be an absolute path")
	}
}

func (b *block) rawExec(_ *pb.Group, t *pb.Task) {
	c := &pb.RawExec{}
	b.process(&c.Command, &c.Args, &c.WorkDir)
	choice(b, "fallback", &c.OrExec, map[string]bool{"exec": true})
	t.Driver = &pb.Task_RawExec{RawExec: c}
}

func (b *block) exec(_ *pb.Group, t *pb.Task) {
	c, modes := &pb.Exec{}, map[string]bool{"private": false, "host": true}
	b.process(&c.Command, &c.Args, &c.WorkDir)
	choice(b, "pid_mode", &c.HostPid, modes)
	choice(b, "ipc_mode", &c.HostIpc, modes)
	c.CapAdd, c.CapDrop = b.capabilities("cap_add"), b.capabilities("cap_drop")
	t.Driver = &pb.Task_Exec{Exec: c}
}

var capabilities = append([]string{capability.All}, capability.Names...)

func (b *block) capabilities(setting string) (names []string) {
	b.texts(setting, &names)
	for i, typed := range names {
		if names[i] = strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(typed)), "CAP_"); !slices.Contains(capabilities, names[i]) {
			b.fail(b.where(setting), "Linux has no capability %q%s", typed, textfmt.Suggest(names[i], capabilities, `; use a name such as "NET_ADMIN"`))
			break
		}
	}
	return names
}
