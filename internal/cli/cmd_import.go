package cli

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/internal/job/crontab"
	"muster/internal/job/dkron"
	"muster/internal/job/importer"
	"muster/internal/job/schedule"
)

func importCommand() *command {
	return commandGroup("import", "Turn another scheduler's jobs into job files",
		&command{
			name:    "crontab",
			args:    "FILE",
			summary: "Read a crontab",
			example: "crontab -l | muster import crontab - --user $USER --out jobs",
			flags: importFlags(
				boolFlag("system", "each line names a user, as in /etc/crontab"),
				&cli.StringFlag{Name: "user", Usage: "the `USER` whose crontab it is, and who the jobs are to run as"},
			),
			run: func(in *invocation) error { return in.importJobs(crontab.Import) },
		},
		&command{
			name:    "dkron",
			args:    "FILE",
			summary: "Read the JSON of one Dkron job, or of a list of them",
			example: "muster import dkron jobs.json --out jobs",
			flags:   importFlags(),
			run:     func(in *invocation) error { return in.importJobs(dkron.Import) },
		},
	)
}

// importFlags adds the flags that every format has.
func importFlags(own ...cli.Flag) []cli.Flag {
	return append(own,
		&cli.StringFlag{Name: "out", Usage: "write each job to a file of its own in `DIR`"},
		&cli.StringFlag{Name: "time-zone", Usage: "the `ZONE` of the schedules that name none", DefaultText: "UTC"},
	)
}

// importFunc turns the text of another scheduler's jobs into job files.
type importFunc func(text string, options importer.Options) ([]importer.File, []importer.Problem, error)

func (in *invocation) importJobs(convert importFunc) error {
	options := importer.Options{System: in.Bool("system"), User: in.String("user"), Zone: in.String("time-zone")}
	if options.System && options.User != "" {
		return exitf(exitUsage, "with --system each line names its user; leave out --user")
	}
	if !options.System && options.User == "" {
		options.System, options.User = crontab.KindOf(in.arg(0))
	}
	if _, err := schedule.LoadZone(options.Zone); err != nil {
		return exitf(exitUsage, "--time-zone: %v", err)
	}
	name, text, err := in.readTextFile(in.arg(0))
	if err != nil {
		return err
	}

	files, problems, err := convert(text, options)
	if err != nil {
		return exitf(exitUsage, "%s: %v", name, err)
	}
	for _, p := range problems {
		in.warnf("%s:%d: %s", name, p.Line, p.Message)
	}
	if len(files) == 0 {
		return exitf(exitUsage, "%s has no job that can be carried over", name)
	}

	if dir := in.String("out"); dir != "" {
		return in.writeJobFiles(dir, files)
	}
	in.printJobFiles(files)
	return nil
}

func (in *invocation) printJobFiles(files []importer.File) {
	if len(files) == 1 {
		in.printVerbatim(files[0].Text)
		return
	}
	for i, file := range files {
		in.printVerbatim(textIf(i > 0, "\n") + "# --- " + file.Name + ".hcl ---\n" + file.Text)
	}
	in.notef("These are %s, and a job file holds one; --out DIR writes a file for each.", textfmt.Count(len(files), "job"))
}

// writeJobFiles writes each job to a new file in dir. If any of the names is taken, it writes none.
func (in *invocation) writeJobFiles(dir string, files []importer.File) error {
	pathOf := func(file importer.File) string { return filepath.Join(dir, file.Name+".hcl") }
	for _, file := range files {
		if err := checkNotExist(pathOf(file), "move it, or choose another directory with --out"); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("%w; choose another with --out", fileError("make the directory", dir, err))
	}

	for _, file := range files {
		path := pathOf(file)
		if err := writeJobFile(path, file.Text); err != nil {
			return fileError("write", path, err)
		}
		in.printf("%s", path)
	}
	return nil
}

// writeJobFile writes a file that only its owner can read, since a job's variables may be secrets.
func writeJobFile(path, text string) error {
	file, err := createAtomically(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := file.WriteString(text); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}
