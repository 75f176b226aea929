// Package dkron imports the jobs of Dkron, from the JSON that its API returns.
package dkron

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"muster/internal/job"
	"muster/internal/job/importer"
)

// historyKeys are what an export says about a job's past, or repeats from elsewhere.
var historyKeys = []string{"id", "status", "next", "success_count", "error_count", "last_success", "last_error", "dependent_jobs"}

// converter turns the object of one Dkron job into a job of Muster's.
type converter struct {
	object
	job *importer.Job
	// oldName is the job's name in Dkron.
	oldName *value
}

// Import makes a job of each one in Dkron's JSON: an object, an array of them, or
// several of either in a row. It fails if the text is not JSON or has no job.
func Import(text string, o importer.Options) ([]importer.File, []importer.Problem, error) {
	zone, err := importer.ZoneName(o.Zone)
	if err != nil {
		return nil, nil, err
	}
	values, err := readJSON(text)
	if err != nil {
		return nil, nil, err
	}

	r := &importer.Result{}
	converters := findJobs(r, values)
	if len(converters) == 0 {
		line := 1
		if len(r.Problems) > 0 {
			line = r.Problems[0].Line
		}
		return nil, nil, fmt.Errorf(`line %d: no Dkron job is here; one is an object with a "name", as GET /v1/jobs lists them`, line)
	}

	// All the jobs are named first, because a child may stand before its parent.
	newNames := nameJobs(r, converters)
	var commands []converter
	for _, c := range converters {
		if refused := c.convert(zone, newNames); refused != nil {
			r.LeaveOut(refused.line, refused.why)
			continue
		}
		if err := r.Add(c.value.line, c.job); err != nil {
			return nil, nil, err
		}
		if c.executor() == "shell" {
			commands = append(commands, c)
		}
	}
	reportInherited(r, commands)
	reportMissingParents(r, converters)
	return r.Files, r.SortedProblems(), nil
}

func findJobs(r *importer.Result, values []*value) []converter {
	var converters []converter
	for _, v := range values {
		items := []*value{v}
		if v.kind == kindArray {
			items = v.children
		}
		for _, item := range items {
			o := newObject(r, item)
			name := o.scalar("name")
			if name.text == "" {
				r.Problemf(item.line, `this is left out: a job is an object with a "name"`)
				continue
			}
			converters = append(converters, converter{object: o, job: &importer.Job{}, oldName: name})
		}
	}
	return converters
}

// nameJobs gives each job its name, and returns the new names by the old. If
// several jobs had the same name, it stands for the first.
func nameJobs(r *importer.Result, converters []converter) map[string]string {
	newNames := map[string]string{}
	for _, c := range converters {
		old := c.oldName.text
		c.job.Name = r.ReserveName(old)
		if c.job.Name != old {
			r.Problemf(c.oldName.line, "the job %.40q is renamed %s, to be unique and safe as a file name", old, c.job.Name)
		}
		newNames[old] = cmp.Or(newNames[old], c.job.Name)
	}
	return newNames
}

func reportMissingParents(r *importer.Result, converters []converter) {
	written := map[string]bool{}
	for _, f := range r.Files {
		written[f.Name] = true
	}
	for _, c := range converters {
		if j := c.job; written[j.Name] && j.Parent != "" && !written[j.Parent] {
			r.Problemf(c.scalar("parent_job").line,
				"%s runs after %.40q, which is not among the imported jobs; submit a job of that name", j.Name, j.Parent)
		}
	}
}

// convert fills in the job. zone is for a schedule that names none.
func (c converter) convert(zone string, newNames map[string]string) *refusal {
	if refused := c.convertExecutor(); refused != nil {
		return refused
	}
	if refused := c.convertTrigger(zone, newNames); refused != nil {
		return refused
	}
	if refused := c.convertTags(); refused != nil {
		return refused
	}
	c.convertRetries()
	c.convertMetadata()

	for _, p := range c.member("processors", kindObject).children {
		c.Problemf(p.line, "the processor %.40q is left out: Muster keeps output as logs, and a notify block reports results", p.key)
	}
	c.done(historyKeys...)
	return nil
}

func (c converter) convertRetries() {
	v := c.scalar("retries")
	n, err := strconv.Atoi(cmp.Or(strings.TrimSuffix(strings.TrimSpace(v.text), ".0"), "0"))
	c.job.Retries = min(max(n, 0), job.MaxAttempts)
	if err != nil || c.job.Retries != n {
		c.Problemf(v.line, "retries is taken as %d: %.40q is not a number from 0 to %d", c.job.Retries, v.text, job.MaxAttempts)
	}
}

// convertMetadata keeps what describes the job, as comments and as meta.
func (c converter) convertMetadata() {
	j := c.job
	for _, key := range []string{"displayname", "owner", "owner_email"} {
		if text := c.scalar(key).text; text != "" {
			j.Comments = append(j.Comments, key+": "+text)
		}
	}

	j.Meta = map[string]string{}
	for _, entry := range c.entries("metadata") {
		j.Meta[entry.key] = entry.text
		if ref := j.FindResolved(entry.text); ref != "" {
			c.Problemf(entry.line, "the node will expand %.40s in the metadata %.40q when it hands that to a task", ref, entry.key)
		}
	}
}
