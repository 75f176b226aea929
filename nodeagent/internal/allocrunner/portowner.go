package allocrunner

import (
	"context"
	"fmt"
	"slices"

	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/hostport"
	"muster/pb"
)

// portOwners tells an alloc's own sockets from those of other programs. It asks the drivers
// what runs now and holds nothing that the loop changes, so helpers may use it.
type portOwners struct {
	config *Config
	alloc  *Alloc
	tasks  []portUser
}

// portUser is one of the alloc's tasks.
type portUser struct {
	ref       *pb.TaskRef
	driver    driver.Driver
	published []string // the ports that its driver holds for it
}

func newPortOwners(g *taskGroup) *portOwners {
	o := &portOwners{config: g.config, alloc: g.alloc}
	for _, t := range g.tasks {
		user := portUser{ref: t.ref(), driver: t.driver.Driver}
		if publisher, ok := user.driver.(driver.PortPublisher); ok {
			snapshot := t.snapshot()
			user.published = publisher.PublishedPorts(snapshot.driverTask(snapshot.env, nil))
		}
		o.tasks = append(o.tasks, user)
	}
	return o
}

// publishers returns the names of the tasks to which a port is forwarded.
func (o *portOwners) publishers(port string) []string {
	var names []string
	for _, t := range o.tasks {
		if slices.Contains(t.published, port) {
			names = append(names, t.ref.Task)
		}
	}
	return names
}

// heldPort is one of an alloc's ports that another program has.
type heldPort struct {
	spec   *pb.Port
	number uint32
}

func (p *heldPort) String() string {
	return fmt.Sprintf("another program holds port %d (%s)", p.number, p.spec.Name)
}

// findHeld returns a port that has a socket on the host and none of the alloc's, or nil. It prefers a dynamic one.
// It is called on behalf of a task that does not run.
func (o *portOwners) findHeld(ctx context.Context, withStatic bool) *heldPort {
	var static *heldPort
	for _, spec := range o.alloc.Group.Ports {
		port := &heldPort{spec: spec, number: o.alloc.Placed.Ports[spec.Name]}
		switch {
		case spec.Cluster:
		case spec.Static == 0 && o.isHeld(ctx, port):
			return port
		case spec.Static != 0 && withStatic && static == nil && o.isHeld(ctx, port):
			static = port
		}
	}
	return static
}

func (o *portOwners) isHeld(ctx context.Context, port *heldPort) bool {
	// A bind is far cheaper than a search, but could get in the way of another task's.
	if len(o.tasks) == 1 && o.config.Ports.Free(uint16(port.number)) {
		return false
	}
	sockets := o.config.Ports.Sockets(uint16(port.number))
	// The private network publishes a port with no socket.
	if len(sockets) == 0 || (!o.alloc.Placed.PrivateNetwork && o.isPublished(ctx, port.spec.Name)) {
		return false
	}
	if _, ownership := o.find(ctx, sockets); ownership != hostport.NotOwned {
		return false
	}
	// A socket that has gone meanwhile may have been that of a task which has just ended.
	return slices.ContainsFunc(o.config.Ports.Sockets(uint16(port.number)), func(s hostport.Socket) bool {
		return slices.Contains(sockets, s)
	})
}

// isPublished reports whether a driver may hold the port for the alloc now.
func (o *portOwners) isPublished(ctx context.Context, port string) bool {
	for _, t := range o.tasks {
		if !slices.Contains(t.published, port) {
			continue
		}
		process, err := t.driver.Find(ctx, t.ref)
		if err != nil || isRunning(process) {
			return true
		}
		if o.alloc.Group.Network.GetBridge() && t.driver.(driver.PortPublisher).HoldsGroupPorts(ctx, t.ref.Alloc) {
			return true
		}
	}
	return false
}

func isRunning(p *pb.Process) bool { return p.Pid != 0 && p.Exit == nil }

// find says whether the alloc has one of the sockets open, and if so which task has.
func (o *portOwners) find(ctx context.Context, sockets []hostport.Socket) (task string, ownership hostport.Ownership) {
	// A search can miss a socket that passes from a process to its child meanwhile, so only a second one rules it out.
	for range 2 {
		for _, t := range o.tasks {
			ownership = max(ownership, t.owns(ctx, sockets))
			if ownership == hostport.Owned {
				return t.ref.Task, ownership
			}
		}
	}
	if ownership == hostport.Unknown && ctx.Err() == nil && o.ownedByOthers(ctx, sockets) {
		return "", hostport.NotOwned
	}
	return "", ownership
}

func (t portUser) owns(ctx context.Context, sockets []hostport.Socket) hostport.Ownership {
	// Listing all of a task's processes may take a search of the host, which its main one's family mostly saves.
	process, err := t.driver.Find(ctx, t.ref)
	if err == nil && isRunning(process) && hostport.OwnedBy(hostport.Family(int(process.Pid)), sockets) == hostport.Owned {
		return hostport.Owned
	}

	pids, known := t.processes(ctx)
	if !known {
		return hostport.Unknown
	}
	return hostport.OwnedBy(pids, sockets)
}

// processes returns those of the task's processes that are in the host's network.
func (t portUser) processes(ctx context.Context) (pids []int, known bool) {
	if lister, ok := t.driver.(driver.ProcessLister); ok {
		pids, err := lister.Processes(ctx, t.ref)
		return pids, err == nil
	}
	process, err := t.driver.Find(ctx, t.ref)
	if err != nil {
		return nil, false
	}
	if !isRunning(process) || process.Address != "" {
		return nil, true
	}
	pids = hostport.Family(int(process.Pid))
	return pids, len(pids) > 0
}

// ownedByOthers reports whether a process that the agent can look into, and that is surely
// not the alloc's, has one of the sockets open. It searches the whole host.
func (o *portOwners) ownedByOthers(ctx context.Context, sockets []hostport.Socket) bool {
	others := hostport.AllProcesses()
	for _, t := range o.tasks {
		own, known := t.processes(ctx)
		if _, lists := t.driver.(driver.ProcessLister); lists && !known {
			return false
		}
		others = slices.DeleteFunc(others, func(pid int) bool { return slices.Contains(own, pid) })
	}
	return hostport.OwnedBy(others, sockets) == hostport.Owned
}
