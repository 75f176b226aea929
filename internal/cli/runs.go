package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// runsShown is how many runs `runs` lists without --all or --json.
const runsShown = 30

func runsCommand() *command {
	return &command{
		name: "runs", words: "JOB", summary: "List a batch job's runs, and what became of each due time", example: "muster runs backup",
		flags: readFlags(switchFlag("all", "list every run that is on record")),
		run: connected(func(in *invocation, c *client) error {
			req := &pb.ListRunsRequest{Job: in.jobRef(in.arg(0))}
			if !in.Bool("all") && !in.Bool("json") {
				req.PageSize = runsShown
			}
			list, err := c.ListRuns(in.ctx, req)
			if err != nil {
				return err
			}
			return in.show(list, func() {
				if len(list.Runs) == 0 {
					in.say("There are no runs yet. `muster trigger %s` starts one.", in.arg(0))
					return
				}
				if runTable(list.Runs).write(in.out); list.RunsOmitted > 0 {
					in.say("%d older ones are not shown; add --all", list.RunsOmitted)
				}
			})
		}),
	}
}

func runTable(runs []*pb.Run) *table {
	t := newTable("RUN", "DUE", "BY", "VERSION", "STATE", "DONE", "TOOK", "NODE", "ATTEMPTS", "EXIT", "CAUSE")
	for _, r := range runs {
		var nodes []string
		var attempts uint32
		for _, result := range r.Results {
			nodes, attempts = append(nodes, result.NodeName), max(attempts, result.Attempts)
		}
		slices.Sort(nodes)
		code, exited := exitCodeOf(r)
		t.add(shortID(r.Id), clock(r.Due), cmp.Or(r.By, r.Trigger.String()), number(r.Version), r.State.String(),
			when(r.Slots > 1, fmt.Sprintf("%d/%d", r.SlotsSucceeded, r.Slots)), took(r), textfmt.Some(slices.Compact(nodes), 2),
			when(attempts > 0, number(attempts)), when(exited, fmt.Sprint(code)), r.Cause)
	}
	return t
}

func exitCodeOf(r *pb.Run) (code int, exited bool) {
	if r.Live() || len(r.Results) == 0 || r.Results[0].ExitCode == nil {
		return 0, false
	}
	return int(*r.Results[0].ExitCode), true
}

func took(r *pb.Run) string {
	if r.Started == nil {
		return ""
	}
	d := max(0, cmp.Or(r.Ended, timestamppb.Now()).AsTime().Sub(r.Started.AsTime()))
	if d < 10*time.Second {
		return d.Round(time.Millisecond).String()
	}
	return textfmt.Duration(d.Round(time.Second))
}

func triggerCommand() *command {
	return &command{
		name: "trigger", words: "JOB", summary: "Run a batch job now, follow it, and exit with its code", example: "muster trigger backup\nmuster trigger report --meta month=2030-01",
		flags: changeFlags(
			&cli.StringSliceFlag{Name: "meta", Usage: "give a parameterized job `KEY=VALUE`", KeepSpace: true},
			&cli.StringFlag{Name: "payload", Usage: "give it the content of `FILE`, or of standard input for -"},
		),
		run: changing(func(in *invocation, c *client) (change *pb.JobChange, err error) {
			req := &pb.TriggerJobRequest{Job: in.jobRef(in.arg(0)), RequestId: requestID(), Meta: map[string]string{}}
			for _, entry := range in.StringSlice("meta") {
				key, value, ok := strings.Cut(entry, "=")
				if !ok {
					return nil, exitf(exitUsage, "--meta must be KEY=VALUE, not %q", entry)
				}
				req.Meta[strings.TrimSpace(key)] = value
			}
			if in.IsSet("payload") {
				if _, req.Payload, err = in.readFile(in.String("payload")); err != nil {
					return nil, err
				}
			}
			return c.TriggerJob(in.ctx, req)
		}),
	}
}

func cancelCommand() *command {
	return &command{
		name: "cancel", words: "RUN", summary: "Stop a run, waiting or live", example: "muster cancel 4f1c", flags: append(followFlags(), dataDirFlag()),
		run: connected(func(in *invocation, c *client) error {
			change, err := c.CancelRun(in.ctx, &pb.IdRequest{Id: in.arg(0), RequestId: requestID()})
			if err != nil {
				return err
			}
			state := "being cancelled"
			if !in.Bool("detach") {
				run, err := in.awaitRun(c, change.Receipt.Run, func(*pb.RunStatus) error { return nil })
				if err != nil {
					return err
				}
				state = run.State.String()
			}
			in.print("%s: run %s %s", change.Job.Name, shortID(change.Receipt.Run), state)
			return nil
		}),
	}
}
