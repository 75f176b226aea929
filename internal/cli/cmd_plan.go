package cli

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// maxListedSteps is how many steps `plan` lists without --json.
const maxListedSteps = 50

func planCommand() *command {
	return &command{
		name:    "plan",
		args:    "FILE",
		summary: "Show what running a job file would change, and change nothing",
		example: "muster plan examples/web.hcl --var message=changed",
		flags:   queryFlags(jobFileFlags()...),
		run:     runPlan,
	}
}

// runPlan reads the file before it connects, so that a mistake in it is reported even with no cluster.
func runPlan(in *invocation) error {
	job, err := in.readJobFile(in.arg(0))
	if err != nil {
		return err
	}
	query := func(in *invocation, c *client) (*pb.PlanJobResponse, error) {
		return c.PlanJob(in.ctx, &pb.PlanJobRequest{Source: job.Source})
	}
	printText := func(in *invocation, plan *pb.PlanJobResponse) { in.printPlan(plan, job.Spec) }
	return withQuery(query, printText)(in)
}

func (in *invocation) printPlan(plan *pb.PlanJobResponse, spec *pb.JobSpec) {
	in.printPlanDiff(plan)
	in.printPlanSteps(plan.Steps)
	for _, group := range slices.Sorted(maps.Keys(plan.Updates)) {
		in.printf("Group %s is replaced %s.", group, describeUpdate(plan.Updates[group]))
	}
	for _, g := range spec.Groups {
		in.printGroupGuarantees(spec, g)
	}
	in.printUpcoming(spec)
	in.printWarnings(plan.Warnings)
	for _, w := range plan.Waiting {
		in.printf("Waiting: %s", describeWaiting(plan.Job.Name, w))
	}

	isNew := plan.CurrentVersion == nil
	runsNowhere := len(plan.Steps) == 0 && len(plan.Waiting) == 0
	if isNew && runsNowhere && spec.PerNode() && spec.OneOff() {
		in.warnf("no node that is ready suits the job, so its run would fail")
	}
	if !isNew && plan.Effect == pb.Receipt_new_version {
		in.notef("To apply this only if no one changes the job first: muster run --if-version %d %s",
			plan.GetCurrentVersion(), in.arg(0))
	}
}

func (in *invocation) printPlanDiff(plan *pb.PlanJobResponse) {
	name, version := plan.Job.Name, plan.GetCurrentVersion()
	switch {
	case plan.CurrentVersion == nil:
		in.printf("%s is a new job", name)
	case plan.Effect == pb.Receipt_new_version:
		in.printf("%s: version %d -> %d\n", name, version, version+1)
		for _, d := range plan.Diff {
			in.printf("%s  (%s)", formatDiff(d), textIfElse(d.Replaces, "replaces tasks", "in place"))
		}
	default:
		wouldStart := plan.Effect == pb.Receipt_started
		in.printf("%s is unchanged at version %d%s", name, version, textIf(wouldStart, ", and would be started"))
	}
}

var stepActionNames = map[pb.Step_Action]string{
	pb.Step_start:    "start",
	pb.Step_stop:     "stop",
	pb.Step_replace:  "replace",
	pb.Step_in_place: "update in place",
	pb.Step_preempt:  "preempt",
}

// printPlanSteps lists the first steps, and counts all of them.
func (in *invocation) printPlanSteps(steps []*pb.Step) {
	t := newTable("ACTION", "SLOT", "NODE")
	for _, step := range steps[:min(len(steps), maxListedSteps)] {
		node := cmp.Or(step.ToNode, step.FromNode)
		if step.FromNode != "" && step.FromNode != node {
			node = step.FromNode + " -> " + node
		}
		t.addRow(stepActionNames[step.Action], step.Slot, node)
	}
	t.writeSection(in.stdout)

	counts := map[pb.Step_Action]int{}
	for _, step := range steps {
		counts[step.Action]++
	}
	var parts []string
	for _, action := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%d to %s", counts[action], stepActionNames[action]))
	}
	in.printf("\nAllocs: %s.%s", cmp.Or(strings.Join(parts, ", "), "none to change"),
		textIf(len(steps) > maxListedSteps, " The first are listed; --json lists all."))
}

// printGroupGuarantees says what follows from a group's settings for its data and
// for how often it runs, which the job file does not show at a glance.
func (in *invocation) printGroupGuarantees(spec *pb.JobSpec, g *pb.Group) {
	switch {
	case spec.PerNode(): // Its allocs never move.
	case g.Anchored():
		in.printf("Group %s has data on its node (%s), so it stays there unless a command is given --abandon-data.",
			g.Name, g.Data())
	case g.Data() != "":
		in.printf("Group %s has data on its node (%s), so it prefers that node, and leaves the data behind if it has to move.",
			g.Name, g.Data())
	}

	switch {
	case spec.Batch():
		in.printf("Group %s: each task is started %s.", g.Name, describeMaxStarts(g))
	case g.Exclusive():
		in.printf("Group %s never runs two copies of a slot, so an alloc stops before the next starts%s.", g.Name,
			textIf(!g.Disconnect.Replace, ", and is not replaced while its node is silent (replace = false)"))
	}
}

// describeMaxStarts says how often a task that keeps failing is started in one
// run. Restarts on a node and reschedules to another multiply.
func describeMaxStarts(g *pb.Group) string {
	endless := g.Reschedule.Unlimited
	interval := time.Duration(math.MaxInt64) // It becomes the shortest in which attempts are counted.
	if g.Reschedule.Attempts > 0 {
		interval = g.Reschedule.Interval.AsDuration()
	}

	var restarts uint32
	for _, task := range g.Tasks {
		restarts = max(restarts, task.Restart.Attempts)
		if task.Restart.Mode == pb.Restart_wait {
			endless = true
		}
		if task.Restart.Attempts > 0 {
			interval = min(interval, task.Restart.Interval.AsDuration())
		}
	}

	starts := (int(restarts) + 1) * (int(g.Reschedule.Attempts) + 1)
	switch {
	case endless:
		return "again and again until it succeeds"
	case starts == 1:
		return "once"
	default:
		return fmt.Sprintf("at most %d times within %s", starts, textfmt.Duration(interval))
	}
}

// describeUpdate completes a sentence that begins with "the group is replaced".
func describeUpdate(u *pb.Update) string {
	text := "all at once"
	if u.MaxParallel > 0 {
		text = textfmt.Count(u.MaxParallel, "alloc") + " at a time"
	}
	if u.Canary > 0 {
		promoted := textIfElse(u.AutoPromote, "when healthy", "by hand")
		text += fmt.Sprintf(", after canaries (%d) that are promoted %s", u.Canary, promoted)
	}
	if u.AutoRevert {
		text += ", and rolled back if that fails"
	}
	return text
}
