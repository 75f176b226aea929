package importer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"muster/internal/job/jobspec"
	"muster/internal/job/schedule"
)

// history is what an export says about a job's past, or repeats from elsewhere.
var history = strings.Fields("id status next success_count error_count last_success last_error dependent_jobs")

// Dkron makes a job of each one in Dkron's JSON: an object, an array of them,
// or several in a row. It fails only if the text is not JSON or has no job.
func Dkron(text string, o Options) ([]File, []Problem, error) {
	zone, err := zoneName(o.Zone)
	if err != nil {
		return nil, nil, err
	}
	values, err := readJSON(text)
	if err != nil {
		return nil, nil, err
	}
	r := &result{}
	var sources []dkronJob
	for _, v := range values {
		items := []*value{v}
		if v.kind == array {
			items = v.kids
		}
		for _, item := range items {
			s := r.settings(item)
			if name := s.scalar("name"); name.text != "" {
				sources = append(sources, dkronJob{settings: s, job: &job{}, oldName: name})
			} else {
				r.problem(item.line, `this is left out: a job is an object with a "name"`)
			}
		}
	}
	if len(sources) == 0 {
		line := 1
		if len(r.problems) > 0 {
			line = r.problems[0].Line
		}
		return nil, nil, fmt.Errorf(`line %d: no Dkron job is here; one is an object with a "name", as GET /v1/jobs lists them`, line)
	}

	// Names come first, because a child may stand before its parent.
	names := map[string]string{}
	for _, d := range sources {
		old := d.oldName.text
		if d.job.name = r.claim(old); d.job.name != old {
			r.problem(d.oldName.line, "the job %.40q is renamed %s, to be unique and safe as a file name", old, d.job.name)
		}
		names[old] = cmp.Or(names[old], d.job.name)
	}
	for _, d := range sources {
		if line, err := d.read(zone, names); err != nil {
			r.leaveOut(line, err)
		} else if err := r.add(d.from.line, d.job); err != nil {
			return nil, nil, err
		}
	}
	reportOrphans(r, sources)
	return r.finish()
}

func reportOrphans(r *result, sources []dkronJob) {
	imported := map[string]bool{}
	for _, f := range r.files {
		imported[f.Name] = true
	}
	for _, d := range sources {
		if j := d.job; imported[j.name] && j.parent != "" && !imported[j.parent] {
			r.problem(d.scalar("parent_job").line, "%s runs after %.40q, which is not among the imported jobs; submit a job of that name", j.name, j.parent)
		}
	}
}

// A dkronJob is one job on its way from JSON. A method that returns an error
// gives the line at fault, and means that the job cannot be imported.
type dkronJob struct {
	settings
	job     *job
	oldName *value
}

func (d dkronJob) read(zone string, names map[string]string) (line int, err error) {
	if line, err := d.executor(); err != nil {
		return line, err
	}
	if line, err := d.trigger(zone, names); err != nil {
		return line, err
	}
	if line, err := d.tags(); err != nil {
		return line, err
	}
	d.retries()
	d.describe()
	for _, p := range d.get("processors", object).kids {
		d.problem(p.line, "the processor %.40q is left out: Muster keeps output as logs, and a notify block reports results", p.key)
	}
	d.done(history...)
	return 0, nil
}

func (d dkronJob) trigger(zone string, names map[string]string) (line int, err error) {
	when, parent, timezone := d.scalar("schedule"), d.scalar("parent_job"), d.scalar("timezone")
	p := &periodic{disabled: d.flag("disabled"), startsAt: d.time("starts_at"), expiresAt: d.time("expires_at")}
	concurrency := d.scalar("concurrency")
	policy := strings.ToLower(strings.TrimSpace(concurrency.text))
	p.noOverlap = policy == "forbid"
	if !slices.Contains([]string{"", "allow", "forbid"}, policy) {
		d.problem(concurrency.line, `concurrency is taken as "allow": %.40q is neither that nor "forbid"`, concurrency.text)
	}

	// Dkron ignores the schedule of a job that has a parent.
	if parent.text == "" && strings.TrimSpace(when.text) != "@manually" {
		if p.zone, err = zoneName(cmp.Or(timezone.text, zone)); err != nil {
			return timezone.line, err
		}
		if !p.expiresAt.IsZero() && !p.expiresAt.After(p.startsAt) {
			return d.scalar("expires_at").line, errors.New("expires_at is not later than starts_at, so it would never run")
		}
		p.cron, err = d.schedule(when)
		d.job.periodic = p
		return when.line, err
	}

	switch {
	case parent.text == d.oldName.text:
		return parent.line, errors.New("it is its own parent_job")
	case parent.text != "" && p.disabled:
		d.problem(parent.line, "%s is disabled, so it will run only by hand; to enable it, replace parameterized with: after { jobs = [%.40q] }", d.job.name, cmp.Or(names[parent.text], parent.text))
	default:
		d.job.parent = cmp.Or(names[parent.text], parent.text)
	}
	if p.noOverlap {
		d.problem(concurrency.line, "runs of %s may overlap: only a job with a schedule can forbid that", d.job.name)
	}
	if !p.startsAt.IsZero() || !p.expiresAt.IsZero() {
		d.problem(max(d.scalar("starts_at").line, d.scalar("expires_at").line), "starts_at and expires_at are left out: only a job with a schedule has them")
	}
	return 0, nil
}

func (d dkronJob) schedule(when *value) (string, error) {
	fields := strings.Fields(when.text)
	switch {
	case len(fields) == 0:
		return "", errors.New(`it has neither a schedule nor a parent_job; "@manually" is the schedule of a job that runs by hand`)
	case strings.HasPrefix(fields[0], "@"):
	case len(fields) != 6:
		return "", fmt.Errorf("the schedule %.40q has %d fields, and Dkron's have six, with seconds first", when.text, len(fields))
	default:
		fields = append(d.translateFields(when.line, fields, 0, d.oldName.text), "*")
		for _, i := range []int{dayField, weekdayField} {
			if fields[i] == "*/1" { // a star to Dkron, but to Muster a restriction that every day meets
				fields[i] = "*"
			}
		}
	}
	cron := strings.Join(fields, " ")
	if _, err := schedule.Check(cron); err != nil {
		return "", fmt.Errorf("schedule %.40q: %w", when.text, err)
	}
	return cron, nil
}

// tags reads "value" and "value:count". A node must have every tag, and the
// lowest count holds.
func (d dkronJob) tags() (line int, err error) {
	j := d.job
	j.labels = map[string]string{}
	for _, tag := range d.entries("tags") {
		j.labels[tag.key] = tag.text
		colon := strings.LastIndexByte(tag.text, ':')
		count, err := strconv.Atoi(tag.text[colon+1:])
		if colon < 0 || err != nil {
			continue
		}
		if count < 1 || count > jobspec.MaxCount {
			return tag.line, fmt.Errorf("the tag %.40q asks for %d nodes; a count is from 1 to %d", tag.key, count, jobspec.MaxCount)
		}
		j.labels[tag.key], j.count = tag.text[:colon], min(count, cmp.Or(j.count, count))
	}
	j.everyNode = j.count == 0
	return 0, nil
}

func (d dkronJob) retries() {
	v := d.scalar("retries")
	n, err := strconv.Atoi(cmp.Or(strings.TrimSuffix(strings.TrimSpace(v.text), ".0"), "0"))
	if d.job.retries = min(max(n, 0), jobspec.MaxAttempts); err != nil || d.job.retries != n {
		d.problem(v.line, "retries is taken as %d: %.40q is not a number from 0 to %d", d.job.retries, v.text, jobspec.MaxAttempts)
	}
}

func (d dkronJob) describe() {
	j := d.job
	for _, key := range []string{"displayname", "owner", "owner_email"} {
		if text := d.scalar(key).text; text != "" {
			j.comments = append(j.comments, key+": "+text)
		}
	}
	j.meta = map[string]string{}
	for _, entry := range d.entries("metadata") {
		j.meta[entry.key] = entry.text
		if ref := ofTheNode.FindString(entry.text); ref != "" {
			d.problem(entry.line, "the node will expand %.40s in the metadata %.40q when it hands that to a task", ref, entry.key)
		}
	}
}
