// Package problem words the problems that can be told from a message alone, and puts any problem into a line of text.
// It is apart from package health so that clients, which have no state, word a run's or a plan's waits alike.
package problem

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// NeedsAttention reports whether a problem is more than a wait that should end by itself.
func NeedsAttention(p *pb.Problem) bool { return p.Severity >= pb.Problem_warning }

// Sort puts the worst problems first, and keeps equals in their order.
func Sort(problems []*pb.Problem) {
	slices.SortStableFunc(problems, func(a, b *pb.Problem) int { return cmp.Compare(b.Severity, a.Severity) })
}

// Worst returns the first of sorted problems if it needs attention, or else nil.
func Worst(problems []*pb.Problem) *pb.Problem {
	if len(problems) == 0 || !NeedsAttention(problems[0]) {
		return nil
	}
	return problems[0]
}

// Line says what is wrong, and why.
func Line(p *pb.Problem) string {
	if p.Cause == "" {
		return p.Summary
	}
	return p.Summary + ": " + p.Cause
}

// Path returns that of a page of the console, such as /jobs/default/web. A name may be any
// text, and a browser or the router would fold away ".", ".." and "/". No name
// begins with a space, so one is put before those three, and the console trims it.
func Path(section string, names ...string) string {
	path := "/" + section
	for _, name := range names {
		if name == "." || name == ".." || name == "/" {
			name = " " + name
		}
		path += "/" + url.PathEscape(name)
	}
	return path
}

// Job is a pb.Job or a pb.JobRef.
type Job interface {
	GetNamespace() string
	GetName() string
}

// New returns a problem of a job, with a link to its page.
func New(job Job, kind pb.Problem_Kind, severity pb.Problem_Severity, summary string) *pb.Problem {
	return &pb.Problem{
		Kind:      kind,
		Severity:  severity,
		Namespace: job.GetNamespace(),
		Job:       job.GetName(),
		Summary:   summary,
		Link:      Path("jobs", job.GetNamespace(), job.GetName()),
	}
}

// SetAlloc has a problem name the alloc that its cause comes from, and link to that.
func SetAlloc(p *pb.Problem, id string) {
	if id != "" {
		p.Alloc = id
		p.Link = Path("allocs", id)
	}
}

// SetRun is SetAlloc for a run.
func SetRun(p *pb.Problem, id string) {
	p.Run = id
	p.Link = Path("runs", id)
}

// Command returns a command about a job, as it is quoted in a cure.
func Command(verb string, job Job) string {
	words := []string{"muster", verb, pb.ShellWord(job.GetName())}
	if namespace := job.GetNamespace(); namespace != "" && namespace != "default" {
		words = append(words, "--namespace", pb.ShellWord(namespace))
	}
	return "`" + strings.Join(words, " ") + "`"
}

// Agree returns the form of a verb that goes with a count.
func Agree[N ~int | ~uint32](count N, one, several string) string {
	if count == 1 {
		return one
	}
	return several
}

// OfWaiting returns the problem of slots that wait.
func OfWaiting(job Job, w *pb.Waiting) *pb.Problem {
	allocs := fmt.Sprintf("%s of %s.%s", textfmt.Count(w.Count, "alloc"), job.GetName(), w.Group)
	if w.Run != "" {
		allocs += fmt.Sprintf(" in run %.8s", w.Run)
	}

	p := New(job, pb.Problem_missing_copies, pb.Problem_warning, "")
	p.Cause = w.Reason
	p.Count = w.Count
	switch w.Kind {
	case pb.Waiting_backoff:
		p.Kind = pb.Problem_crash_loop
		p.Summary = allocs + " failed"
		p.RetryAt = w.RetryAt
		p.Cure = fmt.Sprintf("%s shows its output, and %s tries again now", Command("logs", job), Command("restart", job))
	case pb.Waiting_gave_up:
		p.Summary = allocs + " failed, with no attempts left"
		p.Cure = fmt.Sprintf("%s shows its output, and %s tries again", Command("logs", job), Command("restart", job))
	case pb.Waiting_restart_held:
		p.Kind = pb.Problem_held_update
		p.Severity = pb.Problem_notice
		p.Summary = allocs + Agree(w.Count, " waits", " wait") + " to restart for a changed input"
	case pb.Waiting_pulling:
		p.Kind = pb.Problem_held_update
		p.Severity = pb.Problem_notice
		p.Summary = allocs + " will be replaced once the images have been pulled"
	case pb.Waiting_old_copy_stopping:
		p.Summary = allocs + " cannot start yet"
		p.Cure = "wait for the old copy to stop"
	case pb.Waiting_node_silent:
		p.Summary = allocs + " cannot be replaced yet"
		p.Cure = "bring the node back"
	case pb.Waiting_no_room_to_replace:
		p.Kind = pb.Problem_held_update
		purpose, reason, _ := strings.Cut(w.Reason, ": ")
		p.Summary = allocs + " fits nowhere " + purpose
		p.Cause = reason
		p.Cure = roomCure(job, w)
	default:
		p.Summary = allocs + Agree(w.Count, " fits", " fit") + " nowhere"
		if w.OverQuota {
			p.Summary = allocs + Agree(w.Count, " waits", " wait") + " for quota"
		}
		p.Cure = roomCure(job, w)
	}
	if len(w.Obstacles) > 1 {
		for _, obstacle := range w.Obstacles {
			p.Details = append(p.Details, obstacle.Reason)
		}
	}

	if w.Run != "" {
		p.Kind = pb.Problem_waiting_run
		SetRun(p, w.Run)
		if w.Kind != pb.Waiting_no_room {
			p.Cure = ""
		}
		// Batch work takes turns, and retries. If it waits for too long or fails in the end, that is a problem of its run.
		if !w.Unsuited {
			p.Severity = pb.Problem_notice
		}
	}
	return p
}

func roomCure(job Job, w *pb.Waiting) string {
	if w.OverQuota {
		return "stop other work of the namespace, ask for less, or have an admin raise the quota with `muster namespace set " +
			pb.ShellWord(job.GetNamespace()) + "`, and cpu=, memory= or allocs="
	}
	if w.Unsuited {
		return "add a node that suits it, or change what the job asks for"
	}
	return "add a node, stop other work, or ask for less"
}
