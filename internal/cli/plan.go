package cli

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// stepsShown is how many steps `plan` lists without --json.
const stepsShown = 50

func planCommand() *command {
	return &command{
		name: "plan", words: "FILE", summary: "Show what running a job file would change, and change nothing", example: "muster plan examples/web.hcl --var message=changed",
		flags: readFlags(fileFlags()...),
		run: func(in *invocation) error {
			file, err := in.readJob(in.arg(0))
			if err != nil {
				return err
			}
			return showing(func(in *invocation, c *client) (*pb.PlanJobResponse, error) {
				return c.PlanJob(in.ctx, &pb.PlanJobRequest{Source: file.Source})
			}, func(in *invocation, plan *pb.PlanJobResponse) { in.printPlan(plan, file.Spec) })(in)
		},
	}
}

var actionWords = map[pb.Step_Action]string{
	pb.Step_start: "start", pb.Step_stop: "stop", pb.Step_replace: "replace", pb.Step_in_place: "update in place", pb.Step_preempt: "preempt",
}

func (in *invocation) printPlan(plan *pb.PlanJobResponse, spec *pb.JobSpec) {
	name, version := plan.Job.Name, plan.GetCurrentVersion()
	switch {
	case plan.CurrentVersion == nil:
		in.print("%s is a new job", name)
	case plan.Effect == pb.Receipt_new_version:
		in.print("%s: version %d -> %d\n", name, version, version+1)
		for _, d := range plan.Diff {
			in.print("%s  (%s)", diffLine(d), cmp.Or(when(d.Replaces, "replaces tasks"), "in place"))
		}
	default:
		in.print("%s is unchanged at version %d%s", name, version, when(plan.Effect == pb.Receipt_started, ", and would be started"))
	}

	steps, counts := newTable("ACTION", "SLOT", "NODE"), map[pb.Step_Action]int{}
	for i, step := range plan.Steps {
		if counts[step.Action]++; i < stepsShown {
			moves := step.FromNode != "" && step.ToNode != "" && step.FromNode != step.ToNode
			steps.add(actionWords[step.Action], step.Slot, when(moves, step.FromNode+" -> ")+cmp.Or(step.ToNode, step.FromNode))
		}
	}
	steps.section(in.out)

	var parts []string
	for _, action := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%d to %s", counts[action], actionWords[action]))
	}
	in.print("\nAllocs: %s.%s", cmp.Or(strings.Join(parts, ", "), "none to change"),
		when(len(plan.Steps) > stepsShown, " The first are listed; --json lists all."))
	for _, group := range slices.Sorted(maps.Keys(plan.Updates)) {
		in.print("Group %s is replaced %s.", group, pace(plan.Updates[group]))
	}
	for _, g := range spec.Groups {
		if g.Anchored() && !spec.PerNode() {
			in.print("Group %s has data on its node (%s), so it stays there unless a command is given --abandon-data.", g.Name, g.Data())
		} else if g.Data() != "" && !spec.PerNode() {
			in.print("Group %s has data on its node (%s), so it prefers that node, and leaves the data behind if it has to move.", g.Name, g.Data())
		}
		if spec.Batch() {
			in.print("Group %s: each task is started %s.", g.Name, mostStarts(g))
		} else if g.Exclusive() {
			in.print("Group %s never runs two copies of a slot, so an alloc stops before the next starts%s.", g.Name,
				when(!g.Disconnect.Replace, ", and is not replaced while its node is silent (replace = false)"))
		}
	}
	in.printUpcoming(spec)
	in.warn(plan.Warnings)
	for _, w := range plan.Waiting {
		in.print("Waiting: %s", waitingLine(name, w))
	}
	if spec.PerNode() && spec.OneOff() && plan.CurrentVersion == nil && len(plan.Steps)+len(plan.Waiting) == 0 {
		in.say("warning: no node that is ready suits the job, so its run would fail")
	}
	if plan.Effect == pb.Receipt_new_version && plan.CurrentVersion != nil {
		in.say("To apply this only if no one changes the job first: muster run --if-version %d %s", version, in.arg(0))
	}
}

// mostStarts says how often failing work is tried in one run.
func mostStarts(g *pb.Group) string {
	var restarts uint32
	endless, within := g.Reschedule.Unlimited, g.Reschedule.Interval.AsDuration()
	if g.Reschedule.Attempts == 0 {
		within = math.MaxInt64
	}
	for _, t := range g.Tasks {
		restarts, endless = max(restarts, t.Restart.Attempts), endless || t.Restart.Mode == pb.Restart_wait
		if t.Restart.Attempts > 0 {
			within = min(within, t.Restart.Interval.AsDuration())
		}
	}
	switch most := (int(restarts) + 1) * (int(g.Reschedule.Attempts) + 1); {
	case endless:
		return "again and again until it succeeds"
	case most == 1:
		return "once"
	default:
		return fmt.Sprintf("at most %d times within %s", most, textfmt.Duration(within))
	}
}

func pace(u *pb.Update) string {
	text := cmp.Or(when(u.MaxParallel == 0, "all at once"), textfmt.Count(u.MaxParallel, "alloc")+" at a time")
	if u.Canary > 0 {
		text += fmt.Sprintf(", after canaries (%d) that are promoted %s", u.Canary, cmp.Or(when(u.AutoPromote, "when healthy"), "by hand"))
	}
	return text + when(u.AutoRevert, ", and rolled back if that fails")
}
