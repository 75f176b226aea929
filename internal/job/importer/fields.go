package importer

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"strconv"
	"strings"
)

// The positions of the fields of a schedule that has seconds.
const (
	SecondField = iota
	MinuteField
	HourField
	DayField
	MonthField
	WeekdayField
)

// bounds are the lowest and the highest value of a field.
type bounds struct{ low, high int }

var fieldBounds = [...]bounds{
	SecondField:  {low: 0, high: 59},
	MinuteField:  {low: 0, high: 59},
	HourField:    {low: 0, high: 23},
	DayField:     {low: 1, high: 31},
	MonthField:   {low: 1, high: 12},
	WeekdayField: {low: 0, high: 6},
}

// TranslateFields rewrites what other schedulers accept and Muster does not, in the
// fields of a schedule that start at position first. Where it must choose a value,
// it notes that as a problem, and the same seed gives the same choice.
func (r *Result) TranslateFields(line int, fields []string, first int, seed string) []string {
	translated := make([]string, len(fields))
	for i, field := range fields {
		items := strings.Split(field, ",")
		for k, item := range items {
			item = resolveRandom(item, fieldBounds[first+i], seed)
			items[k] = dropLongStep(item, fieldBounds[first+i])
		}
		translated[i] = strings.Join(items, ",")

		if strings.Count(field, "~") > strings.Count(translated[i], "~") {
			r.Problemf(line, "Muster has no ~ in schedules, so %.40q became %.40q, which may not be the time it had; "+
				"periodic { jitter } spreads jobs out", field, translated[i])
		}
	}
	return translated
}

// resolveRandom picks a value for "~" or "low~high", which leave the choice to the
// scheduler. It returns anything else as it is.
func resolveRandom(item string, field bounds, seed string) string {
	span, stepText, hasStep := strings.Cut(item, "/")
	lowText, highText, isRandom := strings.Cut(span, "~")
	low, lowErr := strconv.Atoi(cmp.Or(lowText, strconv.Itoa(field.low)))
	high, highErr := strconv.Atoi(cmp.Or(highText, strconv.Itoa(field.high)))
	if !isRandom || lowErr != nil || highErr != nil || low < 0 || low > high || high > 59 {
		return item
	}

	choices := high - low + 1
	hash := int(crc32.ChecksumIEEE([]byte(seed)) >> 1)
	if !hasStep {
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
func dropLongStep(item string, field bounds) string {
	span, stepText, _ := strings.Cut(item, "/")
	if step, err := strconv.Atoi(stepText); err != nil || step <= field.high {
		return item
	}
	if span == "*" {
		return strconv.Itoa(field.low)
	}
	first, _, _ := strings.Cut(span, "-")
	return first
}
