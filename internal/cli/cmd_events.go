package cli

import (
	"context"

	"google.golang.org/grpc"

	"muster/pb"
)

func eventsCommand() *command {
	return &command{
		name:    "events",
		args:    "[JOB]",
		summary: "Print what has happened to a job, or to all jobs, nodes and the cluster",
		example: "muster events\nmuster events web -f",
		flags:   queryFlags(boolFlag("follow", "keep printing; with --json, one event on each line", "f")),
		run:     withClient(runEvents),
	}
}

func runEvents(in *invocation, c *client) error {
	req := &pb.ReadEventsRequest{Job: in.jobArg(), Follow: in.Bool("follow")}
	open := func(ctx context.Context) (grpc.ServerStreamingClient[pb.EventBatch], error) {
		return c.ReadEvents(ctx, req)
	}
	err := readStream(in.ctx, c, open, func(batch *pb.EventBatch) error {
		req.After = batch.Revision // A stream that is opened again resumes here.
		return in.printEvents(batch)
	})
	return in.ignoreInterrupt(err)
}

func (in *invocation) printEvents(batch *pb.EventBatch) error {
	if !in.Bool("json") {
		for _, e := range batch.Events {
			in.printf("%s  %s", formatTime(e.Time), escapeLine(describeEvent(e)))
		}
		return nil
	}

	if !in.Bool("follow") {
		return in.printJSON(batch)
	}
	for _, e := range batch.Events {
		if err := in.printJSONLine(e); err != nil {
			return err
		}
	}
	return nil
}

func describeEvent(e *pb.EventEntry) string {
	subject := e.Subject
	if namespace := formatNamespace(e.Namespace); namespace != "" {
		subject = namespace + "/" + subject
	}
	if e.Kind == pb.Event_node {
		subject = "node " + subject
	}
	return subject + ": " + e.Message + textIf(e.By != "", " (by "+e.By+")")
}
