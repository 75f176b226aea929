package cli

import (
	"crypto/rand"
	"errors"
	"path/filepath"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/urfave/cli/v2"
	"golang.org/x/text/unicode/norm"

	"muster/internal/base/textfmt"
	"muster/internal/job"
	"muster/internal/job/hcl"
	"muster/pb"
)

var jobTypes = []string{"service", "system", "batch", "sysbatch"}

func isBatchType(t pb.JobSpec_Type) bool { return t == pb.JobSpec_batch || t == pb.JobSpec_sysbatch }

func runCommand() *command {
	own := jobFileFlags(
		&cli.StringFlag{Name: "if-version", Usage: "refuse unless the job's current version is `N`"},
		abandonOnStartFlag(),
		&cli.StringFlag{Name: "name", Usage: "the job's `NAME`, for a command"},
		&cli.StringFlag{
			Name:        "type",
			Usage:       "the `TYPE` of a command's job: " + textfmt.JoinOr(jobTypes),
			DefaultText: "service, or with --cron batch",
		},
		&cli.StringFlag{Name: "count", Usage: "run `N` copies of a command", DefaultText: "1"},
		&cli.StringFlag{Name: "cron", Usage: "run a command on a `SCHEDULE`, such as \"*/5 * * * *\" or \"@every 90s\", in UTC"},
		&cli.StringFlag{Name: "image", Usage: "run the command, or the image's own, in a container of `IMAGE`"},
		&cli.StringFlag{Name: "retries", Usage: "start a batch command up to `N` more times if it fails", DefaultText: "0"},
	)
	return &command{
		name:    "run",
		args:    "FILE | --name NAME -- COMMAND...",
		summary: "Run a job file, or a command, and follow it",
		example: "muster run examples/web.hcl --var message=hi\n" +
			"muster run --name clock --count 3 -- sh -c 'while date; do sleep 1; done'\n" +
			"muster run --name backup --cron '0 2 * * *' -- /opt/backup.sh",
		flags: jobChangeFlags(own...),
		run:   submitJob,
	}
}

// submitJob reads the job before it connects, so that a mistake in it is reported even with no cluster.
func submitJob(in *invocation) error {
	job, err := in.jobToSubmit()
	if err != nil {
		return err
	}
	ifVersion, err := in.optionalUintFlag("if-version")
	if err != nil {
		return err
	}

	submit := func(in *invocation, c *client) (*pb.JobChange, error) {
		return c.SubmitJob(in.ctx, &pb.SubmitJobRequest{
			Source:      job.Source,
			RequestId:   newRequestID(),
			IfVersion:   ifVersion,
			AbandonData: in.Bool("abandon-data"),
		})
	}
	return withJobChange(submit)(in)
}

// jobToSubmit returns the job of either form of `run`: a job file, or a command.
func (in *invocation) jobToSubmit() (*hcl.File, error) {
	imageOnly := in.IsSet("image") && in.NArg() == 0 // The image has a command of its own.
	if in.argv != nil || imageOnly {
		return in.jobFromCommand()
	}
	return in.jobFromFile()
}

func (in *invocation) jobFromFile() (*hcl.File, error) {
	if in.NArg() == 0 {
		return nil, in.argsErrorf("a job file or a command is missing")
	}
	if in.NArg() > 1 || in.arg(0) == "" {
		return nil, in.argsErrorf("give one job file, or a command after --")
	}
	for _, flag := range []string{"name", "type", "count", "cron", "retries", "image"} {
		if in.IsSet(flag) {
			return nil, flagErrorf(flag, "is for a command, which goes after --; a job file has its own settings")
		}
	}
	return in.readJobFile(in.arg(0))
}

// jobFromCommand writes a job file for the command after "--", and reads that.
func (in *invocation) jobFromCommand() (*hcl.File, error) {
	if in.NArg() > 0 {
		hint := textIf(in.IsSet("cron"), ", or a part of a schedule that needs quotes")
		return nil, in.argsErrorf("%q is one argument too many%s", in.arg(0), hint)
	}
	if len(in.argv) == 0 && !in.IsSet("image") {
		return nil, in.argsErrorf("a job file or a command is missing")
	}
	for _, flag := range []string{"var", "var-file"} {
		if in.IsSet(flag) {
			return nil, flagErrorf(flag, "is for a job file, not a command")
		}
	}

	command, err := in.readCommandFlags()
	if err != nil {
		return nil, err
	}
	job, err := hcl.Read("the command line", []byte(command.Text()), hcl.Inputs{Namespace: in.String("namespace")})
	if err != nil {
		return nil, withoutPosition(err)
	}
	if err := job.CheckDue(time.Now()); err != nil {
		return nil, withoutPosition(err)
	}
	for _, warning := range job.Warnings {
		in.warnf("%s", warning.Message)
	}
	return job, nil
}

// withoutPosition returns the first problem of a job file without its line, for
// a file that the user has never seen.
func withoutPosition(err error) error {
	if invalid, ok := errors.AsType[*hcl.Error](err); ok {
		return exitf(exitUsage, "%s", invalid.Problems[0].Message)
	}
	return err
}

// readCommandFlags checks the flags that describe a command's job, and fills in their defaults.
func (in *invocation) readCommandFlags() (hcl.Command, error) {
	c := hcl.Command{
		Name:  in.String("name"),
		Type:  strings.ToLower(in.String("type")),
		Cron:  in.String("cron"),
		Image: strings.TrimSpace(in.String("image")),
		Argv:  in.argv,
	}
	hasBatchFlags := in.IsSet("cron") || in.IsSet("retries")
	if c.Type == "" {
		c.Type = textIfElse(hasBatchFlags, "batch", "service")
	}
	if err := checkOneOf("--type", c.Type, jobTypes); err != nil {
		return c, err
	}
	if err := checkArgv(c.Argv); err != nil {
		return c, err
	}

	isBatch := isBatchType(pb.JobSpec_Type(pb.JobSpec_Type_value[c.Type]))
	isOneOff := isBatch && c.Cron == ""
	switch {
	case hasBatchFlags && !isBatch:
		return c, exitf(exitUsage, "--cron and --retries are for work that ends; give --type batch")
	case in.IsSet("cron") && strings.TrimSpace(c.Cron) == "":
		return c, flagErrorf("cron", `is empty; give a schedule such as "*/5 * * * *"`)
	case in.IsSet("image") && c.Image == "":
		return c, flagErrorf("image", "is empty; give one such as redis:7")
	case c.Name == "" && !isOneOff:
		return c, exitf(exitUsage, "a command needs a name for its job; add --name NAME")
	}
	if c.Name == "" {
		c.Name = generateJobName(c)
	}

	var err error
	c.Count, err = in.uintFlag("count", 1)
	if err != nil {
		return c, err
	}
	c.Retries, err = in.uintFlag("retries", 0)
	if err != nil {
		return c, err
	}
	if c.Retries > job.MaxAttempts {
		return c, flagErrorf("retries", "can be at most %d", job.MaxAttempts)
	}
	return c, nil
}

// checkArgv refuses an argument that a job file would change.
func checkArgv(argv []string) error {
	for _, arg := range argv {
		if !utf8.ValidString(arg) || !norm.NFC.IsNormalString(arg) {
			return exitf(exitUsage,
				"%+q would not reach the task as it is, since a job holds only composed UTF-8; put it in a script", arg)
		}
	}
	return nil
}

// generateJobName returns the name of the program or the image, with a random suffix.
func generateJobName(c hcl.Command) string {
	program, _, _ := strings.Cut(filepath.Base(c.Image), ":")
	if len(c.Argv) > 0 {
		program = filepath.Base(c.Argv[0])
	}
	return textfmt.Truncate(strings.TrimSpace(program), 40) + "-" + strings.ToLower(rand.Text()[:6])
}
