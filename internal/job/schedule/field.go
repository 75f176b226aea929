package schedule

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A field is one of the seven columns of a cron expression.
type field struct {
	name     string
	min, max int
	names    []string // of the values from min on; the first three letters of each are accepted too

	// special matches the forms that depend on the calendar, which cronexpr
	// works out. Its submatch is the value in the form, if there is one.
	special   *regexp.Regexp
	sundayIs7 bool // 7 is accepted for Sunday, which is 0
}

var fields = [...]field{
	{name: "second", max: 59},
	{name: "minute", max: 59},
	{name: "hour", max: 23},
	{name: "day of month", min: 1, max: 31, special: regexp.MustCompile(`^(?:lw?|(\d+)w)$`)},
	{
		name: "month", min: 1, max: 12,
		names: strings.Fields("january february march april may june july august september october november december"),
	},
	{
		name: "day of week", max: 6, sundayIs7: true, special: regexp.MustCompile(`^(\w+)(?:l|#[1-5])$`),
		names: strings.Fields("sunday monday tuesday wednesday thursday friday saturday"),
	},
	{name: "year", min: 1970, max: 2099},
}

// expand checks a field and rewrites it as "*" or a list without ranges,
// which is all that cronexpr can be trusted with. It takes a backward range for
// an empty one and panics on it later, drops Sunday from 5-7, reads 0-0 as the
// whole week and 01 as Sunday, and ignores whatever follows "*,".
func (f field) expand(text string) (string, error) {
	var items []string
	for item := range strings.SplitSeq(strings.ToLower(text), ",") {
		values, err := f.expandItem(item)
		if err != nil {
			return "", err
		}
		for _, value := range values {
			if !slices.Contains(items, value) {
				items = append(items, value)
			}
		}
	}
	if slices.Contains(items, "*") {
		return "*", nil
	}
	return strings.Join(items, ","), nil
}

// expandItem returns the values that one item of a list stands for.
func (f field) expandItem(text string) ([]string, error) {
	if text == "*" || text == "?" {
		return []string{"*"}, nil
	}
	if f.special != nil {
		if m := f.special.FindStringSubmatch(text); m != nil {
			if m[1] == "" {
				return []string{text}, nil
			}
			v, err := f.parseValue(m[1])
			return []string{strconv.Itoa(v) + text[len(m[1]):]}, err
		}
	}

	span, stepText, stepped := strings.Cut(text, "/")
	first, last, err := f.parseRange(span, stepped)
	if err != nil {
		return nil, err
	}
	step := 1
	if stepped {
		var ok bool
		step, ok = parseDigits(stepText)
		if !ok || step < 1 || step > f.max {
			return nil, fmt.Errorf("the step must be from 1 to %d; for a longer period use @every", f.max)
		}
	}

	var values []string
	for v := first; v <= last; v += step {
		values = append(values, strconv.Itoa(v))
	}
	return values, nil
}

// parseRange reads "*", a range or a value. With a step, a value is only a start.
func (f field) parseRange(text string, stepped bool) (first, last int, err error) {
	if text == "*" {
		return f.min, f.max, nil
	}
	from, to, isRange := strings.Cut(text, "-")
	first, err = f.parseValue(from)
	if err != nil {
		return 0, 0, err
	}
	switch {
	case !isRange && stepped:
		return first, f.max, nil
	case !isRange:
		return first, first, nil
	}

	last, err = f.parseValue(to)
	if err != nil {
		return 0, 0, err
	}
	// A range that ends on Sunday runs to the end of the week, unless it is
	// Sunday alone: 0-7 is every day, but 0-0 and 7-7 are not.
	start, _ := parseDigits(from)
	end, _ := parseDigits(to)
	sundayAlone := first == 0 && start >= end
	if f.sundayIs7 && last == 0 && !sundayAlone {
		last = 7
	}
	if first > last {
		return 0, 0, fmt.Errorf("the range runs backward; to wrap around, write %d-%d,%d-%d", first, f.max, f.min, last)
	}
	return first, last, nil
}

// parseValue reads a number or a name.
func (f field) parseValue(text string) (int, error) {
	if text == "" {
		return 0, errors.New("a value is missing")
	}
	for i, name := range f.names {
		if text == name || text == name[:3] {
			return f.min + i, nil
		}
	}

	v, ok := parseDigits(text)
	switch {
	case ok && f.sundayIs7 && v == 7:
		return 0, nil
	case ok && f.min <= v && v <= f.max:
		return v, nil
	case f.names != nil:
		return 0, fmt.Errorf("%.20q is neither a number from %d to %d nor a name such as %s", text, f.min, f.max, f.names[1][:3])
	}
	return 0, fmt.Errorf("%.20q is not a number from %d to %d", text, f.min, f.max)
}

// parseDigits reads digits alone, without a sign.
func parseDigits(text string) (int, bool) {
	n, err := strconv.ParseUint(text, 10, 16)
	return int(n), err == nil
}
