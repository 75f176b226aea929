// Package importer holds what the importers of other schedulers' jobs have in
// common. An importer describes each job that it finds as a Job, and adds it to a
// Result. That builds the job's spec, has package hcl write it as a file, and
// collects what could not be carried over.
package importer

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"muster/internal/job"
	"muster/internal/job/schedule"
)

const (
	// maxOutput bounds the files of one import, since every job of a crontab repeats its variables.
	maxOutput = 32 << 20
	// maxName leaves room in a job's name for a number that makes it unique.
	maxName = 100
)

// File is the job file of one job.
type File struct {
	// Name is the job's name. It is unique in its import, and safe as a file name.
	Name string
	Text string
}

// Problem is something that could not be carried over. Its message says so if the
// whole job was left out.
type Problem struct {
	Line    int
	Message string
}

// Options say what the input cannot.
type Options struct {
	// System says that a crontab has a user column, even if that is not evident.
	System bool
	// User is the owner of a crontab that has no such column. It is empty if that is unknown.
	User string
	// Zone is for schedules that name no time zone. Empty is UTC.
	Zone string
}

// Result collects the files and the problems of one import. The zero value is ready to use.
type Result struct {
	Files    []File
	Problems []Problem

	// written is the size of all the files, including any that were left out.
	written int
	// suffixes holds each name that is taken, in lower case, and the last number that was tried after it.
	suffixes map[string]int
}

// Problemf notes a problem on a line of the input.
func (r *Result) Problemf(line int, format string, args ...any) {
	r.Problems = append(r.Problems, Problem{Line: line, Message: fmt.Sprintf(format, args...)})
}

// LeaveOut notes that a job cannot be imported.
func (r *Result) LeaveOut(line int, why error) { r.Problemf(line, "the job is left out: %v", why) }

var unsafeInName = regexp.MustCompile(`[^A-Za-z0-9_-]+`)

// ReserveName returns an unused name that is as close to wanted as is safe. Names
// differ in more than case, as some file systems need.
func (r *Result) ReserveName(wanted string) string {
	base := strings.Trim(unsafeInName.ReplaceAllString(wanted, "-"), "-")
	base = cmp.Or(base[:min(len(base), maxName)], "job")
	if r.suffixes == nil {
		r.suffixes = map[string]int{}
	}

	name, key := base, strings.ToLower(base)
	for r.suffixes[strings.ToLower(name)] > 0 {
		r.suffixes[key]++
		name = fmt.Sprintf("%s-%d", base, r.suffixes[key])
	}
	r.suffixes[strings.ToLower(name)] = 1
	return name
}

// Add writes the file of the job that begins on a line. An error ends the whole import.
func (r *Result) Add(line int, j *Job) error {
	file := j.write()
	r.written += len(file.Text)
	if r.written > maxOutput {
		return fmt.Errorf("line %d: the job files come to more than %d MiB; import fewer jobs at a time", line, maxOutput>>20)
	}

	switch {
	case file.HasNUL:
		r.Problemf(line, "the job is left out: it holds a NUL character, which no process can be given")
		return nil
	case len(file.Text) > job.MaxSize:
		r.Problemf(line, "the job is left out: its file would be over the limit of %d MiB", job.MaxSize>>20)
		return nil
	case file.Recomposed != "":
		r.Problemf(line, "HCL stores text in composed Unicode (NFC), which changes the bytes of %+.60q; "+
			"if they matter, put the command in a script", file.Recomposed)
	}
	r.Files = append(r.Files, File{Name: j.Name, Text: file.Text})
	return nil
}

// SortedProblems returns the problems in the order of their lines.
func (r *Result) SortedProblems() []Problem {
	slices.SortStableFunc(r.Problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	return r.Problems
}

// ZoneName returns the proper spelling of a time zone, and "" for "".
func ZoneName(typed string) (string, error) {
	zone, err := schedule.LoadZone(typed)
	if err != nil || typed == "" {
		return "", err
	}
	return zone.String(), nil
}
