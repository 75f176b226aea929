// Package importer turns the jobs of other schedulers into Muster job files,
// and says what it could not carry over.
package importer

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"muster/internal/job/jobspec"
	"muster/internal/job/schedule"
)

// A File is the job file of one job.
type File struct {
	Name string // the job's name: unique in its import, and safe as a file name
	Text string
}

// A Problem is something that could not be carried over. Its message says so
// if the whole job was left out.
type Problem struct {
	Line    int
	Message string
}

// Options say what the input cannot.
type Options struct {
	System bool   // a crontab has a user column, even if that is not evident
	Zone   string // for schedules that name no time zone; empty is UTC
}

// maxOutput bounds an import, since every job of a crontab repeats its variables.
const maxOutput = 32 << 20

// A result gathers the files and problems of one import.
type result struct {
	files    []File
	problems []Problem
	written  int
	taken    map[string]int // by name in lower case, the last number tried after it
}

func (r *result) problem(line int, format string, args ...any) {
	r.problems = append(r.problems, Problem{line, fmt.Sprintf(format, args...)})
}

func (r *result) leaveOut(line int, why error) { r.problem(line, "the job is left out: %v", why) }

var notInAName = regexp.MustCompile(`[^A-Za-z0-9_-]+`)

// claim returns an unused name that is as close to wanted as is safe. Names
// differ in more than case, as some file systems need.
func (r *result) claim(wanted string) string {
	base := strings.Trim(notInAName.ReplaceAllString(wanted, "-"), "-")
	base = cmp.Or(base[:min(len(base), 100)], "job")
	if r.taken == nil {
		r.taken = map[string]int{}
	}
	name, key := base, strings.ToLower(base)
	for r.taken[strings.ToLower(name)] > 0 {
		r.taken[key]++
		name = fmt.Sprintf("%s-%d", base, r.taken[key])
	}
	r.taken[strings.ToLower(name)] = 1
	return name
}

// add writes the file of the job that begins on a line.
func (r *result) add(line int, j *job) error {
	w := write(j)
	text := w.text()
	if r.written += len(text); r.written > maxOutput {
		return fmt.Errorf("line %d: the job files come to more than %d MiB; import fewer jobs at a time", line, maxOutput>>20)
	}
	switch {
	case w.hasNUL:
		r.problem(line, "the job is left out: it holds a NUL character, which no process can be given")
		return nil
	case len(text) > jobspec.MaxSize:
		r.problem(line, "the job is left out: its file would be over the limit of %d MiB", jobspec.MaxSize>>20)
		return nil
	case w.recomposed != "":
		r.problem(line, "HCL stores text in composed Unicode (NFC), which changes the bytes of %+.60q; if they matter, put the command in a script", w.recomposed)
	}
	r.files = append(r.files, File{j.name, text})
	return nil
}

func (r *result) finish() ([]File, []Problem, error) {
	slices.SortStableFunc(r.problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	return r.files, r.problems, nil
}

// zoneName returns the proper spelling of a time zone, and "" for "".
func zoneName(typed string) (string, error) {
	loc, err := schedule.LoadZone(typed)
	if err != nil || typed == "" {
		return "", err
	}
	return loc.String(), nil
}
