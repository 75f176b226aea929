package schedule

import (
	"errors"
	"fmt"
	"strings"
	"time"
)

// shorthands holds the cron expression that each of these names stands for.
var shorthands = map[string]string{
	"@yearly":   "0 0 1 1 *",
	"@annually": "0 0 1 1 *",
	"@monthly":  "0 0 1 * *",
	"@weekly":   "0 0 * * 0",
	"@daily":    "0 0 * * *",
	"@midnight": "0 0 * * *",
	"@hourly":   "0 * * * *",
	"@minutely": "* * * * *",
}

// parse reads one expression of any kind.
func parse(expr string) (r rule, warning string, err error) {
	words := strings.Fields(expr)
	if len(words) == 0 || !strings.HasPrefix(words[0], "@") {
		return parseCron(words)
	}

	name := strings.ToLower(words[0])
	rest := strings.Join(words[1:], " ")
	cron, known := shorthands[name]
	switch {
	case name == "@every":
		r, err = parseEvery(rest)
	case name == "@at":
		r, err = parseAt(rest)
	case !known:
		err = fmt.Errorf("%.40q is not a schedule; "+
			"use @yearly, @monthly, @weekly, @daily, @hourly, @minutely, @every DURATION or @at TIME", words[0])
	case rest != "":
		err = fmt.Errorf("%s takes nothing after it; remove %.40q", name, rest)
	default:
		return parseCron(strings.Fields(cron))
	}
	return r, "", err
}

// MayEnd reports, without parsing it, whether an expression could have a last due time.
func MayEnd(expr string) bool {
	words := strings.Fields(expr)
	isAt := len(words) > 1 && strings.EqualFold(words[0], "@at")
	namesYears := len(words) > 5 && words[len(words)-1] != "*"
	return isAt || namesYears
}

// everyRule is due at the multiples of a number of seconds since the Unix epoch,
// so every server agrees on its times without remembering a start.
type everyRule int64

func parseEvery(text string) (rule, error) {
	d, err := time.ParseDuration(text)
	if err != nil {
		return nil, fmt.Errorf(`@every needs a duration in h, m and s, such as "@every 1h30m", not %.40q`, text)
	}
	if d < time.Second || d%time.Second != 0 {
		return nil, fmt.Errorf("@every needs a whole number of seconds, 1s or more, not %s", d)
	}
	return everyRule(d / time.Second), nil
}

func (e everyRule) firstFrom(from time.Time, _ *time.Location) time.Time {
	period := int64(e)
	wait := (period - from.Unix()%period) % period
	return time.Unix(from.Unix()+wait, 0)
}

// onceRule is due at one instant.
type onceRule time.Time

func (o onceRule) firstFrom(from time.Time, _ *time.Location) time.Time {
	if from.After(time.Time(o)) {
		return time.Time{}
	}
	return time.Time(o)
}

// parseAt reads the time of an @at. One with no offset is a wall time in the job's zone.
func parseAt(text string) (rule, error) {
	stamp := strings.ToUpper(strings.Replace(text, " ", "T", 1))
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04"} {
		t, err := time.Parse(layout, stamp)
		switch {
		case err != nil:
			continue
		case t.Nanosecond() != 0:
			return nil, errors.New("@at needs a whole second; remove the fraction")
		case layout == time.RFC3339:
			return onceRule(t), nil
		}
		match := func(from time.Time) time.Time { return onceRule(t).firstFrom(from, time.UTC) }
		return wallRule{match: match}, nil
	}
	return nil, fmt.Errorf("@at needs a time such as 2030-01-02T15:04:05Z, "+
		"or 2030-01-02T15:04:05 for the job's time zone, not %.40q", text)
}
