package cli

// This file has the subcommands of `muster node` that take a node in and out of service.

import (
	"fmt"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// drainPollInterval is how often a command that follows a drain asks for the node's status.
const drainPollInterval = 100 * time.Millisecond

func nodeCordonCommand() *command {
	return &command{
		name:    "cordon",
		args:    "NODE",
		summary: "Give a node no new work, apart from system jobs",
		example: "muster node cordon node-1",
		flags:   []cli.Flag{dataDirFlag()},
		run:     changeNode(pb.ChangeNodeRequest_cordon, "cordoned until `muster node undrain`"),
	}
}

func nodeUndrainCommand() *command {
	return &command{
		name:    "undrain",
		args:    "NODE",
		summary: "End a drain or a cordon",
		example: "muster node undrain node-1",
		flags:   []cli.Flag{dataDirFlag()},
		run:     changeNode(pb.ChangeNodeRequest_undrain, "open for work"),
	}
}

// changeNode returns a command that does action to a node, and prints result.
func changeNode(action pb.ChangeNodeRequest_Action, result string) runFunc {
	return withClient(func(in *invocation, c *client) error {
		s, err := c.ChangeNode(in.ctx, &pb.ChangeNodeRequest{Name: in.arg(0), Action: action})
		if err != nil {
			return err
		}
		in.printf("%s: %s", s.Node.Name, result)
		return nil
	})
}

func nodeDrainCommand() *command {
	deadlineFlag := &cli.DurationFlag{
		Name:        "deadline",
		Value:       time.Hour,
		DefaultText: "1h",
		Usage:       "stop what has not left after `DURATION`; 0s stops it all now",
	}
	return &command{
		name:    "drain",
		args:    "NODE",
		summary: "Move a node's work elsewhere, and give it no more",
		example: "muster node drain node-1 --deadline 10m",
		flags:   append(followFlags(deadlineFlag, boolFlag("no-deadline", "wait for as long as it takes")), dataDirFlag()),
		run:     withClient(drainNode),
	}
}

func drainNode(in *invocation, c *client) error {
	if in.Bool("no-deadline") && in.IsSet("deadline") {
		return exitf(exitUsage, "give either --deadline or --no-deadline")
	}
	req := &pb.ChangeNodeRequest{Name: in.arg(0), Action: pb.ChangeNodeRequest_drain}
	if !in.Bool("no-deadline") {
		req.Deadline = durationpb.New(in.Duration("deadline"))
	}

	s, err := c.ChangeNode(in.ctx, req)
	if err != nil {
		return err
	}
	in.printf("%s: draining", s.Node.Name)
	if in.Bool("detach") {
		return nil
	}
	return in.followDrain(c, s)
}

// followDrain shows the progress of a drain, beginning with the status s, until the node is empty.
func (in *invocation) followDrain(c *client, s *pb.NodeStatus) error {
	name := s.Node.Name
	timeout := in.followTimeout()
	display := newProgressDisplay(in.stderr)
	defer display.clear()

	for {
		if s.Node.Drain == nil {
			return fmt.Errorf("the drain of %s was called off; `muster events` shows by whom", name)
		}
		if s.Node.Allocs == 0 {
			display.clear()
			in.printf("%s: drained", name)
			return nil
		}

		var holdups []holdup
		for _, waiting := range s.Holdups {
			holdups = append(holdups, waitingHoldup(waiting))
		}
		summary := name + ": " + describeDrain(s.Node)
		display.show([]string{summary}, summary, holdups)

		select {
		case <-time.After(drainPollInterval):
		case <-timeout:
			return in.timeoutError("the drain", "node status "+name)
		}

		next, err := c.GetNode(in.ctx, &pb.GetNodeRequest{Name: name})
		if err != nil {
			if in.ctx.Err() != nil {
				display.clear()
				in.notef("No longer following. The drain goes on, unless you `muster node undrain %s`.", name)
			}
			return err
		}
		s = next
	}
}

func describeDrain(n *pb.Node) string {
	text := textfmt.Count(n.Allocs, "alloc") + " left"
	if deadline := n.Drain.GetDeadline(); deadline != nil {
		text += ", with a deadline of " + formatTime(deadline)
	}
	return text
}

func nodeRemoveCommand() *command {
	return &command{
		name:    "remove",
		args:    "NODE",
		summary: "Take a node out of the cluster for good; for a member, also replace the cluster's keys",
		example: "muster node remove node-1",
		flags: []cli.Flag{
			boolFlag("force", "give up on the allocs that it may be running"),
			abandonFlag("let the slots whose data it holds start elsewhere, without that"),
			boolFlag("detach", "do not wait for the keys to be replaced"),
			dataDirFlag(),
		},
		run: withClient(removeNode),
	}
}

func removeNode(in *invocation, c *client) error {
	removed, err := c.RemoveNode(in.ctx, &pb.RemoveNodeRequest{
		Name:        in.arg(0),
		RequestId:   newRequestID(),
		Force:       in.Bool("force"),
		AbandonData: in.Bool("abandon-data"),
	})
	if err != nil {
		return err
	}
	in.printf("%s: removed", in.arg(0))
	in.printWarnings(removed.Warnings)
	if !removed.RotatesKeys {
		return nil
	}
	// The node is removed whatever comes of this. It may be the very one that the command has been talking to.
	if err := in.followRotation(c); err != nil {
		in.warnf("%v", err)
	}
	return nil
}
