package cli

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/internal/job/importer"
	"muster/internal/job/schedule"
)

func importCommand() *command {
	from := func(name, summary, example string, convert converter, own ...cli.Flag) *command {
		return &command{
			name: name, words: "FILE", summary: summary, example: example,
			flags: append(own,
				&cli.StringFlag{Name: "out", Usage: "write each job to a file of its own in `DIR`"},
				&cli.StringFlag{Name: "time-zone", Usage: "the `ZONE` of the schedules that name none", DefaultText: "UTC"}),
			run: func(in *invocation) error { return in.importJobs(convert) },
		}
	}
	return group("import", "Turn another scheduler's jobs into job files",
		from("crontab", "Read a crontab", "crontab -l | muster import crontab - --out jobs", importer.Crontab,
			switchFlag("system", "each line names a user, as in /etc/crontab")),
		from("dkron", "Read the JSON of one Dkron job, or of a list of them", "muster import dkron jobs.json --out jobs", importer.Dkron),
	)
}

type converter func(text string, o importer.Options) ([]importer.File, []importer.Problem, error)

func (in *invocation) importJobs(convert converter) error {
	if _, err := schedule.LoadZone(in.String("time-zone")); err != nil {
		return exitf(exitUsage, "--time-zone: %v", err)
	}
	name, text, err := in.readText(in.arg(0))
	if err != nil {
		return err
	}
	files, problems, err := convert(text, importer.Options{System: in.Bool("system"), Zone: in.String("time-zone")})
	if err != nil {
		return exitf(exitUsage, "%s: %v", name, err)
	}
	for _, p := range problems {
		in.say("warning: %s:%d: %s", name, p.Line, p.Message)
	}
	if len(files) == 0 {
		return exitf(exitUsage, "%s has no job that can be carried over", name)
	}
	if dir := in.String("out"); dir != "" {
		return in.writeJobs(dir, files)
	}
	for i, file := range files {
		in.printExactly(when(i > 0, "\n") + when(len(files) > 1, "# --- "+file.Name+".hcl ---\n") + file.Text)
	}
	if len(files) > 1 {
		in.say("These are %s, and a job file holds one; --out DIR writes a file for each.", textfmt.Count(len(files), "job"))
	}
	return nil
}

// writeJobs overwrites nothing, and writes nothing if it would have to.
func (in *invocation) writeJobs(dir string, files []importer.File) error {
	path := func(f importer.File) string { return filepath.Join(dir, f.Name+".hcl") }
	for _, file := range files {
		if err := checkNew(path(file), "move it, or choose another directory with --out"); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("%w; choose another with --out", cannot("make the directory", dir, err))
	}
	for _, file := range files {
		if err := os.WriteFile(path(file), []byte(file.Text), 0o600); err != nil { // a job's variables may be secrets
			return cannot("write", path(file), err)
		}
		in.print("%s", path(file))
	}
	return nil
}
