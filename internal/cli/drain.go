package cli

import (
	"fmt"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// drainPoll is how often a followed drain is looked at.
const drainPoll = 100 * time.Millisecond

func nodeChange(name, summary, result string, action pb.ChangeNodeRequest_Action) *command {
	return &command{
		name: name, words: "NODE", summary: summary, example: "muster node " + name + " node-1", flags: []cli.Flag{dataDirFlag()},
		run: connected(func(in *invocation, c *client) error {
			s, err := c.ChangeNode(in.ctx, &pb.ChangeNodeRequest{Name: in.arg(0), Action: action})
			if err == nil {
				in.print("%s: %s", s.Node.Name, result)
			}
			return err
		}),
	}
}

func cordonCommand() *command {
	return nodeChange("cordon", "Give a node no new work, apart from system jobs", "cordoned until `muster node undrain`", pb.ChangeNodeRequest_cordon)
}

func undrainCommand() *command {
	return nodeChange("undrain", "End a drain or a cordon", "open for work", pb.ChangeNodeRequest_undrain)
}

func drainCommand() *command {
	return &command{
		name: "drain", words: "NODE", summary: "Move a node's work elsewhere, and give it no more", example: "muster node drain node-1 --deadline 10m",
		flags: append(followFlags(
			&cli.DurationFlag{Name: "deadline", Value: time.Hour, DefaultText: "1h", Usage: "stop what has not left after `DURATION`; 0s stops it all now"},
			switchFlag("no-deadline", "wait for as long as it takes"),
		), dataDirFlag()),
		run: connected(func(in *invocation, c *client) error {
			req := &pb.ChangeNodeRequest{Name: in.arg(0), Action: pb.ChangeNodeRequest_drain}
			switch {
			case !in.Bool("no-deadline"):
				req.Deadline = durationpb.New(in.Duration("deadline"))
			case in.IsSet("deadline"):
				return exitf(exitUsage, "give either --deadline or --no-deadline")
			}
			s, err := c.ChangeNode(in.ctx, req)
			if err != nil {
				return err
			}
			if in.print("%s: draining", s.Node.Name); in.Bool("detach") {
				return nil
			}
			return in.followDrain(c, s)
		}),
	}
}

func (in *invocation) followDrain(c *client, s *pb.NodeStatus) (err error) {
	name, timeout, display := s.Node.Name, in.patience(), newProgress(in.err)
	defer display.clear()
	for ; err == nil; s, err = c.GetNode(in.ctx, &pb.GetNodeRequest{Name: name}) {
		if s.Node.Drain == nil {
			return fmt.Errorf("the drain of %s was called off; `muster events` shows by whom", name)
		} else if s.Node.Allocs == 0 {
			display.clear()
			in.print("%s: drained", name)
			return nil
		}
		var troubles []trouble
		for _, holdup := range s.Holdups {
			troubles = append(troubles, trouble{"waiting: ", holdup})
		}
		line := name + ": " + drainLine(s.Node)
		display.draw([]string{line}, line, troubles)
		select {
		case <-time.After(drainPoll):
		case <-timeout:
			return in.timedOut("the drain", "node status "+name)
		}
	}
	if display.clear(); in.ctx.Err() != nil {
		in.say("No longer following. The drain goes on, unless you `muster node undrain %s`.", name)
	}
	return err
}

func drainLine(n *pb.Node) string {
	return textfmt.Count(n.Allocs, "alloc") + " left" + when(n.Drain.GetDeadline() != nil, ", with a deadline of "+clock(n.Drain.GetDeadline()))
}

func removeCommand() *command {
	return &command{
		name: "remove", words: "NODE", summary: "Take a node out of the cluster for good", example: "muster node remove node-1",
		flags: []cli.Flag{
			switchFlag("force", "give up on the allocs that it may be running"),
			abandonFlag("let the slots whose data it holds start elsewhere, without that"), dataDirFlag(),
		},
		run: connected(func(in *invocation, c *client) error {
			answer, err := c.RemoveNode(in.ctx, &pb.RemoveNodeRequest{
				Name: in.arg(0), RequestId: requestID(), Force: in.Bool("force"), AbandonData: in.Bool("abandon-data"),
			})
			if err == nil {
				in.print("%s: removed", in.arg(0))
				in.warn(answer.Warnings)
			}
			return err
		}),
	}
}
