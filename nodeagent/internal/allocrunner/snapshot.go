package allocrunner

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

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
	return newSnapshot(t.group.config, t.group.alloc, t.spec(), t.progress.Attempt)
}

func newSnapshot(config *Config, alloc *Alloc, task *pb.Task, attempt uint32) *taskSnapshot {
	spec := task.ForNode(config.Node.Info)
	s := &taskSnapshot{
		config: config,
		alloc:  alloc,
		spec:   spec,
		driver: config.driverOf(task),
		dir:    config.dir(alloc.ID()).Task(spec.Name),
		mhz:    cmp.Or(spec.Resources.Cpu, spec.Resources.Cores*config.CoreMHz),
		cores:  alloc.Group.CoresOf(spec, alloc.Placed),
	}
	s.env = taskenv.New(taskenv.Params{
		Node:        config.Node,
		Assignment:  alloc.Assignment,
		Job:         alloc.Job,
		Group:       alloc.Group,
		Task:        spec,
		Attempt:     attempt,
		Dir:         s.dir,
		Filesystem:  s.driver.Filesystem,
		DefaultUser: s.driver.DefaultUser,
		MHz:         s.mhz,
		Cores:       s.cores,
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

// resolveForDriver returns what a driver is told of a task's spec, with every ${name} expanded.
func resolveForDriver(env *taskenv.Env, spec *pb.Task) *pb.Task {
	resolved := taskenv.Resolve(env, &pb.Task{Driver: spec.Driver, Resources: spec.Resources, Logs: spec.Logs})
	resolved.User = spec.User
	return resolved
}

// withoutArgs returns a copy of a spec's driver, user, resources and logs, in which the driver's config has no args.
func withoutArgs(spec *pb.Task) *pb.Task {
	bare := proto.CloneOf(&pb.Task{Driver: spec.Driver, User: spec.User, Resources: spec.Resources, Logs: spec.Logs})
	config := bare.DriverConfig().ProtoReflect()
	if args := config.Descriptor().Fields().ByName("args"); args != nil {
		config.Clear(args)
	}
	return bare
}

// driverTask describes the task to its driver, with every ${name} expanded in env. It leaves
// out the variables and the arguments, which may be large, and which only a start needs.
func (s *taskSnapshot) driverTask(env *taskenv.Env, user *pb.User) *driver.Task {
	task := &driver.Task{
		Ref:         &pb.TaskRef{Alloc: s.alloc.ID(), Task: s.spec.Name},
		Spec:        resolveForDriver(env, withoutArgs(s.spec)),
		Namespace:   s.alloc.Job.Namespace,
		Job:         s.alloc.Job.Name,
		Group:       s.alloc.Group.Name,
		Dir:         s.dir,
		User:        user,
		Cores:       s.cores,
		MHz:         s.mhz,
		Confined:    s.alloc.Placed.Confined,
		HostVolumes: s.config.Node.Info.HostVolumes,
		Network:     taskenv.Resolve(env, s.alloc.Group.Network),
		Ports:       s.ports(),
		GroupTasks:  s.alloc.Group.Tasks,
		Expand:      env.Expand,
	}
	if address := s.config.privateAddress(s.alloc); address.IsValid() && task.Spec.JoinsGroupNetwork() {
		task.PrivateAddress = address
		task.NetworkNamespace = s.config.Network.Namespace(s.alloc.ID())
		task.Network = withPrivateDNS(task.Network, address)
	}
	return task
}

func (s *taskSnapshot) ports() map[string]driver.Port {
	if len(s.alloc.Group.Ports) == 0 {
		return nil
	}
	ports := map[string]driver.Port{}
	for _, p := range s.alloc.Group.Ports {
		// A node that goes by a name has no IP here, and so publishes on every address.
		ip, _ := netip.ParseAddr(s.alloc.Placed.Host(p.Name, s.config.Node.Info))
		number := p.HostNumber(s.alloc.Placed)
		ports[p.Name] = driver.Port{Host: netip.AddrPortFrom(ip, uint16(number)), To: uint16(cmp.Or(p.To, number))}
	}
	return ports
}

// exec runs a command inside the task.
func (s *taskSnapshot) exec(ctx context.Context, command driver.Command) (int32, error) {
	return s.execIn(ctx, s.fullEnv(), command)
}

// runScript runs a command that the job file gives, with each ${name} resolved as in the task's own command.
func (s *taskSnapshot) runScript(ctx context.Context, typed []string, output io.Writer) (int32, error) {
	env := s.fullEnv()
	argv := make([]string, len(typed))
	for i, arg := range typed {
		argv[i] = env.Expand(arg)
	}
	s.makeExecutable(resolveForDriver(env, withoutArgs(s.spec)), env, argv[0])
	code, err := s.execIn(ctx, env, driver.Command{Argv: argv, Stdout: output, Stderr: output})
	return code, env.RedactError(err)
}

func (s *taskSnapshot) execIn(ctx context.Context, env *taskenv.Env, command driver.Command) (int32, error) {
	user, err := s.driver.User(s.spec)
	if err != nil {
		return 0, err
	}
	if env.Size(&pb.Task{}) > taskenv.MaxSize {
		return 0, errors.New("the task's variables are larger than any command can be given")
	}
	task := s.driverTask(env, user)
	task.Env = env.List()
	return s.driver.Exec(ctx, task, command)
}
