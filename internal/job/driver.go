package job

import (
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/internal/job/capability"
	"muster/pb"
)

// driver holds what the model must know of a driver beyond its config message.
// The zero value describes a plain process on the host, so such a driver needs no
// case in driverOfConfig.
type driver struct {
	// ownFiles says that a task has its own view of the file system, so that it
	// can mount volumes and have its own resolver.
	ownFiles bool
	// container says that a task has an image, which chooses its command, its user
	// and its kill signal, and that it can join a bridge network.
	container bool

	// noEffect is like NoEffect, for the driver's config.
	noEffect func(config proto.Message, field string) string
	// complete applies the driver's own defaults and rules. The scope is that of the config.
	complete func(s scope, g *pb.Group, t *pb.Task)
	// ownAddress, if set, reports whether a task with that config is meant to be reached at an address of its own.
	ownAddress func(config proto.Message) bool
	// zeroFields are the paths in the config at which zero is a value, and the default is another.
	zeroFields []string
}

func driverOf(t *pb.Task) driver { return driverOfConfig(t.DriverConfig()) }

func driverOfConfig(config proto.Message) driver {
	switch config.(type) {
	case *pb.Exec:
		return driver{ownFiles: true}
	case *pb.Docker:
		return dockerDriver()
	}
	return driver{}
}

// These are the settings that mean the same in the config of any driver. The
// generated getters satisfy them, so a config gets their rules by having the fields.
type (
	commandConfig interface{ GetCommand() string }
	workDirConfig interface{ GetWorkDir() string }
	capConfig     interface {
		GetCapAdd() []string
		GetCapDrop() []string
	}
)

// completeDriver checks a task's driver and its config. Its scope is the task.
func (s scope) completeDriver(g *pb.Group, t *pb.Task) {
	if t.Driver == nil {
		if s.setting("driver").Presence != NoValue {
			s.missing("driver")
		}
		return
	}

	config := s.child(t.DriverName(), t.DriverConfig())
	driver := driverOfConfig(config.message)
	if c, ok := config.message.(commandConfig); ok && !driver.container {
		config.checkCommand(c.GetCommand())
	}
	if c, ok := config.message.(workDirConfig); ok && !isAbsolute(c.GetWorkDir()) && config.isSet("work_dir") {
		config.errorf("work_dir", "work_dir must be an absolute path")
	}
	if c, ok := config.message.(capConfig); ok {
		config.completeCapabilities("cap_add", c.GetCapAdd())
		config.completeCapabilities("cap_drop", c.GetCapDrop())
	}
	if driver.complete != nil {
		driver.complete(config, g, t)
	}
}

func (s scope) checkCommand(command string) {
	if strings.TrimSpace(command) == "" && s.require("command") {
		s.errorf("command", "command is empty; name the program to run")
	}
}

// completeCapabilities puts each name in its stored form: in upper case, with no CAP_.
func (s scope) completeCapabilities(field string, names []string) {
	for i, typed := range names {
		name := strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(typed)), "CAP_")
		if name != capability.All && !slices.Contains(capability.Names, name) {
			known := append([]string{capability.All}, capability.Names...)
			s.errorf(field, "Linux has no capability %q%s", typed, textfmt.Suggest(name, known, `; use a name such as "NET_ADMIN"`))
			return
		}
		names[i] = name
	}
}
