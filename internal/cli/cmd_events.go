package cli

import (
	"context"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func eventsCommand() *command {
	return &command{
		name:    "events",
		args:    "[JOB]",
		summary: "Print what has happened to a job, or to all jobs, nodes and the cluster",
		example: "muster events\nmuster events web -f\nmuster events --audit --since 7d",
		flags: queryFlags(
			boolFlag("follow", "keep printing; with --json, one event on each line", "f"),
			boolFlag("audit", "print only what people and tokens have done, and all of it that is kept"),
			&cli.StringFlag{Name: "since", Usage: "print all events from this `TIME` on, such as 2h or \"2027-01-31 14:05\""},
		),
		run: withClient(runEvents),
	}
}

func runEvents(in *invocation, c *client) error {
	since, err := in.logTimeFlag("since", time.Now())
	if err != nil {
		return err
	}
	req := &pb.ReadEventsRequest{Job: in.jobArg(), Follow: in.Bool("follow"), Audit: in.Bool("audit"), Since: since}
	open := func(ctx context.Context) (grpc.ServerStreamingClient[pb.EventBatch], error) {
		return c.ReadEvents(ctx, req)
	}

	asOneDocument := in.Bool("json") && !req.Follow
	all := &pb.EventBatch{}
	err = readStream(in.ctx, c, open, func(batch *pb.EventBatch) error {
		req.After = batch.Revision // A stream that is opened again resumes here.
		if asOneDocument {
			proto.Merge(all, batch)
			return nil
		}
		in.noteMissingEvents(batch)
		return in.printEvents(batch)
	})
	if err == nil && asOneDocument {
		return in.printJSON(all)
	}
	return in.ignoreInterrupt(err)
}

// noteMissingEvents says which events the list lacks from before a batch.
func (in *invocation) noteMissingEvents(batch *pb.EventBatch) {
	if batch.Omitted > 0 {
		in.notef("Left out: %s. --since prints them.", textfmt.Count(int(batch.Omitted), "older event"))
	}
	if batch.LostThrough != nil {
		in.notef("Some events up to %s are no longer kept.", formatTime(batch.LostThrough))
	}
	if batch.Gap {
		in.notef("Some events were dropped before they could be printed here.")
	}
}

func (in *invocation) printEvents(batch *pb.EventBatch) error {
	for _, e := range batch.Events {
		if !in.Bool("json") {
			in.printf("%s  %s", formatTime(e.Time), escapeLine(describeEvent(e)))
			continue
		}
		if err := in.printJSONLine(e); err != nil {
			return err
		}
	}
	return nil
}

func describeEvent(e *pb.EventEntry) string {
	subject := e.Subject
	if namespace := formatNamespace(e.Namespace); namespace != "" && e.Kind != pb.Event_cluster {
		subject = namespace + "/" + subject
	}
	if e.Kind == pb.Event_node {
		subject = "node " + subject
	}
	return subject + ": " + e.Message + textIf(e.By != "", " (by "+e.By+")") + textIf(e.Detail != "", ": "+e.Detail)
}
