package check

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
)

func TestWatchReportsChangesAndRestarts(t *testing.T) {
	restart := func(limit uint32, grace time.Duration, ignoreWarnings bool) *pb.CheckRestart {
		return &pb.CheckRestart{Limit: limit, Grace: durationpb.New(grace), IgnoreWarnings: ignoreWarnings}
	}
	for name, c := range map[string]struct {
		spec       *pb.Check
		wasPassing bool
		// One letter for each second, which is the interval: pass, fail or warn.
		results, want string
	}{
		"only changes are reported": {
			spec: &pb.Check{}, results: "ppffp", want: "0s passing, 2s down, 4s passing"},
		"a new cause is a change": {
			spec: &pb.Check{}, results: "pfw", want: "0s passing, 1s down, 2s slow"},
		"passes must come in a row": {
			spec: &pb.Check{SuccessBeforePassing: 2}, results: "pfpp",
			want: "0s has not passed often enough yet, 1s down, 2s has not passed often enough yet, 3s passing"},
		"failures must come in a row": {
			spec: &pb.Check{FailuresBeforeCritical: 2}, results: "pfpff", want: "0s passing, 4s down"},
		"a status from before is not reported again": {
			spec: &pb.Check{}, wasPassing: true, results: "ppf", want: "2s down"},
		"a check that was passing gets no quick retries": {
			spec: &pb.Check{FailuresBeforeCritical: 3}, wasPassing: true, results: "fpfff", want: "4s down"},
		"the limit is reached once": {
			spec: &pb.Check{CheckRestart: restart(2, 0, false)}, results: "pffff",
			want: "0s passing, 1s down, 2s restart: down"},
		"a pass clears the count": {
			spec: &pb.Check{CheckRestart: restart(2, 0, false)}, results: "pfpf",
			want: "0s passing, 1s down, 2s passing, 3s down"},
		"the quick first tries count as one": {
			spec: &pb.Check{CheckRestart: restart(2, 0, false)}, results: "f", want: "0s down"},
		"failures in the grace do not count": {
			spec: &pb.Check{CheckRestart: restart(2, 3*time.Second, false)}, results: "pffff",
			want: "0s passing, 1s down, 4s restart: down"},
		"failures below the threshold do not count": {
			spec: &pb.Check{FailuresBeforeCritical: 2, CheckRestart: restart(1, 0, false)}, results: "pff",
			want: "0s passing, 2s down, 2s restart: down"},
		"warnings count": {
			spec: &pb.Check{CheckRestart: restart(1, 0, false)}, results: "pw",
			want: "0s passing, 1s slow, 1s restart: slow"},
		"warnings can be ignored": {
			spec: &pb.Check{CheckRestart: restart(1, 0, true)}, results: "pwwf",
			want: "0s passing, 1s slow, 3s down, 3s restart: down"},
	} {
		t.Run(name, func(t *testing.T) {
			span := time.Duration(len(c.results)) * time.Second
			got := watchWithFakeClock(t, c.spec, c.wasPassing, span, func(at time.Duration) error {
				return map[byte]error{'f': errors.New("down"), 'w': warning{errors.New("slow")}}[c.results[at/time.Second]]
			})
			if got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
		})
	}
}

func TestAServerThatStartsLateIsSeenWithinTheInterval(t *testing.T) {
	got := watchWithFakeClock(t, &pb.Check{}, false, time.Second, func(at time.Duration) error {
		if at < 100*time.Millisecond {
			return errors.New("down")
		}
		return nil
	})
	if want := "0s down, 120ms passing"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// watchWithFakeClock runs a script check with an interval of one second, and returns what it
// reported within span. result gives the outcome of a probe at a time since the start.
func watchWithFakeClock(
	t *testing.T, spec *pb.Check, wasPassing bool, span time.Duration, result func(at time.Duration) error,
) string {
	spec.Type = pb.Check_script
	spec.Interval = durationpb.New(time.Second)
	spec.Timeout = durationpb.New(time.Hour)

	var reports []string
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), span-time.Millisecond)
		defer cancel()
		began := time.Now()
		report := func(what string) { reports = append(reports, fmt.Sprint(time.Since(began), " ", what)) }
		script := func(context.Context, io.Writer) (int32, error) { return 0, result(time.Since(began)) }
		Watch(ctx, Target{Spec: spec, Script: script}, &pb.CheckStatus{Passing: wasPassing}, Watcher{
			Changed: func(s *pb.CheckStatus) {
				if s.Passing {
					report("passing")
				} else {
					report(s.Output)
				}
			},
			RestartLimitReached: func(output string) { report("restart: " + output) },
		})
	})
	return strings.Join(reports, ", ")
}
