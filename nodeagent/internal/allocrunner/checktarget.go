package allocrunner

import (
	"cmp"
	"context"
	"io"
	"net"
	"net/netip"
	"strconv"

	"muster/nodeagent/internal/check"
	"muster/nodeagent/internal/taskenv"
	"muster/pb"
)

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

	// A port that is given by its number may be that of any program, unless a container publishes it.
	port := g.port(spec.Port)
	target.Container = g.containerBehind(cmp.Or(port, g.portNumbered(number)), number)
	if port != nil && target.Container == nil {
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

// containerBehind returns the running container to which a port is forwarded from that number on the host, or nil.
func (g *taskGroup) containerBehind(port *pb.Port, number uint32) *check.Container {
	if port == nil || g.alloc.Placed.Ports[port.Name] != number {
		return nil
	}
	for _, name := range g.ports.owners().publishers(port.Name) {
		status := g.task(name).status
		if ip, err := netip.ParseAddr(status.Address); err == nil {
			return &check.Container{Address: netip.AddrPortFrom(ip, uint16(cmp.Or(port.To, number))), Pid: int(status.Pid)}
		}
	}
	return nil
}
