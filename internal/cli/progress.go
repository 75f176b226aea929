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

// These keep plain output short, since it often goes to a log.
const (
	plainSummaryInterval = 2 * time.Second
	maxPlainHoldups      = 10
)

// progressDisplay shows how a change is going. On a terminal it redraws a few
// lines in place. Elsewhere it is plain: it prints each new holdup, and now and
// then a summary.
type progressDisplay struct {
	w io.Writer

	// width is the terminal's, or 0 if the display is plain.
	width      int
	linesDrawn int

	// These are what a plain display has printed.
	lastSummary   string
	lastSummaryAt time.Time
	printedCauses map[string]bool
}

func newProgressDisplay(w *output) *progressDisplay {
	p := newPlainProgressDisplay(w)
	if os.Getenv("TERM") != "dumb" {
		p.width, _ = w.size()
	}
	return p
}

// newPlainProgressDisplay is for a terminal that other output shares, which a redraw would erase.
func newPlainProgressDisplay(w io.Writer) *progressDisplay {
	return &progressDisplay{w: w, lastSummaryAt: time.Now(), printedCauses: map[string]bool{}}
}

// showJob shows a bar for each group during a rollout, and otherwise what the job waits for.
func (p *progressDisplay) showJob(s *pb.JobStatus) {
	summary := summarizeJobProgress(s)
	if s.Job.State == pb.Job_stopped || !s.Deployment.Active() {
		p.show([]string{summary}, summary, jobHoldups(s))
		return
	}

	var lines []string
	for _, g := range s.Deployment.Groups {
		lines = append(lines, fmt.Sprintf("%s %s: %s", progressBar(g), g.Name, describeProgress(g)))
	}
	holdups := jobHoldups(s)
	for _, w := range s.Waiting {
		if w.Kind == pb.Waiting_pulling {
			holdups = append(holdups, waitingHoldup(w.Reason))
		}
	}
	p.show(lines, summary, holdups)
}

// show displays the holdups, along with lines on a terminal, or with summary if
// the display is plain. The summary may be empty.
func (p *progressDisplay) show(lines []string, summary string, holdups []holdup) {
	if p.width == 0 {
		p.printNewHoldups(holdups)
		p.printSummary(summary)
		return
	}

	for _, holdup := range holdups {
		lines = append(lines, "  "+holdup.String())
	}
	p.clear()
	for _, line := range lines {
		// A line is cut to the width, because clear could not erase one that has wrapped.
		runes := []rune(textfmt.EscapeControls(line, ""))
		fmt.Fprintln(p.w, string(runes[:min(len(runes), p.width-1)]))
	}
	p.linesDrawn = len(lines)
}

// clear erases what has been drawn on the terminal.
func (p *progressDisplay) clear() {
	if p.linesDrawn > 0 {
		fmt.Fprintf(p.w, "\x1b[%dA\r\x1b[J", p.linesDrawn) // Move up, and erase to the end of the screen.
		p.linesDrawn = 0
	}
}

func (p *progressDisplay) printSummary(summary string) {
	if summary == "" || summary == p.lastSummary || time.Since(p.lastSummaryAt) < plainSummaryInterval {
		return
	}
	p.lastSummary = summary
	p.lastSummaryAt = time.Now()
	fmt.Fprintln(p.w, escapeLine(summary))
}

// printNewHoldups prints the holdups whose causes have not been printed yet.
func (p *progressDisplay) printNewHoldups(holdups []holdup) {
	for _, holdup := range holdups {
		if !p.printedCauses[holdup.cause] && len(p.printedCauses) < maxPlainHoldups {
			p.printedCauses[holdup.cause] = true
			fmt.Fprintln(p.w, escapeLine(holdup.String()))
		}
	}
}

func summarizeJobProgress(s *pb.JobStatus) string {
	job, d := s.Job, s.Deployment
	stopped := job.State == pb.Job_stopped
	switch {
	case !stopped && d.Active():
		return fmt.Sprintf("%s: version %d: %s", job.Name, d.Version, describeProgress(totalProgress(d)))
	case !stopped && job.AllocsStopping == 0:
		return job.Name + ": waiting for its allocs to turn healthy"
	default:
		return fmt.Sprintf("%s: waiting for %s to stop", job.Name, textfmt.Count(job.AllocsStopping, "alloc"))
	}
}

// progressBar draws the slots of a group that are healthy, only placed, and yet to come.
func progressBar(g *pb.GroupProgress) string {
	const width = 20
	cells := func(slots uint32) int { return int(min(width, width*slots/max(1, g.Wanted))) }
	healthy := cells(g.Healthy)
	placed := cells(max(g.Updated, g.Healthy))
	return strings.Repeat("█", healthy) + strings.Repeat("▒", placed-healthy) + strings.Repeat("·", width-placed)
}
