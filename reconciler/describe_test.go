package reconciler

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// This file puts plans into the words of the transcripts.

// lines collects output.
type lines []string

func (l *lines) addf(format string, args ...any) { *l = append(*l, fmt.Sprintf(format, args...)) }

// describePlan returns a line for each decision of a plan that has not been committed yet.
func (tc *testCluster) describePlan(plan Plan) []string {
	var out lines
	for _, c := range plan.Changes {
		job := c.Preview()
		tc.describeSlotRecords(&out, job, c)
		tc.describeIntents(&out, c)
		for _, r := range c.Runs {
			if r.Record != nil {
				out = append(out, describeRun(c.Key, r.Record))
			}
		}
		tc.describePlacements(&out, job, c)
		for _, e := range c.Events {
			if isNotable(e) {
				out = append(out, e.Message)
			}
		}
		for _, n := range c.Notices {
			out.addf("notify %s", n.Url)
		}
	}
	return out
}

func (tc *testCluster) describeSlotRecords(out *lines, job *store.Job, c *store.Change) {
	for _, s := range c.Slots {
		switch {
		case s.Record.GetRetryAt() != nil:
			out.addf("retry %s at %s", job.SlotName(s.Slot), tc.fromNow(s.Record.RetryAt.AsTime()))
		case s.Record != nil && s.Record.Outcome != pb.Run_succeeded:
			out.addf("give up on %s", job.SlotName(s.Slot))
		}
	}
}

// describeIntents describes what a change does to allocs that exist.
func (tc *testCluster) describeIntents(out *lines, c *store.Change) {
	name := func(ref store.AllocRef) string { return describeAlloc(tc.Alloc(ref.ID)) }
	for _, u := range c.Unknown {
		out.addf("unknown %s until %s", name(u.Alloc), tc.fromNow(u.Until))
	}
	for _, r := range c.Reconnect {
		if r.Verdict == pb.Intent_no_verdict {
			out.addf("back %s", name(r.Alloc))
		} else {
			out.addf("keep %s: %s", name(r.Alloc), r.Verdict)
		}
	}
	for _, s := range c.Stop {
		out.addf("stop %s: %s", name(s.Alloc), s.Why)
	}
	for _, p := range c.Preempt {
		out.addf("preempt %s for %s", name(p.Alloc), p.For.Name)
	}
	for _, m := range c.Move {
		out.addf("move %s to v%d", name(m.Alloc), m.Version.Version)
	}
	for _, g := range c.GrantRestart {
		out.addf("restart %s", name(g.Alloc))
	}
}

func (tc *testCluster) describePlacements(out *lines, job *store.Job, c *store.Change) {
	for _, p := range c.Place {
		placed := p.Placed
		line := fmt.Sprintf("place %s v%d", job.SlotNameOn(store.SlotOf(placed), placed.Node), placed.Version)
		if placed.Purpose != pb.Placed_no_purpose {
			line += " as " + placed.Purpose.String()
		}
		if placed.Previous != "" {
			line += fmt.Sprintf(" with the disk of attempt %d", tc.Alloc(placed.Previous).Placed.Attempt)
		}
		*out = append(*out, line)
	}
}

// isNotable reports whether an event says something that the other lines of a transcript do not.
func isNotable(e *pb.Event) bool {
	mentions := func(phrase string) bool { return strings.Contains(e.Message, phrase) }
	phrases := []string{"rolled back", "overdue", "set back", "have stopped"}
	return e.Kind == pb.Event_deployment || slices.ContainsFunc(phrases, mentions)
}

func (tc *testCluster) fromNow(t time.Time) string {
	return "+" + textfmt.Duration(t.Sub(tc.now).Round(time.Second))
}

func describeRun(job store.JobKey, r *pb.Run) string {
	text := fmt.Sprintf("%s run %d due %s %s", job.Name, r.Number, r.Due.AsTime().Format("Jan 2 15:04:05"), r.State)
	if len(r.Results) > 0 && r.Results[0].Attempts > 1 {
		text += fmt.Sprintf(" after %d starts", r.Results[0].Attempts)
	}
	return text + causeSuffix(r.Cause)
}
