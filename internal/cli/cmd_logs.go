package cli

import (
	"github.com/urfave/cli/v2"

	"muster/pb"
)

func logsCommand() *command {
	return &command{
		name:    "logs",
		args:    "JOB|ALLOC|RUN",
		summary: "Print what a job's tasks have written, from every node",
		example: "muster logs web --tail 20\nmuster logs web -f",
		flags: queryFlags(
			boolFlag("follow", "keep printing, also from allocs that start later", "f"),
			&cli.StringFlag{Name: "tail", Aliases: []string{"n"}, Usage: "begin with the last `N` lines of each stream"},
			&cli.StringFlag{Name: "task", Usage: "print only the task with this `NAME`"},
			boolFlag("raw", "leave out the prefix that says where a line is from"),
		),
		run: withClient(runLogs),
	}
}

func runLogs(in *invocation, c *client) error {
	tail, err := in.optionalUintFlag("tail")
	if err != nil {
		return err
	}
	options := &pb.LogOptions{Follow: in.Bool("follow"), Task: in.String("task"), Tail: tail}
	style := logStyle{json: in.Bool("json"), raw: in.Bool("raw")}
	err = in.printLogs(in.ctx, c, in.jobArg(), options, style)
	return in.ignoreInterrupt(err)
}
