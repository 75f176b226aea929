package schedule

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/cronexpr"
)

// beforeAll is a wall time earlier than any that an expression can name.
var beforeAll = time.Date(1969, time.December, 31, 0, 0, 0, 0, time.UTC)

// parseCron reads five, six or seven fields. Six bring a warning, because other
// schedulers read the first of six as seconds.
func parseCron(words []string) (r rule, warning string, err error) {
	switch len(words) {
	case 5:
		r, err = compile(slices.Concat([]string{"0"}, words, []string{"*"}))
	case 6:
		const order = "six fields are read as minute, hour, day of month, month, day of week and year"
		advice := fmt.Sprintf("if the first is meant as seconds, write seven: %.80q", strings.Join(words, " ")+" *")
		r, err = compile(slices.Concat([]string{"0"}, words))
		if err != nil {
			return nil, "", fmt.Errorf("%w (%s; %s)", err, order, advice)
		}
		warning = order + "; " + advice
	case 7:
		r, err = compile(words)
	default:
		err = fmt.Errorf("a cron expression has five fields (minute, hour, day of month, month, day of week), "+
			"or seven with seconds first and the year last; this has %d", len(words))
	}
	return r, warning, err
}

// compile makes a rule of all seven fields.
func compile(words []string) (rule, error) {
	expanded := make([]string, len(fields))
	for i, f := range fields {
		list, err := f.expand(words[i])
		if err != nil {
			return nil, fmt.Errorf("%s field %.40q: %w", f.name, words[i], err)
		}
		expanded[i] = list
	}
	expr, err := cronexpr.Parse(strings.Join(expanded, " "))
	if err != nil {
		return nil, err
	}

	match := func(from time.Time) time.Time {
		if from.Before(beforeAll) {
			from = beforeAll // cronexpr gives up on the zero time.
		}
		// Next overwrites one field of its receiver and only reads the rest, so
		// a shallow copy makes the rule safe to share.
		scratch := *expr
		return scratch.Next(from.Add(-time.Second))
	}
	if match(beforeAll).IsZero() {
		return nil, fmt.Errorf("it is never due: no date has day of month %.40q, month %.40q, day of week %.40q and year %.40q",
			words[3], words[4], words[5], words[6])
	}

	hours := expanded[2]
	everyHour := hours == "*" || strings.Count(hours, ",") == 23
	return wallRule{match: match, everyHour: everyHour}, nil
}
