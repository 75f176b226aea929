package cli

// This file has the commands that read and name a job's versions.

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"muster/pb"
)

func historyCommand() *command {
	return &command{
		name:    "history",
		args:    "JOB",
		summary: "List a job's versions, stops and starts",
		example: "muster history web --diff",
		flags:   queryFlags(boolFlag("diff", "show what each version changed")),
		run:     withQuery(getHistory, (*invocation).printHistory),
	}
}

func getHistory(in *invocation, c *client) (*pb.History, error) {
	return c.GetHistory(in.ctx, &pb.GetHistoryRequest{Job: in.jobArg(), Diff: in.Bool("diff")})
}

var transitionNames = map[pb.Transition_Kind]string{
	pb.Transition_stop:    "stopped",
	pb.Transition_start:   "started",
	pb.Transition_restart: "restarted",
	pb.Transition_pause:   "paused",
	pb.Transition_resume:  "resumed",
}

// printHistory merges the versions and the transitions, newest first, and puts
// each version's diff under its row.
func (in *invocation) printHistory(history *pb.History) {
	t := newTable("VERSION", "TIME", "BY", "WHAT", "MARKS")
	diffsByRow := map[int][]*pb.FieldDiff{}
	transitions := history.Transitions
	for _, v := range history.Versions {
		// A transition carries the version that was current, so it is newer than that version.
		for len(transitions) > 0 && transitions[0].Version >= v.Version {
			next := transitions[0]
			transitions = transitions[1:]
			t.addRow("", formatTime(next.Time), next.By, transitionNames[next.Kind])
		}
		diffsByRow[len(t.rows)] = v.Diff
		t.addRow(formatUint(v.Version), formatTime(v.Time), v.By, cmp.Or(v.Note, "submitted"), formatVersionMarks(v))
	}

	for i, row := range strings.Split(strings.TrimSuffix(t.String(), "\n"), "\n") {
		in.printf("%s", row)
		for _, d := range diffsByRow[i] {
			in.printf("    %s", formatDiff(d))
		}
	}
}

func formatVersionMarks(v *pb.VersionSummary) string {
	var marks []string
	if v.Current {
		marks = append(marks, "current")
	}
	if v.Stable {
		marks = append(marks, "stable")
	}
	for _, tag := range v.Tags {
		marks = append(marks, "tag:"+tag)
	}
	return strings.Join(marks, " ")
}

// formatDiff returns one line for a setting that is added, removed or changed.
func formatDiff(d *pb.FieldDiff) string {
	switch {
	case d.Old == nil:
		return escapeLine(fmt.Sprintf("+ %s = %s", d.Path, d.GetNew()))
	case d.New == nil:
		return escapeLine(fmt.Sprintf("- %s = %s", d.Path, d.GetOld()))
	}

	oldText, oldErr := strconv.Unquote(d.GetOld())
	newText, newErr := strconv.Unquote(d.GetNew())
	if oldErr != nil || newErr != nil || !strings.Contains(oldText, "\n") {
		return escapeLine(fmt.Sprintf("~ %s = %s -> %s", d.Path, d.GetOld(), d.GetNew()))
	}

	// Of a text with several lines, such as a template, only the lines that differ are shown.
	removed, added := strings.Split(oldText, "\n"), strings.Split(newText, "\n")
	firstLine := 1
	for len(removed) > 0 && len(added) > 0 && removed[0] == added[0] {
		removed, added = removed[1:], added[1:]
		firstLine++
	}
	for len(removed) > 0 && len(added) > 0 && removed[len(removed)-1] == added[len(added)-1] {
		removed, added = removed[:len(removed)-1], added[:len(added)-1]
	}
	return escapeLine(fmt.Sprintf("~ %s, from line %d = %q -> %q",
		d.Path, firstLine, strings.Join(removed, "\n"), strings.Join(added, "\n")))
}

func inspectCommand() *command {
	return &command{
		name:    "inspect",
		args:    "JOB",
		summary: "Print a version of a job as a file that `run` accepts",
		example: "muster inspect web --version 3 > web.hcl",
		flags: queryFlags(
			&cli.StringFlag{Name: "version", Usage: "the `VERSION`'s number or tag", DefaultText: "the current one"},
		),
		run: withQuery(getVersion, func(in *invocation, v *pb.GetVersionResponse) { in.printVerbatim(v.File) }),
	}
}

func getVersion(in *invocation, c *client) (*pb.GetVersionResponse, error) {
	return c.GetVersion(in.ctx, &pb.GetVersionRequest{Job: in.jobArg(), Version: in.String("version")})
}

func tagCommand() *command {
	return &command{
		name:    "tag",
		args:    "JOB VERSION [NAME]",
		summary: "Name a version, which keeps it, or mark it as stable",
		example: "muster tag web 3 before-migration",
		flags: []cli.Flag{
			boolFlag("stable", "mark the version as stable, in place of naming it"),
			boolFlag("remove", "take the name or the mark away"),
			namespaceFlag(),
			dataDirFlag(),
		},
		run: withClient(tagVersion),
	}
}

func tagVersion(in *invocation, c *client) error {
	req := &pb.TagVersionRequest{
		Job:       in.jobArg(),
		RequestId: newRequestID(),
		Version:   in.arg(1),
		Tag:       in.arg(2),
		Stable:    in.Bool("stable"),
		Remove:    in.Bool("remove"),
	}
	if hasName := req.Tag != ""; hasName == req.Stable {
		return in.argsErrorf("give either a NAME or --stable")
	}

	change, err := c.TagVersion(in.ctx, req)
	if err != nil {
		return err
	}
	mark := textIfElse(req.Stable, "stable", fmt.Sprintf("tagged %q", req.Tag))
	in.printf("%s: version %s is %s%s", change.Job.Name, req.Version, textIf(req.Remove, "not "), mark)
	return nil
}
