package cli

import (
	"cmp"
	"crypto/rand"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/urfave/cli/v2"
	"golang.org/x/text/unicode/norm"

	"muster/internal/base/textfmt"
	"muster/internal/job/jobspec"
	"muster/pb"
)

func runCommand() *command {
	return &command{
		name: "run", words: "FILE | --name NAME -- COMMAND...", summary: "Run a job file, or a command, and follow it",
		example: "muster run examples/web.hcl --var message=hi\n" +
			"muster run --name clock --count 3 -- sh -c 'while date; do sleep 1; done'\n" +
			"muster run --name backup --cron '0 2 * * *' -- /opt/backup.sh",
		flags: changeFlags(fileFlags(
			&cli.StringFlag{Name: "if-version", Usage: "refuse unless the job's current version is `N`"},
			abandonFlag(abandonIfStuck),
			&cli.StringFlag{Name: "name", Usage: "the job's `NAME`, for a command"},
			&cli.StringFlag{Name: "type", Usage: "the `TYPE` of a command's job: " + textfmt.Either(jobTypes), DefaultText: "service, or with --cron batch"},
			&cli.StringFlag{Name: "count", Usage: "run `N` copies of a command", DefaultText: "1"},
			&cli.StringFlag{Name: "cron", Usage: "run a command on a `SCHEDULE`, such as \"*/5 * * * *\" or \"@every 90s\", in UTC"},
			&cli.StringFlag{Name: "image", Usage: "run the command, or the image's own, in a container of `IMAGE`"},
			&cli.StringFlag{Name: "retries", Usage: "start a batch command up to `N` more times if it fails", DefaultText: "0"},
		)...),
		run: func(in *invocation) error {
			file, err := in.jobToRun()
			if err != nil {
				return err
			}
			req := &pb.SubmitJobRequest{Source: file.Source, RequestId: requestID(), AbandonData: in.Bool("abandon-data")}
			if req.IfVersion, err = in.numberIfSet("if-version"); err != nil {
				return err
			}
			return changing(func(in *invocation, c *client) (*pb.JobChange, error) { return c.SubmitJob(in.ctx, req) })(in)
		},
	}
}

func (in *invocation) jobToRun() (*jobspec.Job, error) {
	foreign, form := []string{"name", "type", "count", "cron", "retries", "image"}, "a command, which goes after --; a job file has its own settings"
	isCommand := in.argv != nil || in.IsSet("image") && in.NArg() == 0
	if isCommand {
		foreign, form = []string{"var", "var-file"}, "a job file, not a command"
	}
	switch {
	case isCommand && in.NArg() > 0:
		return nil, in.misuse("%q is one argument too many%s", in.arg(0), when(in.IsSet("cron"), ", or a part of a schedule that needs quotes"))
	case in.NArg() > 1 || in.NArg() == 1 && in.arg(0) == "":
		return nil, in.misuse("give one job file, or a command after --")
	case in.NArg() == 0 && len(in.argv) == 0 && !in.IsSet("image"):
		return nil, in.misuse("a job file or a command is missing")
	}
	for _, flag := range foreign {
		if in.IsSet(flag) {
			return nil, exitf(exitUsage, "--%s is for %s", flag, form)
		}
	}
	if !isCommand {
		return in.readJob(in.arg(0))
	}
	command, err := in.commandToRun()
	if err != nil {
		return nil, err
	}
	// The line numbers in its problems are of a file that the user never saw.
	file, err := jobspec.Read("the command line", []byte(command.File()), jobspec.Inputs{Namespace: in.String("namespace")})
	if err == nil {
		err = file.CheckDue(time.Now())
	}
	if problems, ok := errors.AsType[*jobspec.Error](err); ok {
		return nil, exitf(exitUsage, "%s", problems.Problems[0].Message)
	} else if err != nil {
		return nil, err
	}
	for _, warning := range file.Warnings {
		in.say("warning: %s", warning.Message)
	}
	return file, nil
}

var jobTypes = []string{"service", "system", "batch", "sysbatch"}

func (in *invocation) commandToRun() (c jobspec.Command, err error) {
	c = jobspec.Command{Name: in.String("name"), Cron: in.String("cron"), Image: strings.TrimSpace(in.String("image")), Argv: in.argv}
	c.Type = cmp.Or(strings.ToLower(in.String("type")), when(in.IsSet("cron") || in.IsSet("retries"), "batch"), "service")
	if err := oneOf("--type", c.Type, jobTypes); err != nil {
		return c, err
	}
	batch := strings.HasSuffix(c.Type, "batch")
	switch i := slices.IndexFunc(c.Argv, func(arg string) bool { return !utf8.ValidString(arg) || !norm.NFC.IsNormalString(arg) }); {
	case i >= 0:
		return c, exitf(exitUsage, "%+q would not reach the task as it is, since a job holds only composed UTF-8; put it in a script", c.Argv[i])
	case !batch && (in.IsSet("cron") || in.IsSet("retries")):
		return c, exitf(exitUsage, "--cron and --retries are for work that ends; give --type batch")
	case in.IsSet("cron") && strings.TrimSpace(c.Cron) == "":
		return c, exitf(exitUsage, `--cron is empty; give a schedule such as "*/5 * * * *"`)
	case in.IsSet("image") && c.Image == "":
		return c, exitf(exitUsage, `--image is empty; give one such as redis:7`)
	case c.Name == "" && (!batch || c.Cron != ""):
		return c, exitf(exitUsage, "a command needs a name for its job; add --name NAME")
	case c.Name == "":
		program, _, _ := strings.Cut(filepath.Base(c.Image), ":")
		if len(c.Argv) > 0 {
			program = filepath.Base(c.Argv[0])
		}
		c.Name = textfmt.Clip(strings.TrimSpace(program), 40) + "-" + strings.ToLower(rand.Text()[:6])
	}
	if c.Count, err = wholeNumber("--count", cmp.Or(in.String("count"), "1"), 0); err == nil {
		c.Retries, err = wholeNumber("--retries", cmp.Or(in.String("retries"), "0"), 0)
	}
	if c.Retries > jobspec.MaxAttempts {
		err = exitf(exitUsage, "--retries can be at most %d", jobspec.MaxAttempts)
	}
	return c, err
}
