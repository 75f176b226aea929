package dkron

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"muster/internal/job/importer"
	"muster/internal/job/schedule"
	"muster/pb"
)

// trigger holds the settings that say when a Dkron job runs.
type trigger struct {
	schedule, parent, timezone, concurrency *value
	disabled, forbidsOverlap                bool
	startsAt, expiresAt                     time.Time
}

func (c converter) convertTrigger(zone string, newNames map[string]string) *refusal {
	t := trigger{
		schedule:    c.scalar("schedule"),
		parent:      c.scalar("parent_job"),
		timezone:    c.scalar("timezone"),
		disabled:    c.boolean("disabled"),
		startsAt:    c.time("starts_at"),
		expiresAt:   c.time("expires_at"),
		concurrency: c.scalar("concurrency"),
	}
	switch strings.ToLower(strings.TrimSpace(t.concurrency.text)) {
	case "", "allow":
	case "forbid":
		t.forbidsOverlap = true
	default:
		c.Problemf(t.concurrency.line, `concurrency is taken as "allow": %.40q is neither that nor "forbid"`, t.concurrency.text)
	}

	// Dkron ignores the schedule of a job that has a parent.
	if t.parent.text != "" || strings.TrimSpace(t.schedule.text) == "@manually" {
		return c.convertUnscheduled(t, cmp.Or(newNames[t.parent.text], t.parent.text))
	}
	return c.convertScheduled(t, zone)
}

func (c converter) convertScheduled(t trigger, defaultZone string) *refusal {
	zone, err := importer.ZoneName(cmp.Or(t.timezone.text, defaultZone))
	if err != nil {
		return t.timezone.refusef("%w", err)
	}
	if !t.expiresAt.IsZero() && !t.expiresAt.After(t.startsAt) {
		return c.scalar("expires_at").refusef("expires_at is not later than starts_at, so it would never run")
	}
	cron, err := c.translateSchedule(t.schedule)
	if err != nil {
		return t.schedule.refusef("%w", err)
	}

	c.job.Periodic = &pb.Periodic{
		Crons:     []string{cron},
		TimeZone:  zone,
		Disabled:  t.disabled,
		StartsAt:  pb.Time(t.startsAt.Truncate(time.Second)),
		ExpiresAt: pb.Time(t.expiresAt.Truncate(time.Second)),
	}
	if t.forbidsOverlap {
		c.job.Periodic.Overlap = pb.Periodic_skip
	}
	return nil
}

// convertUnscheduled handles a job that runs by hand, or after the job whose new name is parent.
func (c converter) convertUnscheduled(t trigger, parent string) *refusal {
	switch {
	case t.parent.text == c.oldName.text:
		return t.parent.refusef("it is its own parent_job")
	case parent != "" && t.disabled:
		c.Problemf(t.parent.line,
			"%s is disabled, so it will run only by hand; to enable it, replace parameterized with: after { jobs = [%.40q] }",
			c.job.Name, parent)
	default:
		c.job.Parent = parent
	}

	if t.forbidsOverlap {
		c.Problemf(t.concurrency.line, "runs of %s may overlap: only a job with a schedule can forbid that", c.job.Name)
	}
	if !t.startsAt.IsZero() || !t.expiresAt.IsZero() {
		line := max(c.scalar("starts_at").line, c.scalar("expires_at").line)
		c.Problemf(line, "starts_at and expires_at are left out: only a job with a schedule has them")
	}
	return nil
}

// translateSchedule returns Muster's form of a schedule, which has the year as a seventh field.
func (c converter) translateSchedule(v *value) (string, error) {
	fields := strings.Fields(v.text)
	switch {
	case len(fields) == 0:
		return "", errors.New(`it has neither a schedule nor a parent_job; "@manually" is the schedule of a job that runs by hand`)
	case strings.HasPrefix(fields[0], "@"):
	case len(fields) != 6:
		return "", fmt.Errorf("the schedule %.40q has %d fields, and Dkron's have six, with seconds first", v.text, len(fields))
	default:
		fields = append(c.TranslateFields(v.line, fields, importer.SecondField, c.oldName.text), "*")
		// To Dkron */1 is a star. To Muster it would be a restriction that every day meets.
		for _, i := range []int{importer.DayField, importer.WeekdayField} {
			if fields[i] == "*/1" {
				fields[i] = "*"
			}
		}
	}

	cron := strings.Join(fields, " ")
	if _, err := schedule.Check(cron); err != nil {
		return "", fmt.Errorf("schedule %.40q: %w", v.text, err)
	}
	return cron, nil
}
