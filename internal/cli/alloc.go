package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"muster/pb"
)

func allocCommand() *command {
	return group("alloc", "Look at one alloc, or stop it", &command{
		name: "status", words: "ALLOC", summary: "Show an alloc with its tasks, what they use, and its checks", example: "muster alloc status 4f1c",
		flags: []cli.Flag{jsonFlag(), dataDirFlag()},
		run: showing(func(in *invocation, c *client) (*pb.AllocStatus, error) {
			return c.GetAlloc(in.ctx, &pb.GetAllocRequest{Id: in.arg(0), Usage: true})
		}, (*invocation).printAlloc),
	}, &command{
		name: "stop", words: "ALLOC", summary: "Stop an alloc, so that another takes its slot; also ends an orphan, or gives up one on a silent node",
		example: "muster alloc stop 4f1c",
		flags:   []cli.Flag{abandonFlag("let its slot start on another node, without its data; the alloc may have ended"), dataDirFlag()},
		run: connected(func(in *invocation, c *client) error {
			change, err := c.StopAlloc(in.ctx, &pb.IdRequest{Id: in.arg(0), RequestId: requestID(), AbandonData: in.Bool("abandon-data")})
			if err == nil {
				in.print("%s: alloc %s is told to stop", change.Job.Name, in.arg(0))
				in.warn(change.Warnings)
			}
			return err
		}),
	})
}

func (in *invocation) printAlloc(s *pb.AllocStatus) {
	a, t := s.Alloc, newTable()
	t.field("Alloc", a.Id)
	t.field("Slot", fmt.Sprintf("%s, attempt %d%s", a.Slot, a.Attempt, when(a.Canary, ", a canary")))
	t.field("Namespace", unlessDefault(a.Namespace))
	t.field("Run", a.Run)
	t.field("Node", fmt.Sprintf("%s, with a score of %d", a.NodeName, a.Score))
	t.field("Version", number(a.Version))
	t.field("State", allocState(a))
	t.field("Health", health(a))
	t.field("Cause", a.Cause)
	t.field("Created", fmt.Sprintf("%s (%s ago)", clock(a.Created), age(a.Created)))
	t.field("Resources", fmt.Sprintf("%d MHz, %d MiB", s.Resources.Cpu, s.Resources.Memory))
	t.field("Ports", pairs(a.Ports))
	t.field("Usage", when(s.NoUsage != "", "unknown, as "+s.NoUsage))
	t.write(in.out)

	tasks := newTable("TASK", "STATE", "FOR", "PID", "CPU", "MEMORY", "RESTARTS", "LAST FAILURE")
	for _, task := range a.Tasks {
		var cpu, memory string
		for _, u := range s.Usage {
			if u.Task == task.Name {
				cpu = fmt.Sprintf("%d%% (%d MHz)", u.CpuPercent, u.CpuMhz)
				memory = fmt.Sprintf("%.1f of %d MiB", u.MemoryMib, u.MemoryLimitMib)
			}
		}
		tasks.add(task.Name, task.State.String(), age(task.Since), when(task.Pid != 0, number(task.Pid)), cpu, memory, number(task.Restarts), task.Cause)
	}
	tasks.section(in.out)

	services := newTable("SERVICE", "ADDRESS", "TAGS")
	for _, service := range s.Services {
		services.add(service.Name, cmp.Or(a.Ports[service.Port], service.Port), strings.Join(service.Tags, " "))
	}
	services.section(in.out)

	checks := newTable("CHECK", "STATE", "OUTPUT")
	for _, check := range a.Checks {
		checks.add(check.Name, cmp.Or(when(check.Passing, "passing"), when(check.Output == "", "pending"), "failing"), check.Output)
	}
	checks.section(in.out)
}
