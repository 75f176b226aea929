package jobspec

import (
	"net/url"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/hcl/v2/hclsyntax"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/job/schedule"
	"muster/pb"
)

// This file reads what launches a batch job's runs, and who hears of their ends.

func (b *block) launching(spec *pb.JobSpec) {
	periodic, parameterized, after := b.one("periodic"), b.one("parameterized"), b.one("after")
	for _, child := range present([]*block{periodic, parameterized, after}) {
		if !spec.Batch() {
			b.fail(child.at, `%s is for work that ends; set type = "batch" in the job`, child.kind)
		}
	}
	if periodic != nil {
		spec.Periodic = periodic.periodic()
	}
	if after != nil {
		spec.After = after.after(spec.Name)
	}
	if parameterized != nil {
		spec.Parameterized = parameterized.parameterized()
		if p := spec.Parameterized; (periodic != nil || after != nil) && (len(p.MetaRequired) > 0 || p.Payload == pb.Parameterized_required) {
			b.fail(parameterized.at, "a run that starts by itself has nobody to give it what this requires; make those optional")
		}
	}
}

func (b *block) periodic() *pb.Periodic {
	p := &pb.Periodic{Overlap: pb.Periodic_allow, CatchUp: pb.Periodic_latest, LateLimit: seconds(60)}
	b.text("time_zone", &p.TimeZone)
	zone, err := schedule.LoadZone(p.TimeZone)
	if err != nil {
		b.fail(b.where("time_zone"), "time_zone: %v", err)
		zone = time.UTC
	}
	b.crons(p)

	enabled, prohibit := true, false
	b.boolean("enabled", &enabled)
	if b.boolean("prohibit_overlap", &prohibit); prohibit {
		p.Overlap = pb.Periodic_skip
	}
	choice(b, "overlap", &p.Overlap, named[pb.Periodic_Overlap](pb.Periodic_Overlap_value))
	if prohibit && p.Overlap == pb.Periodic_allow {
		b.fail(b.where("overlap"), "this allows what prohibit_overlap forbids; keep one of the two")
	}
	p.Disabled = !enabled
	choice(b, "catch_up", &p.CatchUp, named[pb.Periodic_CatchUp](pb.Periodic_CatchUp_value))
	b.duration("late_limit", &p.LateLimit, time.Second)
	b.duration("jitter", &p.Jitter, 0)
	p.StartsAt, p.ExpiresAt = b.moment("starts_at", zone), b.moment("expires_at", zone)
	if b.done(); len(b.errors) == 0 && enabled && schedule.Of(p).Next(time.Unix(0, 0)).IsZero() {
		b.fail(b.at, "the schedule never fires: it has no due time from starts_at to expires_at")
	}
	for _, name := range []string{"cron", "crons", "expires_at"} {
		if b.has(name) {
			b.schedule = b.problem(b.where(name), "")
		}
	}
	return p
}

// CheckDue refuses a schedule whose due times have all passed. That is no part of
// reading a file, since one that was stored must stay readable.
func (j *Job) CheckDue(now time.Time) error {
	if p := schedule.Of(j.Spec.Periodic); p == nil || !p.Next(now).IsZero() {
		return nil
	}
	problem := j.schedule
	problem.Message = "the schedule never fires again: its due times have all passed"
	return &Error{[]Problem{problem}}
}

func (b *block) crons(p *pb.Periodic) {
	setting, one := "crons", ""
	b.texts("crons", &p.Crons)
	if b.text("cron", &one) {
		if setting, p.Crons = "cron", []string{one}; b.has("crons") {
			b.fail(b.where("cron"), "give either cron or crons; crons takes a list")
		}
	}
	if len(p.Crons) == 0 || len(p.Crons) > maxCrons {
		b.fail(b.where(setting), `periodic needs from 1 to %d schedules, as in: crons = ["*/15 * * * *"]`, maxCrons)
		return
	}
	for _, expr := range p.Crons {
		if warning, err := schedule.Check(expr); err != nil {
			b.fail(b.where(setting), "%v", err)
		} else if warning != "" {
			b.warn(b.where(setting), "%s", warning)
		}
	}
}

// moment reads a time, which is in the zone unless it has an offset.
func (b *block) moment(name string, zone *time.Location) *timestamppb.Timestamp {
	var text string
	if !b.text(name, &text) {
		return nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, strings.Replace(strings.ToUpper(strings.TrimSpace(text)), " ", "T", 1), zone); err == nil && t.Year() >= 1970 && t.Year() < 9999 {
			return pb.Time(t)
		}
	}
	b.fail(b.where(name), `%s must be a time such as "2030-01-31T09:00:00Z", not %q`, name, text)
	return nil
}

func (b *block) after(self string) *pb.After {
	a := &pb.After{On: pb.Outcome_success}
	b.texts("jobs", &a.Jobs)
	slices.Sort(a.Jobs)
	switch a.Jobs = slices.Compact(a.Jobs); {
	case len(a.Jobs) == 0 || len(a.Jobs) > maxAfter:
		b.fail(b.where("jobs"), `after needs from 1 to %d jobs, as in: jobs = ["extract"]`, maxAfter)
	case slices.Contains(a.Jobs, self):
		b.fail(b.where("jobs"), "the job would have to run after itself")
	}
	for _, name := range a.Jobs {
		if err := CheckName(name); err != nil {
			b.fail(b.where("jobs"), "%v", err)
		}
	}
	choice(b, "on", &a.On, named[pb.Outcome](pb.Outcome_value))
	b.done()
	return a
}

func (b *block) parameterized() *pb.Parameterized {
	p := &pb.Parameterized{Payload: pb.Parameterized_optional}
	choice(b, "payload", &p.Payload, named[pb.Parameterized_Payload](pb.Parameterized_Payload_value))
	b.texts("meta_required", &p.MetaRequired)
	b.texts("meta_optional", &p.MetaOptional)
	for _, key := range p.MetaOptional {
		if slices.Contains(p.MetaRequired, key) {
			b.fail(b.where("meta_optional"), "%q is both required and optional", key)
		}
	}
	b.done()
	return p
}

func (b *block) payloadFile(spec *pb.JobSpec, t *pb.Task) {
	child := b.one("dispatch_payload")
	if child == nil {
		return
	}
	child.require("file")
	if child.text("file", &t.PayloadFile) && (!filepath.IsLocal(t.PayloadFile) || path.Clean(t.PayloadFile) == ".") {
		b.fail(child.where("file"), `file must lie inside the task's local directory, as "input.json" does`)
	}
	if child.done(); spec.Parameterized == nil {
		b.fail(child.at, "only a job with a parameterized block is given a payload; add one")
	}
}

func (b *block) notifying(spec *pb.JobSpec) {
	outcomes := named[pb.Outcome](pb.Outcome_value)
	for i, child := range b.all("notify") {
		n := &pb.Notify{On: pb.Outcome_any}
		child.require("url")
		if child.text("url", &n.Url) {
			if u, err := url.Parse(n.Url); err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" {
				b.fail(child.where("url"), "url must begin with http:// or https:// and name a host")
			}
		}
		if attr := child.body.Attributes["on"]; attr != nil && isList(attr.Expr) {
			var listed []string
			child.texts("on", &listed)
			slices.Sort(listed)
			if listed = slices.Compact(listed); len(listed) == 0 || slices.ContainsFunc(listed, func(word string) bool { return outcomes[word] == 0 }) {
				b.fail(child.where("on"), `on is "success", "failure" or "any"`)
			} else if len(listed) == 1 {
				n.On = outcomes[listed[0]]
			}
		} else {
			choice(child, "on", &n.On, outcomes)
		}
		if child.done(); i == maxNotify {
			b.fail(child.at, "the job has more than %d of these, which is the limit", maxNotify)
		}
		spec.Notify = append(spec.Notify, n)
	}
}

func isList(expr hclsyntax.Expression) bool {
	_, ok := expr.(*hclsyntax.TupleConsExpr)
	return ok
}
