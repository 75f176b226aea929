package cli

// This file has the commands that list, launch and cancel the runs of a batch job.

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// maxListedRuns is how many runs `runs` lists without --all or --json.
const maxListedRuns = 30

func runsCommand() *command {
	return &command{
		name:    "runs",
		args:    "JOB",
		summary: "List a batch job's runs, and what became of each due time",
		example: "muster runs backup",
		flags:   queryFlags(boolFlag("all", "list every run that is on record")),
		run:     withQuery(listRuns, (*invocation).printRuns),
	}
}

func listRuns(in *invocation, c *client) (*pb.ListRunsResponse, error) {
	req := &pb.ListRunsRequest{Job: in.jobArg()}
	if !in.Bool("all") && !in.Bool("json") {
		req.PageSize = maxListedRuns
	}
	return c.ListRuns(in.ctx, req)
}

func (in *invocation) printRuns(list *pb.ListRunsResponse) {
	if len(list.Runs) == 0 {
		in.notef("There are no runs yet. `muster trigger %s` starts one.", in.arg(0))
		return
	}
	runTable(list.Runs).write(in.stdout)
	if list.RunsOmitted > 0 {
		in.notef("%d older ones are not shown; add --all", list.RunsOmitted)
	}
}

func runTable(runs []*pb.Run) *table {
	t := newTable("RUN", "DUE", "BY", "VERSION", "STATE", "DONE", "TOOK", "NODE", "ATTEMPTS", "EXIT", "CAUSE")
	for _, r := range runs {
		var nodes []string
		var attempts uint32
		for _, result := range r.Results {
			nodes = append(nodes, result.NodeName)
			attempts = max(attempts, result.Attempts)
		}
		slices.Sort(nodes)
		code, exited := runExitCode(r)

		t.addRow(
			shortID(r.Id),
			formatTime(r.Due),
			cmp.Or(r.By, r.Trigger.String()),
			formatUint(r.Version),
			r.State.String(),
			textIf(r.Slots > 1, fmt.Sprintf("%d/%d", r.SlotsSucceeded, r.Slots)),
			formatRunDuration(r),
			textfmt.JoinFirst(slices.Compact(nodes), 2),
			formatNonZero(attempts),
			textIf(exited, strconv.Itoa(code)),
			r.Cause,
		)
	}
	return t
}

func triggerCommand() *command {
	return &command{
		name:    "trigger",
		args:    "JOB",
		summary: "Run a batch job now, follow it, and exit with its code",
		example: "muster trigger backup\nmuster trigger report --meta month=2030-01",
		flags: jobChangeFlags(
			&cli.StringSliceFlag{Name: "meta", Usage: "give a parameterized job `KEY=VALUE`", KeepSpace: true},
			&cli.StringFlag{Name: "payload", Usage: "give it the content of `FILE`, or of standard input for -"},
		),
		run: withJobChange(triggerJob),
	}
}

func triggerJob(in *invocation, c *client) (*pb.JobChange, error) {
	req := &pb.TriggerJobRequest{Job: in.jobArg(), RequestId: newRequestID(), Meta: map[string]string{}}
	for _, entry := range in.StringSlice("meta") {
		key, value, ok := strings.Cut(entry, "=")
		if !ok {
			return nil, flagErrorf("meta", "must be KEY=VALUE, not %q", entry)
		}
		req.Meta[strings.TrimSpace(key)] = value
	}
	if in.IsSet("payload") {
		_, payload, err := in.readFile(in.String("payload"))
		if err != nil {
			return nil, err
		}
		req.Payload = payload
	}
	return c.TriggerJob(in.ctx, req)
}

func cancelCommand() *command {
	return &command{
		name:    "cancel",
		args:    "RUN",
		summary: "Stop a run, waiting or live",
		example: "muster cancel 4f1c",
		flags:   append(followFlags(), dataDirFlag()),
		run:     withClient(cancelRun),
	}
}

func cancelRun(in *invocation, c *client) error {
	change, err := c.CancelRun(in.ctx, &pb.IdRequest{Id: in.arg(0), RequestId: newRequestID()})
	if err != nil {
		return err
	}
	id := change.Receipt.Run

	state := "being cancelled"
	if !in.Bool("detach") {
		run, err := in.awaitRun(c, id, func(*pb.RunStatus) error { return nil })
		if err != nil {
			return err
		}
		state = run.State.String()
	}
	in.printf("%s: run %s %s", change.Job.Name, shortID(id), state)
	return nil
}
