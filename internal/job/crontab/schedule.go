package crontab

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"muster/internal/job/importer"
	"muster/internal/job/schedule"
)

// The positions of the two day fields in an entry, which has no seconds.
const (
	dayField     = importer.DayField - importer.MinuteField
	weekdayField = importer.WeekdayField - importer.MinuteField
)

// translateSchedule returns Muster's form of an entry's schedule. If it also returns
// weekdays, the command must do nothing on any other.
func (r *reader) translateSchedule(line int, when, seed string) (cron string, weekdays []time.Weekday, err error) {
	if strings.EqualFold(when, "@reboot") {
		return "", nil, errors.New(`@reboot has no equivalent; to keep a program running, write a job of type "service" or "system"`)
	}
	if strings.HasPrefix(when, "@") {
		if _, err := schedule.Check(when); err != nil {
			return "", nil, fmt.Errorf("%.40q is not a schedule of cron; "+
				"use five fields, @yearly, @monthly, @weekly, @daily or @hourly", when)
		}
		return when, nil, nil
	}

	typed := strings.FieldsFunc(when, func(c rune) bool { return c == ' ' || c == '\t' })
	fields := r.TranslateFields(line, typed, importer.MinuteField, seed)
	if _, err := schedule.Check(strings.Join(fields, " ")); err != nil {
		return "", nil, err
	}
	if typed[dayField][0] == '*' || typed[weekdayField][0] == '*' {
		weekdays, err = intersectDays(fields)
		if err != nil {
			return "", nil, err
		}
	}

	// This is checked again, because without its weekdays the schedule may never be due.
	cron = strings.Join(fields, " ")
	_, err = schedule.Check(cron)
	return cron, weekdays, err
}

// intersectDays applies cron's rule that a day must match both day fields if either
// starts with a star. Muster, given two restricted fields, takes a day that matches
// either. So intersectDays turns one of the fields into a plain star. If both
// restrict the days, it keeps the day of the month, and returns the weekdays for
// the command to check.
func intersectDays(fields []string) ([]time.Weekday, error) {
	day, weekday := fields[dayField], fields[weekdayField]
	if day == "*" || weekday == "*" {
		return nil, nil
	}

	byDay, err := matchingDays(day, "*")
	if err != nil {
		return nil, err
	}
	if len(byDay) == daysInSample {
		fields[dayField] = "*"
		return nil, nil
	}

	fields[weekdayField] = "*"
	byWeekday, err := matchingDays("*", weekday)
	if err != nil || len(byWeekday) == daysInSample {
		return nil, err
	}
	if strings.ContainsAny(weekday, "#lL") {
		return nil, fmt.Errorf("cron has no day of week %.40q", weekday)
	}
	var weekdays []time.Weekday
	for _, t := range byWeekday {
		if t.Day() <= 7 {
			weekdays = append(weekdays, t.Weekday())
		}
	}
	return weekdays, nil
}

const daysInSample = 31

// matchingDays returns the days on which a pair of day fields match, in a sample
// month that has 31 days and begins on a Sunday.
func matchingDays(day, weekday string) ([]time.Time, error) {
	s, err := schedule.New([]string{"0 0 " + day + " * " + weekday}, "")
	if err != nil {
		return nil, err
	}
	dayBefore := time.Date(2022, time.December, 31, 0, 0, 0, 0, time.UTC)
	return s.Between(dayBefore, dayBefore.AddDate(0, 0, daysInSample), daysInSample).Newest, nil
}
