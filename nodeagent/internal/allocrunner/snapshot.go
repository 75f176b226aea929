package allocrunner

import (
	"cmp"
	"context"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/taskenv"
	"muster/nodeagent/internal/template"
	"muster/pb"
)

// taskSnapshot is a task as it was at one pass of the loop. It holds nothing that the loop changes, so helpers may use it.
type taskSnapshot struct {
	config *Config
	alloc  *Alloc
	spec   *pb.Task // as this node runs it
	driver driver.Handle
	dir    allocdir.TaskDir
	env    *taskenv.Env // without the variables that templates set
	mhz    uint32
	cores  []uint32
}

func (t *taskRunner) snapshot() *taskSnapshot {
	config, alloc := t.group.config, t.group.alloc
	spec := t.spec().ForNode(config.Node.Info)
	s := &taskSnapshot{
		config: config,
		alloc:  alloc,
		spec:   spec,
		driver: t.driver,
		dir:    config.dir(alloc.ID()).Task(t.name),
		mhz:    cmp.Or(spec.Resources.Cpu, spec.Resources.Cores*config.CoreMHz),
		cores:  alloc.Group.CoresOf(spec, alloc.Placed),
	}
	s.env = taskenv.New(taskenv.Params{
		Node:       config.Node,
		Assignment: alloc.Assignment,
		Job:        alloc.Job,
		Group:      alloc.Group,
		Task:       spec,
		Attempt:    t.progress.Attempt,
		Dir:        s.dir,
		Filesystem: t.driver.Filesystem,
		MHz:        s.mhz,
		Cores:      s.cores,
	})
	return s
}

// fullEnv returns the environment with the variables that the task's templates have set.
// A task may remove such a file once it has read it, and its values are then left out.
func (s *taskSnapshot) fullEnv() *taskenv.Env {
	env, err := template.LoadEnv(s.spec.Templates, s.env, s.dir)
	if err != nil {
		return s.env
	}
	return env
}

// redact takes the values of the task's templates out of what it, or a script beside it, has printed.
func (s *taskSnapshot) redact(text string) string {
	if len(s.spec.Templates) == 0 {
		return text
	}
	return s.fullEnv().Redact(text)
}

// owner returns the ids of the task's user. An id is -1 if it is the agent's, or if only an image knows it.
func (s *taskSnapshot) owner() (uid, gid int) {
	if user, _ := s.driver.User(s.spec); user != nil {
		return int(user.Uid), int(user.Gid)
	}

	// A user that is given by number means the same inside an image, and root can give it files.
	id := func(text string) int {
		if n, err := strconv.ParseUint(text, 10, 31); err == nil && os.Geteuid() == 0 {
			return int(n)
		}
		return -1
	}
	user, group, _ := strings.Cut(s.spec.User, ":")
	return id(user), id(group)
}

// driverTask describes the task to its driver, with every ${name} expanded in env.
func (s *taskSnapshot) driverTask(env *taskenv.Env, user *pb.User) *driver.Task {
	spec := taskenv.Resolve(env, &pb.Task{Driver: s.spec.Driver, Resources: s.spec.Resources, Logs: s.spec.Logs})
	spec.User = s.spec.User
	return &driver.Task{
		Ref:        &pb.TaskRef{Alloc: s.alloc.ID(), Task: s.spec.Name},
		Spec:       spec,
		Namespace:  s.alloc.Job.Namespace,
		Job:        s.alloc.Job.Name,
		Group:      s.alloc.Group.Name,
		Env:        env.List(),
		Dir:        s.dir,
		User:       user,
		Cores:      s.cores,
		MHz:        s.mhz,
		Network:    taskenv.Resolve(env, s.alloc.Group.Network),
		Ports:      s.ports(),
		GroupTasks: s.alloc.Group.Tasks,
		Expand:     env.Expand,
	}
}

func (s *taskSnapshot) ports() map[string]driver.Port {
	if len(s.alloc.Group.Ports) == 0 {
		return nil
	}
	ports := map[string]driver.Port{}
	for _, p := range s.alloc.Group.Ports {
		// A node that goes by a name has no IP here, and so publishes on every address.
		ip, _ := netip.ParseAddr(s.alloc.Placed.Host(p.Name, s.config.Node.Info))
		number := s.alloc.Placed.Ports[p.Name]
		ports[p.Name] = driver.Port{Host: netip.AddrPortFrom(ip, uint16(number)), To: uint16(cmp.Or(p.To, number))}
	}
	return ports
}

// exec runs a command inside the task.
func (s *taskSnapshot) exec(ctx context.Context, command driver.Command) (int32, error) {
	user, err := s.driver.User(s.spec)
	if err != nil {
		return 0, err
	}
	return s.driver.Exec(ctx, s.driverTask(s.fullEnv(), user), command)
}
