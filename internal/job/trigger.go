package job

import (
	"cmp"
	"errors"
	"net/url"
	"path"
	"path/filepath"
	"slices"
	"time"

	"muster/internal/job/schedule"
	"muster/pb"
)

// This file holds what starts the runs of a batch job, and who is told of their ends.

func (s scope) completeTriggers(spec *pb.JobSpec) {
	for _, field := range []string{"periodic", "parameterized", "after"} {
		if !spec.Batch() && !s.isZero(field) {
			s.refuseUnlessBatch(field)
		}
	}
	if spec.Periodic != nil {
		s.child("periodic", spec.Periodic).completePeriodic(spec.Periodic)
	}
	if spec.After != nil {
		s.child("after", spec.After).completeAfter(spec.After)
	}
	if spec.Parameterized != nil {
		s.child("parameterized", spec.Parameterized).completeParameterized(spec.Parameterized)
	}
}

func (s scope) refuseUnlessBatch(field string) {
	s.errorf(field, `%s is for work that ends; set type = "batch" in the job`, s.name(field))
}

func (s scope) completePeriodic(p *pb.Periodic) {
	p.Overlap = cmp.Or(p.Overlap, pb.Periodic_allow)
	p.CatchUp = cmp.Or(p.CatchUp, pb.Periodic_latest)
	defaultDuration(&p.LateLimit, time.Minute)

	if _, err := schedule.LoadZone(p.TimeZone); err != nil {
		s.errorf("time_zone", "%s: %v", s.name("time_zone"), err)
	}
	if len(p.Crons) == 0 || len(p.Crons) > maxCrons {
		s.errorf("crons", `periodic needs from 1 to %d schedules, as in: crons = ["*/15 * * * *"]`, maxCrons)
		return
	}
	for _, cron := range p.Crons {
		warning, err := schedule.Check(cron)
		s.check("crons", err)
		if warning != "" {
			s.warnf("crons", "%s", warning)
		}
	}

	if s.isSound() && !p.Disabled && schedule.NewPeriodic(p).Next(time.Unix(0, 0)).IsZero() {
		s.errorf(self, "the schedule never fires: it has no due time from starts_at to expires_at")
	}
}

// CheckDue refuses a complete spec whose due times have all passed. It is no part
// of Complete, because a job that has outlived its schedule is still valid.
func CheckDue(spec *pb.JobSpec, now time.Time) error {
	if s := schedule.NewPeriodic(spec.Periodic); s != nil && s.Next(now).IsZero() {
		return errors.New("the schedule never fires again: its due times have all passed")
	}
	return nil
}

func (s scope) completeAfter(a *pb.After) {
	a.On = cmp.Or(a.On, pb.Outcome_success)
	slices.Sort(a.Jobs)
	a.Jobs = slices.Compact(a.Jobs)

	switch {
	case len(a.Jobs) == 0 || len(a.Jobs) > maxAfter:
		s.errorf("jobs", `after needs from 1 to %d jobs, as in: jobs = ["extract"]`, maxAfter)
	case slices.Contains(a.Jobs, s.spec.Name):
		s.errorf("jobs", "the job would have to run after itself")
	}
	for _, name := range a.Jobs {
		s.check("jobs", CheckName(name))
	}
}

func (s scope) completeParameterized(p *pb.Parameterized) {
	p.Payload = cmp.Or(p.Payload, pb.Parameterized_optional)
	for _, key := range p.MetaOptional {
		if slices.Contains(p.MetaRequired, key) {
			s.errorf("meta_optional", "%q is both required and optional", key)
		}
	}

	startsByItself := s.spec.Periodic != nil || s.spec.After != nil
	requiresInput := len(p.MetaRequired) > 0 || p.Payload == pb.Parameterized_required
	if startsByItself && requiresInput {
		s.errorf(self, "a run that starts by itself has nobody to give it what this requires; make those optional")
	}
}

// checkPayloadFile checks where a task is given the payload of its run.
func (s scope) checkPayloadFile(t *pb.Task) {
	const field = "payload_file"
	if !s.isMentioned(field) {
		return
	}

	inside := filepath.IsLocal(t.PayloadFile) && path.Clean(t.PayloadFile) != "."
	if s.isSet(field) && !inside {
		s.errorf(field, `%s must lie inside the task's local directory, as "input.json" does`, s.name(field))
	}
	if s.spec.Parameterized == nil {
		s.report.addError(Problem{
			Path:    s.pathOf(field),
			Kind:    NotAllowed,
			Message: "only a job with a parameterized block is given a payload; add one",
		})
	}
}

func (s scope) completeNotify(spec *pb.JobSpec) {
	for i, n := range spec.Notify {
		notify := s.element("notify", i, n)
		n.On = cmp.Or(n.On, pb.Outcome_any)
		if n.Format == pb.Notify_json {
			n.Format = pb.Notify_no_format // which is the same, and needs no feature
		}
		if notify.require("url") && !IsWebhookURL(n.Url) {
			notify.errorf("url", "url must begin with http:// or https:// and name a host")
		}
		if i == maxNotify {
			notify.errorf(self, "the job has more than %d of these, which is the limit", maxNotify)
		}
	}
}

// IsWebhookURL reports whether a webhook can be sent to that address.
func IsWebhookURL(text string) bool {
	u, err := url.Parse(text)
	if err != nil || u.Host == "" {
		return false
	}
	return u.Scheme == "http" || u.Scheme == "https"
}
