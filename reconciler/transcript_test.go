package reconciler

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// TestTranscripts runs the transcripts in testdata. Each command is followed by what
// the planner did about it, and -rewrite writes that anew. The clock starts on
// Monday 2030-01-07 at 09:00 UTC, and times are shown from the current one.
//
// Commands for jobs:
//
//	run [NAMESPACE/]JOB [type=] [count=] [memory=] [cmd=] [image=] [groups=] [confined=]
//	        The lines below it go in each group. Those that begin with "job:" go
//	        in the job, and those that begin with "task:" make the task.
//	stop|start|restart|promote|purge|pause|resume|trigger JOB
//	revert JOB VERSION, scale JOB COUNT, cancel JOB RUN
//	abandon JOB                 Do as start --abandon-data does.
//	collect JOB                 Delete every alloc that has ended.
//	why|runs|status JOB
//	holds JOB                   Show what each alloc has been given.
//
// For nodes:
//
//	nodes NAME... [memory=] [dc=] [LABEL=]
//	                            Join, or change.
//	equip NODE... [drivers=] [allow=] [volumes=] [networks=] [cores=] [features=]
//	              [private=yes|LACK] [routes=]
//	silence|heal NODE...        Disconnect, or come back.
//	flap|steady NODE...         Begin or cease to count as flapping.
//	offline|online NODE...      Lose or regain the session, within the node's timeout.
//	pulling|pulled|refused NODE...
//	                            Say that of each pull that is not done.
//	cordon|undrain|remove NODE..., drain NODE... [deadline=]
//
// For allocs, which are named SLOT or SLOT@NODE:
//
//	agents [ALLOC...]           The agents do as they were told, once.
//	settle                      They do that, and finish their pulls, until nothing is left to do.
//	begin ALLOC...              It runs, and its health has no verdict yet.
//	sicken ALLOC...             It runs, and is unhealthy.
//	crash ALLOC...              It is down, and about to restart.
//	fail|finish ALLOC...        It has ended.
//	release ALLOC...            Do as alloc stop does.
//	input JOB|ALLOC...          A template has changed.
//
// For the cluster:
//
//	namespace NAME [cpu=] [memory=] [allocs=] [allow=]
//	reset                       Begin again with an empty cluster.
//	wait DURATION               Time passes, and the planner sees each of its alarms.
//	outage DURATION             Time passes with no leader.
//	set-clock DURATION          The leader's clock jumps.
//	elect
//	preemption on|off, keep-versions N, keep-runs N
//
// Any command takes `quietly`, which hides its output. purge, remove and release
// take `abandon-data`.
func TestTranscripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		var tc *testCluster
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			if tc == nil || d.Cmd == "reset" {
				tc = newTestCluster(t)
			}
			tc.t = t
			cmd := parseCommand(tc, d)
			tc.beforeCommit = func(plan Plan) { cmd.out = append(cmd.out, tc.describePlan(plan)...) }

			pulls := tc.describePulls()
			if err := cmd.run(); err != nil {
				return "error: " + err.Error()
			}
			tc.reconcile()
			tc.checkAtRest()
			cmd.out = append(cmd.out, tc.describePullChanges(pulls)...)

			if d.HasArg("quietly") {
				return ""
			}
			return strings.Join(cmd.out, "\n")
		})
	})
}

// command is one command of a transcript.
type command struct {
	*testCluster
	name string
	args []string
	// options holds the arguments of the form KEY=VALUE that have not been used yet.
	options     map[string]string
	abandonData bool
	input       string
	out         lines
}

func parseCommand(tc *testCluster, d *datadriven.TestData) *command {
	cmd := &command{testCluster: tc, name: d.Cmd, options: map[string]string{}, input: d.Input}
	for _, arg := range d.CmdArgs {
		switch {
		case len(arg.Vals) > 0:
			cmd.options[arg.Key] = strings.Join(arg.Vals, ",")
		case arg.Key == "abandon-data":
			cmd.abandonData = true
		case arg.Key != "quietly":
			cmd.args = append(cmd.args, arg.Key)
		}
	}
	return cmd
}

// takeOption removes an option and returns its value.
func (cmd *command) takeOption(name, byDefault string) string {
	value := cmd.options[name]
	delete(cmd.options, name)
	return cmp.Or(value, byDefault)
}

func (cmd *command) takeList(name, byDefault string) []string {
	return strings.FieldsFunc(cmd.takeOption(name, byDefault), func(r rune) bool { return r == ',' })
}

func (cmd *command) number(text string) uint32 {
	n, err := strconv.ParseUint(text, 10, 32)
	cmd.must(err)
	return uint32(n)
}

func (cmd *command) duration(text string) time.Duration {
	d, err := time.ParseDuration(text)
	cmd.must(err)
	return d
}

// run carries out the command. It returns the error that a user would be shown, if any.
func (cmd *command) run() error {
	if action := cmd.jobAction(); action != nil {
		return cmd.changeJob(cmd.args[0], action)
	}
	if apply := cmd.nodeAction(); apply != nil {
		return cmd.forEachArg(apply)
	}
	if apply := cmd.allocAction(); apply != nil {
		return cmd.forEachArg(apply)
	}

	switch cmd.name {
	case "run":
		return cmd.submitJob()
	case "why":
		cmd.showWaiting()
	case "holds":
		cmd.showResources()
	case "runs":
		cmd.showRuns()
	case "status":
		cmd.showStatus()
	case "agents":
		cmd.runAgents(func(a *store.Alloc) bool {
			return len(cmd.args) == 0 || slices.ContainsFunc(cmd.args, func(name string) bool { return isNamed(a, name) })
		})
	case "settle":
		cmd.settle()
	case "wait":
		cmd.wait(cmd.duration(cmd.args[0]))
	case "set-clock":
		cmd.now = cmd.now.Add(cmd.duration(cmd.args[0]))
	case "outage":
		cmd.now = cmd.now.Add(cmd.duration(cmd.args[0]))
		cmd.elect()
	case "elect":
		cmd.elect()
	case "preemption":
		cmd.must(cmd.UpdateSettings(&pb.Settings{Preemption: new(cmd.args[0] == "on")}))
	case "namespace":
		cmd.must(cmd.UpdateNamespace(cmd.args[0], cmd.setNamespace))
	case "keep-versions":
		cmd.must(cmd.UpdateSettings(&pb.Settings{KeepVersions: cmd.number(cmd.args[0])}))
	case "keep-runs":
		cmd.must(cmd.UpdateSettings(&pb.Settings{KeepRuns: cmd.number(cmd.args[0])}))
	case "reset":
		// The caller has made a new cluster.
	default:
		cmd.t.Fatalf("there is no command %q", cmd.name)
	}
	return nil
}

func (cmd *command) forEachArg(apply func(name string) error) error {
	for _, name := range cmd.args {
		if err := apply(name); err != nil {
			return err
		}
	}
	return nil
}

// Commands for jobs.

// jobAction returns what the command does to the job that it names, or nil if
// it is not such a command.
func (cmd *command) jobAction() jobAction {
	return map[string]jobAction{
		"stop":    (*store.Change).StopJob,
		"start":   (*store.Change).Start,
		"restart": (*store.Change).Restart,
		"promote": (*store.Change).Promote,
		"purge":   func(c *store.Change) (pb.Receipt_Effect, error) { return c.PurgeJob(cmd.abandonData) },
		"pause":   func(c *store.Change) (pb.Receipt_Effect, error) { return c.Pause(true) },
		"resume":  func(c *store.Change) (pb.Receipt_Effect, error) { return c.Pause(false) },
		"trigger": func(c *store.Change) (pb.Receipt_Effect, error) { return c.Trigger(&pb.Run{Trigger: pb.Run_manual}) },
		"scale":   func(c *store.Change) (pb.Receipt_Effect, error) { return c.Scale("", cmd.number(cmd.args[1])) },
		"revert":  cmd.revert,
		"cancel":  cmd.cancelRun,
		"abandon": cmd.startAbandoningData,
		"collect": cmd.collectEnded,
	}[cmd.name]
}

// job returns the job that the command names.
func (cmd *command) job() *store.Job { return cmd.Job(keyOf(cmd.args[0])) }

func (cmd *command) revert(c *store.Change) (pb.Receipt_Effect, error) {
	return c.Revert(cmd.job().Versions[cmd.number(cmd.args[1])])
}

func (cmd *command) cancelRun(c *store.Change) (pb.Receipt_Effect, error) {
	for run := range cmd.job().NewestRuns() {
		if run.Number == cmd.number(cmd.args[1]) {
			return c.Cancel(run)
		}
	}
	return pb.Receipt_no_effect, fmt.Errorf("there is no run %s", cmd.args[1])
}

func (cmd *command) startAbandoningData(c *store.Change) (pb.Receipt_Effect, error) {
	cmd.out = append(cmd.out, AbandonData(c)...)
	return c.Start()
}

// collectEnded deletes every ended alloc, as a far more eager collector would.
func (cmd *command) collectEnded(c *store.Change) (pb.Receipt_Effect, error) {
	for _, a := range cmd.allocs() {
		if a.Job.Key == c.Key && a.Ended() {
			c.Collect = append(c.Collect, a.ID)
		}
	}
	cmd.out.addf("collected %s", textfmt.Count(len(c.Collect), "alloc"))
	return pb.Receipt_no_effect, nil
}

func (cmd *command) submitJob() error {
	j := jobFile{
		name:     cmd.args[0],
		kind:     cmd.takeOption("type", "service"),
		groups:   cmd.takeList("groups", "app"),
		count:    int(cmd.number(cmd.takeOption("count", "1"))),
		command:  cmd.takeOption("cmd", "first"),
		memory:   int(cmd.number(cmd.takeOption("memory", "100"))),
		confined: cmd.takeOption("confined", "") != "",
	}
	if image := cmd.takeOption("image", ""); image != "" {
		j.taskHCL = containerHCL(image, j.memory)
	}

	// A transcript may put several settings of a block on one line, which HCL does not allow.
	splitSettings := strings.NewReplacer("{ ", "{\n", " }", "\n}", "; ", "\n")
	for line := range strings.Lines(cmd.input + "\n") {
		line = splitSettings.Replace(line)
		switch prefix, rest, _ := strings.Cut(line, ":"); prefix {
		case "job":
			j.jobHCL += rest
		case "task":
			j.taskHCL += rest
		default:
			j.groupHCL += line
		}
	}

	warnings, err := cmd.submit(j)
	for _, warning := range warnings {
		cmd.out.addf("warning: %s", warning)
	}
	return err
}

func (cmd *command) setNamespace(record *pb.NamespaceRecord) {
	limit := func(name string) *uint32 {
		if text := cmd.takeOption(name, ""); text != "" {
			return new(cmd.number(text))
		}
		return nil
	}
	record.Cpu, record.Memory, record.Allocs = limit("cpu"), limit("memory"), limit("allocs")
	record.Allow = cmd.takeList("allow", "")
}

func (cmd *command) showWaiting() {
	for _, w := range Explain(cmd.State, cmd.job()) {
		cmd.out.addf("%d %s: %s", w.Count, w.Kind, w.Reason)
	}
}

func (cmd *command) showResources() {
	for _, a := range cmd.allocs() {
		if p := a.Placed; a.Job == cmd.job() && a.Wanted() {
			line := fmt.Sprintf("%s: %d MHz, %d MiB, cores %v, addresses %v", describeAlloc(a), p.Cpu, p.Memory, p.Cores, p.Addresses)
			if p.PrivateNetwork {
				line += ", on the private network"
			}
			cmd.out.addf("%s", line)
		}
	}
	slices.Sort(cmd.out)
}

func (cmd *command) showRuns() {
	job := cmd.job()
	for run := range job.NewestRuns() {
		cmd.out = append(cmd.out, describeRun(job.Key, run.Run))
	}
}

func (cmd *command) showStatus() {
	job := cmd.job()
	for _, a := range cmd.allocs() {
		if a.Job == job && a.Assigned() {
			line := fmt.Sprintf("%s on %s v%d %s %s", job.SlotName(a.Slot()), a.Placed.Node, a.Version(), a.State(), a.Cause())
			cmd.out = append(cmd.out, strings.TrimSpace(line))
		}
	}
	slices.Sort(cmd.out)

	if d := job.Deployment; d != nil {
		cmd.out.addf("deployment of v%d %s", d.Version, d.State)
	}
}

// Commands for nodes.

// nodeAction returns what the command does to each node that it names, or nil if it
// is not such a command.
func (cmd *command) nodeAction() func(node string) error {
	editing := func(edit func(*pb.NodeRecord)) func(string) error {
		return infallible(func(node string) { cmd.editNode(node, edit) })
	}

	switch cmd.name {
	case "nodes":
		memory := cmd.number(cmd.takeOption("memory", "1000"))
		datacenter := cmd.takeOption("dc", "dc1")
		labels := cmd.options
		return infallible(func(node string) { cmd.join(node, memory, datacenter, labels) })
	case "equip":
		return editing(cmd.takeOffers())
	case "silence":
		return infallible(cmd.disconnect)
	case "heal":
		return infallible(cmd.reconnect)
	case "offline", "online":
		return infallible(func(node string) { cmd.Note(store.NoteOnline(cmd.name == "online", node)) })
	case "pulling":
		return infallible(func(node string) { cmd.answerPulls(node, pb.PullStatus_pulling, "pulling the image") })
	case "pulled":
		return infallible(func(node string) { cmd.answerPulls(node, pb.PullStatus_pulled, "") })
	case "refused":
		return infallible(func(node string) { cmd.answerPulls(node, pb.PullStatus_failed, "cannot pull the image") })
	case "flap", "steady":
		return editing(func(r *pb.NodeRecord) { r.Flapping = cmd.name == "flap" })
	case "cordon":
		return editing(func(r *pb.NodeRecord) { r.Cordoned = true })
	case "drain":
		deadline := cmd.now.Add(cmd.duration(cmd.takeOption("deadline", "1h")))
		return editing(func(r *pb.NodeRecord) { r.Drain = &pb.Drain{Began: pb.Time(cmd.now), Deadline: pb.Time(deadline)} })
	case "undrain":
		return editing(func(r *pb.NodeRecord) {
			r.Drain = nil
			r.Cordoned = false
		})
	case "remove":
		return func(node string) error {
			return cmd.RemoveNode(node, cmd.now, store.RemovalOptions{Force: true, AbandonData: cmd.abandonData})
		}
	}
	return nil
}

// infallible adapts an action that cannot be refused.
func infallible(action func(name string)) func(string) error {
	return func(name string) error {
		action(name)
		return nil
	}
}

// takeOffers returns an edit that sets what a node offers, as the options of equip say.
func (cmd *command) takeOffers() func(*pb.NodeRecord) {
	drivers := cmd.takeList("drivers", "raw_exec,exec,docker")
	consents := cmd.takeList("allow", "")
	features := cmd.takeList("features", strings.Join(pb.FeatureNames(), ","))
	cores := cmd.number(cmd.takeOption("cores", "4"))

	volumes := map[string]*pb.HostVolume{}
	for _, volume := range cmd.takeList("volumes", "") {
		name, readOnly := strings.CutSuffix(volume, ":ro")
		volumes[name] = &pb.HostVolume{ReadOnly: readOnly}
	}
	networks := map[string]string{}
	for _, network := range cmd.takeList("networks", "") {
		name, address, _ := strings.Cut(network, ":")
		networks[name] = address
	}

	attributes := map[string]string{pb.RoutesAttribute: strings.Join(cmd.takeList("routes", ""), ",")}
	if lack := cmd.takeOption("private", ""); lack == "yes" {
		attributes[pb.PrivateNetworkAttribute] = "true"
	} else {
		attributes[pb.NetworkLackAttribute] = lack
	}

	return func(r *pb.NodeRecord) {
		r.Info.Attributes = attributes
		r.Info.Drivers = drivers
		r.Info.Consents = consents
		r.Info.Features = features
		r.Info.Cores = r.Info.Cores[:cores]
		r.Info.HostVolumes = volumes
		r.Info.HostNetworks = networks
	}
}

// Commands for allocs.

// allocAction returns what the command does to each alloc that it names, or nil if it
// is not such a command.
func (cmd *command) allocAction() func(name string) error {
	reporting := func(state pb.Status_State, health pb.Status_Health) func(string) error {
		return infallible(func(name string) { cmd.report(cmd.assignedAlloc(name), state, health) })
	}

	switch cmd.name {
	case "begin":
		return reporting(pb.Status_running, pb.Status_undecided)
	case "sicken":
		return reporting(pb.Status_running, pb.Status_unhealthy)
	case "fail":
		return reporting(pb.Status_failed, pb.Status_undecided)
	case "finish":
		return reporting(pb.Status_complete, pb.Status_undecided)
	case "crash":
		return infallible(cmd.crash)
	case "input":
		return infallible(cmd.changeInputs)
	case "release":
		return cmd.stopAlloc
	}
	return nil
}

func (cmd *command) crash(name string) {
	a := cmd.assignedAlloc(name)
	cmd.report(a, pb.Status_pending, a.Status.Health)
}

// changeInputs changes a template of the running allocs of a job or a slot.
func (cmd *command) changeInputs(name string) {
	for _, a := range cmd.allocs() {
		selected := a.Job.Key.Name == name || isNamed(a, name)
		if selected && a.Wanted() && a.State() == pb.Alloc_running {
			cmd.changeInput(a)
		}
	}
}

// stopAlloc stops the named alloc that is in its node's set, or if there is none the last attempt.
func (cmd *command) stopAlloc(name string) error {
	named := cmd.allocsWhere(func(a *store.Alloc) bool { return isNamed(a, name) })
	a := slices.MaxFunc(named, byAttempt)
	if slices.ContainsFunc(named, (*store.Alloc).Assigned) {
		a = cmd.assignedAlloc(name)
	}
	return cmd.changeJob(a.Job.Key.Name, func(c *store.Change) (pb.Receipt_Effect, error) {
		return c.StopAlloc(a, cmd.abandonData)
	})
}

// assignedAlloc returns the newest alloc of that name that is in its node's set.
func (cmd *command) assignedAlloc(name string) *store.Alloc {
	named := cmd.allocsWhere(func(a *store.Alloc) bool { return isNamed(a, name) && a.Assigned() })
	if len(named) == 0 {
		cmd.t.Fatalf("there is no live alloc %s", name)
	}
	return slices.MaxFunc(named, func(a, b *store.Alloc) int {
		return cmp.Or(a.Placed.Time.AsTime().Compare(b.Placed.Time.AsTime()), byAttempt(a, b))
	})
}

func byAttempt(a, b *store.Alloc) int { return cmp.Compare(a.Placed.Attempt, b.Placed.Attempt) }

// isNamed reports whether name is the alloc's SLOT or SLOT@NODE.
func isNamed(a *store.Alloc, name string) bool {
	slot := a.Job.SlotName(a.Slot())
	return name == slot || name == slot+"@"+a.Placed.Node
}
