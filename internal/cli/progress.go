package cli

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// In a pipe, progress is a line at most this often, and a few causes of trouble.
const (
	plainInterval = 2 * time.Second
	plainCauses   = 10
)

// progress shows a rollout: redrawn in place on a terminal, and as a few plain
// lines elsewhere.
type progress struct {
	w     io.Writer
	width int // 0 in a pipe
	drawn int // lines

	lastSummary string
	lastAt      time.Time
	told        map[string]bool
}

func newProgress(w *output) *progress {
	p := &progress{w: w, lastAt: time.Now(), told: map[string]bool{}}
	if os.Getenv("TERM") != "dumb" {
		p.width, _ = w.size()
	}
	return p
}

func (p *progress) show(s *pb.JobStatus) {
	var lines []string
	if d := s.Deployment; s.Job.State == pb.Job_stopped || !d.Active() {
		lines = append(lines, summary(s))
	} else {
		for _, g := range d.Groups {
			lines = append(lines, fmt.Sprintf("%s %s: %s", bar(g), g.Name, groupSummary(g)))
		}
	}
	p.draw(lines, summary(s), troubles(s))
}

// draw shows lines on a terminal, and their summary, if there is one, elsewhere.
func (p *progress) draw(lines []string, summary string, found []trouble) {
	if p.width == 0 {
		p.tellTroubles(found)
		if summary != "" && summary != p.lastSummary && time.Since(p.lastAt) >= plainInterval {
			p.lastSummary, p.lastAt = summary, time.Now()
			fmt.Fprintln(p.w, printable(summary))
		}
		return
	}
	for _, t := range found {
		lines = append(lines, "  "+t.where+t.cause)
	}
	p.clear()
	for _, line := range lines {
		// A line that wrapped could not be erased.
		runes := []rune(textfmt.Printable(line, ""))
		fmt.Fprintln(p.w, string(runes[:min(len(runes), p.width-1)]))
	}
	p.drawn = len(lines)
}

func (p *progress) clear() {
	if p.drawn > 0 {
		fmt.Fprintf(p.w, "\x1b[%dA\r\x1b[J", p.drawn)
		p.drawn = 0
	}
}

func (p *progress) tellTroubles(found []trouble) {
	for _, t := range found {
		kind, _, _ := strings.Cut(t.cause, "; restarting in")
		if !p.told[kind] && len(p.told) < plainCauses {
			p.told[kind] = true
			fmt.Fprintln(p.w, printable(t.where+t.cause))
		}
	}
}

func summary(s *pb.JobStatus) string {
	switch {
	case s.Job.State != pb.Job_stopped && s.Deployment.Active():
		return fmt.Sprintf("%s: version %d: %s", s.Job.Name, s.Deployment.Version, groupSummary(totals(s.Deployment)))
	case s.Job.State != pb.Job_stopped && s.Job.AllocsStopping == 0:
		return s.Job.Name + ": waiting for its allocs to turn healthy"
	}
	return fmt.Sprintf("%s: waiting for %s to stop", s.Job.Name, textfmt.Count(s.Job.AllocsStopping, "alloc"))
}

func groupSummary(g *pb.GroupProgress) string {
	return fmt.Sprintf("%d of %d placed, %d healthy", g.Updated, g.Wanted, g.Healthy) +
		when(g.OutOfReach > 0, fmt.Sprintf("; waiting for the silent nodes of %s to be back or lost", textfmt.Count(g.OutOfReach, "alloc")))
}

func bar(g *pb.GroupProgress) string {
	const cells = 20
	part := func(n uint32) int { return int(min(cells, cells*n/max(1, g.Wanted))) }
	healthy, updated := part(g.Healthy), part(max(g.Updated, g.Healthy))
	return strings.Repeat("█", healthy) + strings.Repeat("▒", updated-healthy) + strings.Repeat("·", cells-updated)
}

type trouble struct{ where, cause string }

func troubles(s *pb.JobStatus) (all []trouble) {
	d := s.Deployment
	if r := d.GetRollback(); r != nil && d.Active() {
		all = append(all, trouble{fmt.Sprintf("rolling back, as version %d failed: ", r.Version), r.Cause})
	}
	for _, a := range s.Allocs {
		live := a.State == pb.Alloc_pending || a.State == pb.Alloc_running && a.Health != pb.Status_healthy
		if a.State == pb.Alloc_unknown || a.Cause != "" && a.Version == s.Job.Version && (live && !a.Stopping || a.State == pb.Alloc_failed && len(s.Waiting) > 0) {
			all = append(all, trouble{fmt.Sprintf("%s on %s: ", a.Slot, a.NodeName), a.Cause})
		}
	}
	return all
}
