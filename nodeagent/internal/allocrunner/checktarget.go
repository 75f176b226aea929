package allocrunner

import (
	"cmp"
	"context"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"muster/nodeagent/internal/check"
	"muster/nodeagent/internal/taskenv"
	"muster/pb"
)

// route is what a check's target takes from tasks that may start and end while the check's own runs on.
type route struct {
	host      string
	publisher uint32 // the pid of the container to which the port is forwarded, or zero
}

func (c *checkRunner) route() route {
	if c.spec.Type == pb.Check_script {
		return route{}
	}
	host, number := c.group.endpoint(c.spec.Port, c.spec.AddressMode, c.spec.Task)
	r := route{host: host}
	if t := c.publisher(number); t != nil {
		r.publisher = t.status.Pid
	}
	return r
}

// target resolves a check against the alloc as it runs now. ctx ends when the check is stopped.
func (c *checkRunner) target(ctx context.Context) check.Target {
	g := c.group
	snapshot := g.taskOrMain(c.spec.Task).snapshot()
	spec := taskenv.Resolve(snapshot.env, c.spec)
	spec.Name = c.spec.Name // a status is matched with its check by the name as typed

	if spec.Type == pb.Check_script {
		argv := append([]string{c.spec.Command}, c.spec.Args...)
		script := func(ctx context.Context, output io.Writer) (int32, error) {
			return snapshot.runScript(ctx, argv, output)
		}
		return check.Target{Spec: spec, Script: script, Redact: snapshot.redact}
	}

	// No status shows these two, so they may hold what the task's templates have set.
	private := taskenv.Resolve(snapshot.fullEnv(), &pb.Check{Headers: c.spec.Headers, Body: c.spec.Body})
	spec.Headers, spec.Body = private.Headers, private.Body

	host, number := g.endpoint(spec.Port, spec.AddressMode, c.spec.Task)
	host = cmp.Or(spec.Address, host)
	target := check.Target{
		Spec:     spec,
		Address:  net.JoinHostPort(host, strconv.Itoa(int(number))),
		OnNode:   host == g.config.Node.Info.Host(),
		ListenIP: g.config.ListenIP,
	}

	if address := g.config.privateAddress(g.alloc); address.IsValid() && g.alloc.Group.Task(c.spec.Task).JoinsGroupNetwork() {
		// The router dials the alloc itself. The host reaches only published ports, and a cluster port may lead to another alloc.
		isChecked := func(p *pb.Port) bool { return p.Name == spec.Port || (p.Cluster && p.Static == number) }
		i := slices.IndexFunc(g.alloc.Group.Ports, isChecked)
		if i >= 0 && spec.AddressMode != pb.AddressMode_container {
			number = g.alloc.Group.InnerPort(g.alloc.Group.Ports[i].Name, g.alloc.Placed)
		}
		if spec.Address == "" && (i >= 0 || spec.AddressMode == pb.AddressMode_container) {
			target.Address = netip.AddrPortFrom(address, uint16(number)).String()
			target.Dial = g.config.Network.Dial
		}
		return target
	}

	// A port that is given by its number may be that of any program, unless a container publishes it.
	if t := c.publisher(number); t != nil {
		target.Container = t.container(g.portNumbered(number), number)
	} else if port := g.port(spec.Port); port != nil {
		guard := &listenerGuard{check: c, owners: g.ports.owners(), port: &heldPort{spec: port, number: number}, stopped: ctx.Err}
		target.Verify = guard.verify
	}
	return target
}

// portNumbered returns the group's port that has that number on the host, or nil.
func (g *taskGroup) portNumbered(number uint32) *pb.Port {
	for name, placed := range g.alloc.Placed.Ports {
		if placed == number {
			return g.port(name)
		}
	}
	return nil
}

// publisher returns the running task to which that number on the host is forwarded, or nil. It prefers the check's own.
func (c *checkRunner) publisher(number uint32) *taskRunner {
	g := c.group
	port := g.portNumbered(number)
	if port == nil {
		return nil
	}
	publishers := g.ports.owners().publishers(port.Name)
	for _, t := range slices.Concat(c.tasks(), g.tasks) {
		if t.status.Pid != 0 && slices.Contains(publishers, t.name) {
			return t
		}
	}
	return nil
}

// container returns where a port that the task publishes at that number leads, or nil if its engine does not say.
func (t *taskRunner) container(port *pb.Port, number uint32) *check.Container {
	ip, err := netip.ParseAddr(t.status.Address)
	if err != nil {
		return nil
	}
	return &check.Container{Address: netip.AddrPortFrom(ip, uint16(cmp.Or(port.To, number))), Pid: int(t.status.Pid)}
}
