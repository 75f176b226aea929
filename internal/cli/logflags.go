package cli

import (
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/job/logline"
	"muster/pb"
)

const logTimeHint = `a time ago, such as 90s, 15m, 2h or 3d, ` +
	`or a time, such as 14:05, 2027-01-31, "2027-01-31 14:05" or 2027-01-31T14:05:00Z`

// logOptions returns what the flags of `logs` ask for.
func (in *invocation) logOptions(now time.Time) (options *pb.LogOptions, err error) {
	options = &pb.LogOptions{Follow: in.Bool("follow"), Task: in.String("task"), Grep: in.String("grep")}
	if options.Tail, err = in.optionalUintFlag("tail"); err != nil {
		return nil, err
	}
	if options.Since, err = in.logTimeFlag("since", now); err != nil {
		return nil, err
	}
	if options.Until, err = in.logTimeFlag("until", now); err != nil {
		return nil, err
	}
	if _, err := logline.NewFilter(options); err != nil {
		flag, problem, _ := strings.Cut(err.Error(), " ") // The error begins with the option's name.
		return nil, flagErrorf(flag, "%s", problem)
	}
	return options, nil
}

// logTimeFlag returns nil if the flag is not given.
func (in *invocation) logTimeFlag(name string, now time.Time) (*timestamppb.Timestamp, error) {
	if !in.IsSet(name) {
		return nil, nil
	}
	t, ok := parseLogTime(strings.TrimSpace(in.String(name)), now)
	if !ok || t.Year() < 1 {
		return nil, flagErrorf(name, "must be %s, not %q", logTimeHint, in.String(name))
	}
	return timestamppb.New(t), nil
}

// parseLogTime reads the forms of logTimeHint. A time with no zone is in that of now.
func parseLogTime(text string, now time.Time) (t time.Time, ok bool) {
	if ago, err := time.ParseDuration(text); err == nil {
		return now.Add(-ago), ago >= 0
	}
	if number, isDays := strings.CutSuffix(text, "d"); isDays {
		days, err := strconv.ParseUint(number, 10, 16)
		return now.Add(-time.Duration(days) * 24 * time.Hour), err == nil
	}

	text = strings.Replace(strings.ToUpper(text), " ", "T", 1)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, text, now.Location()); err == nil {
			return t, true
		}
	}
	// A time of day is the last one that has passed.
	for _, layout := range []string{time.TimeOnly, "15:04"} {
		if clock, err := time.Parse(layout, text); err == nil {
			year, month, day := now.Date()
			t = time.Date(year, month, day, clock.Hour(), clock.Minute(), clock.Second(), clock.Nanosecond(), now.Location())
			if t.After(now) {
				t = t.AddDate(0, 0, -1)
			}
			return t, true
		}
	}
	return time.Time{}, false
}
