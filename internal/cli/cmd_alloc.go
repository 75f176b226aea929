package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"muster/pb"
)

func allocCommand() *command {
	return commandGroup("alloc", "Look at one alloc, or stop it", allocStatusCommand(), allocStopCommand())
}

func allocStatusCommand() *command {
	return &command{
		name:    "status",
		args:    "ALLOC",
		summary: "Show an alloc with its tasks, what they use, and its checks",
		example: "muster alloc status 4f1c",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withQuery(getAlloc, (*invocation).printAlloc),
	}
}

func getAlloc(in *invocation, c *client) (*pb.AllocStatus, error) {
	return c.GetAlloc(in.ctx, &pb.GetAllocRequest{Id: in.arg(0), Usage: true})
}

func (in *invocation) printAlloc(s *pb.AllocStatus) {
	a := s.Alloc
	t := newTable()
	t.addField("Alloc", a.Id)
	t.addField("Slot", fmt.Sprintf("%s, attempt %d%s", a.Slot, a.Attempt, textIf(a.Canary, ", a canary")))
	t.addField("Namespace", formatNamespace(a.Namespace))
	t.addField("Run", a.Run)
	t.addField("Node", fmt.Sprintf("%s, with a score of %d", a.NodeName, a.Score))
	t.addField("Version", formatUint(a.Version))
	t.addField("State", describeAllocState(a))
	t.addField("Health", describeAllocHealth(a))
	t.addField("Cause", a.Cause+restartCountdown(a))
	t.addField("Created", fmt.Sprintf("%s (%s ago)", formatTime(a.Created), formatAge(a.Created)))
	t.addField("Resources", fmt.Sprintf("%d MHz, %d MiB", s.Resources.Cpu, s.Resources.Memory))
	t.addField("Private address", a.PrivateAddress)
	t.addField("Ports", formatPairs(a.Ports))
	t.addField("Usage", textIf(s.NoUsage != "", "unknown, as "+s.NoUsage))
	t.write(in.stdout)

	taskTable(s).writeSection(in.stdout)

	services := newTable("SERVICE", "ADDRESS", "TAGS")
	for _, service := range s.Services {
		services.addRow(service.Name, cmp.Or(a.Ports[service.Port], service.Port), strings.Join(service.Tags, " "))
	}
	services.writeSection(in.stdout)

	checks := newTable("CHECK", "STATE", "OUTPUT")
	for _, check := range a.Checks {
		checks.addRow(check.Name, describeCheckState(check), check.Output)
	}
	checks.writeSection(in.stdout)
}

func taskTable(s *pb.AllocStatus) *table {
	t := newTable("TASK", "STATE", "FOR", "PID", "CPU", "MEMORY", "RESTARTS", "LAST FAILURE")
	for _, task := range s.Alloc.Tasks {
		var cpu, memory string
		for _, usage := range s.Usage {
			if usage.Task == task.Name {
				cpu = fmt.Sprintf("%d%% (%d MHz)", usage.CpuPercent, usage.CpuMhz)
				memory = fmt.Sprintf("%.1f of %d MiB", usage.MemoryMib, usage.MemoryLimitMib)
			}
		}
		t.addRow(task.Name, task.State.String(), formatAge(task.Since), formatNonZero(task.Pid),
			cpu, memory, formatUint(task.Restarts), task.Cause)
	}
	return t
}

func describeCheckState(check *pb.CheckStatus) string {
	switch {
	case check.Passing:
		return "passing"
	case check.Output == "":
		return "pending"
	default:
		return "failing"
	}
}

func allocStopCommand() *command {
	return &command{
		name:    "stop",
		args:    "ALLOC",
		summary: "Stop an alloc, so that another takes its slot; also ends an orphan, or gives up one on a silent node",
		example: "muster alloc stop 4f1c",
		flags: []cli.Flag{
			abandonFlag("let its slot start on another node, without its data; the alloc may have ended"),
			dataDirFlag(),
		},
		run: withClient(stopAlloc),
	}
}

func stopAlloc(in *invocation, c *client) error {
	req := &pb.IdRequest{Id: in.arg(0), RequestId: newRequestID(), AbandonData: in.Bool("abandon-data")}
	change, err := c.StopAlloc(in.ctx, req)
	if err != nil {
		return err
	}
	in.printf("%s: alloc %s is told to stop", change.Job.Name, req.Id)
	in.printWarnings(change.Warnings)
	return nil
}
