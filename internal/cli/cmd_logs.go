package cli

import (
	"time"

	"github.com/urfave/cli/v2"
)

func logsCommand() *command {
	return &command{
		name:    "logs",
		args:    "JOB|ALLOC|RUN",
		summary: "Print what a job's tasks have written, from every node",
		example: "muster logs web --tail 20\nmuster logs web -f\nmuster logs web --since 2h --grep '(?i)error' --timestamps",
		flags: queryFlags(
			boolFlag("follow", "keep printing, also from allocs that start later", "f"),
			&cli.StringFlag{Name: "tail", Aliases: []string{"n"}, Usage: "begin with the last `N` lines of each stream"},
			&cli.StringFlag{Name: "task", Usage: "print only the task with this `NAME`"},
			&cli.StringFlag{Name: "since", Usage: "leave out lines from before this `TIME`, such as 2h or \"2027-01-31 14:05\""},
			&cli.StringFlag{Name: "until", Usage: "leave out lines from after this `TIME`"},
			&cli.StringFlag{Name: "grep", Usage: "print only the lines that match this regular `EXPRESSION`"},
			boolFlag("timestamps", "begin each line with the time that it was written"),
			boolFlag("raw", "leave out the prefix that says where a line is from"),
		),
		run: runLogs,
	}
}

func runLogs(in *invocation) error {
	options, err := in.logOptions(time.Now())
	if err != nil {
		return err
	}
	c, err := in.connect()
	if err != nil {
		return err
	}
	defer c.close()
	style := logStyle{json: in.Bool("json"), raw: in.Bool("raw"), timestamps: in.Bool("timestamps")}
	err = in.printLogs(in.ctx, c, in.jobArg(), options, style)
	return in.ignoreInterrupt(err)
}
