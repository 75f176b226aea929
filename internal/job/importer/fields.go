package importer

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"strconv"
	"strings"
	"time"

	"muster/internal/job/schedule"
)

// The positions of the fields, when seconds come first.
const (
	minuteField  = 1
	dayField     = 3
	weekdayField = 5
)

var fieldRanges = [...]struct{ min, max int }{{0, 59}, {0, 59}, {0, 23}, {1, 31}, {1, 12}, {0, 6}}

// translateFields rewrites what other schedulers accept and Muster does not,
// in fields that start at a position. It notes each value it had to choose.
func (r *result) translateFields(line int, fields []string, position int, seed string) []string {
	translated := make([]string, len(fields))
	for i, field := range fields {
		bounds := fieldRanges[position+i]
		items := strings.Split(field, ",")
		for k, item := range items {
			items[k] = dropLongStep(settleTilde(item, bounds.min, bounds.max, seed), bounds.min, bounds.max)
		}
		translated[i] = strings.Join(items, ",")
		if strings.Count(field, "~") > strings.Count(translated[i], "~") {
			r.problem(line, "Muster has no ~ in schedules, so %.40q became %.40q, which may not be the time it had; periodic { jitter } spreads jobs out", field, translated[i])
		}
	}
	return translated
}

// settleTilde picks a stable value for "~" or "low~high", which leave the
// choice to the scheduler. It returns anything else as it is.
func settleTilde(item string, low, high int, seed string) string {
	span, stepText, stepped := strings.Cut(item, "/")
	from, to, found := strings.Cut(span, "~")
	low, errLow := strconv.Atoi(cmp.Or(from, strconv.Itoa(low)))
	high, errHigh := strconv.Atoi(cmp.Or(to, strconv.Itoa(high)))
	if !found || errLow != nil || errHigh != nil || low < 0 || low > high || high > 59 {
		return item
	}
	choices, hash := high-low+1, int(crc32.ChecksumIEEE([]byte(seed))>>1)
	if !stepped {
		return strconv.Itoa(low + hash%choices)
	}
	step, err := strconv.Atoi(stepText)
	if err != nil || step < 1 {
		return item
	}
	return fmt.Sprintf("%d-%d/%d", low+hash%min(step, choices), high, step)
}

// dropLongStep turns a step that overshoots its field, such as */60, into the
// only value that it reaches.
func dropLongStep(item string, low, high int) string {
	span, stepText, _ := strings.Cut(item, "/")
	if step, err := strconv.Atoi(stepText); err != nil || step <= high {
		return item
	}
	if span == "*" {
		return strconv.Itoa(low)
	}
	first, _, _ := strings.Cut(span, "-")
	return first
}

// matchingDays returns the days of a 31-day month on which a pair of day fields
// match. The month begins on a Sunday.
func matchingDays(day, weekday string) ([]time.Time, error) {
	s, err := schedule.New([]string{"0 0 " + day + " * " + weekday}, "")
	if err != nil {
		return nil, err
	}
	eve := time.Date(2022, time.December, 31, 0, 0, 0, 0, time.UTC)
	return s.Between(eve, eve.AddDate(0, 0, 31), 31).Newest, nil
}

// vixieDays applies cron's rule that a day must match both day fields if either
// starts with a star. Muster, given two restricted fields, takes a day that
// matches either. Where that differs, the schedule keeps the day of the month,
// and the weekdays are returned for the command to check.
func vixieDays(day, weekday string) (newDay, newWeekday string, onlyOn []time.Weekday, err error) {
	if day == "*" || weekday == "*" {
		return day, weekday, nil, nil
	}
	byDay, err := matchingDays(day, "*")
	if err != nil || len(byDay) == 31 {
		return "*", weekday, nil, err
	}
	byWeekday, err := matchingDays("*", weekday)
	if err != nil || len(byWeekday) == 31 {
		return day, "*", nil, err
	}
	if strings.ContainsAny(weekday, "#lL") {
		return "", "", nil, fmt.Errorf("cron has no day of week %.40q", weekday)
	}
	for _, t := range byWeekday {
		if t.Day() <= 7 {
			onlyOn = append(onlyOn, t.Weekday())
		}
	}
	return day, "*", onlyOn, nil
}
