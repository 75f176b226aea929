package cli

import (
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// withClient adapts a command that needs a cluster.
func withClient(run func(*invocation, *client) error) runFunc {
	return func(in *invocation) error {
		c, err := in.connect()
		if err != nil {
			return err
		}
		defer c.close()
		return run(in, c)
	}
}

// withQuery adapts a command that asks the cluster one thing. It prints the
// answer as JSON if --json is set, and otherwise with printText.
func withQuery[T proto.Message](query func(*invocation, *client) (T, error), printText func(*invocation, T)) runFunc {
	return withClient(func(in *invocation, c *client) error {
		answer, err := query(in, c)
		if err != nil {
			return err
		}
		if in.Bool("json") {
			return in.printJSON(answer)
		}
		printText(in, answer)
		return nil
	})
}

// withJobChange adapts a command that changes a job. It says what the change did
// and, unless --detach is set, follows it to its outcome.
func withJobChange(makeChange func(*invocation, *client) (*pb.JobChange, error)) runFunc {
	return withClient(func(in *invocation, c *client) error {
		change, err := makeChange(in, c)
		if err != nil {
			return err
		}
		in.printReceipt(change)

		switch {
		case in.Bool("detach"):
			return nil
		case change.Receipt.Run != "":
			return in.followRun(c, change.Receipt.Run)
		default:
			return in.followJob(c, change)
		}
	})
}
