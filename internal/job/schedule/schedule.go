// Package schedule says when a periodic job is due. It owns the syntax of
// schedule expressions and the rule for clock changes, and it has no clock.
package schedule

import (
	"errors"
	"fmt"
	"time"
)

// A Schedule is the union of some expressions in one time zone. Its due times
// are whole seconds. It never changes, so goroutines may share it.
type Schedule struct {
	rules []rule
	zone  *time.Location
}

// A rule is one parsed expression.
type rule interface {
	// firstFrom returns the earliest due time that is not before from, or the
	// zero time if there is none. from is a whole second.
	firstFrom(from time.Time, zone *time.Location) time.Time
}

// Check reports what is wrong with an expression, or what may surprise its
// author. Neither text repeats the whole expression.
func Check(expr string) (warning string, err error) {
	_, warning, err = parse(expr)
	return warning, err
}

// New returns the schedule that is due whenever one of exprs is, in the zone
// that LoadZone finds by that name.
func New(exprs []string, zone string) (*Schedule, error) {
	if len(exprs) == 0 {
		return nil, errors.New(`a schedule needs at least one expression, such as "0 3 * * *"`)
	}
	loc, err := LoadZone(zone)
	if err != nil {
		return nil, err
	}

	s := &Schedule{zone: loc, rules: make([]rule, len(exprs))}
	for i, expr := range exprs {
		s.rules[i], _, err = parse(expr)
		if err != nil {
			return nil, fmt.Errorf("schedule %.80q: %w", expr, err)
		}
	}
	return s, nil
}

// Next returns the first due time strictly later than after, in UTC, or the
// zero time if there is none.
func (s *Schedule) Next(after time.Time) time.Time {
	from := time.Unix(after.Unix()+1, 0)
	var next time.Time
	for _, r := range s.rules {
		due := r.firstFrom(from, s.zone)
		if due.IsZero() {
			continue
		}
		if next.IsZero() || due.Before(next) {
			next = due
		}
	}
	return next.UTC()
}
