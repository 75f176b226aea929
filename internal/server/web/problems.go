package web

import (
	"muster/internal/health/problem"
	"muster/pb"
)

// problemView is a problem that the leader has found, with its links and its buttons.
type problemView struct {
	*pb.Problem
	Tone tone
	// Subject names the job or the node, on a page that has several.
	Subject     string
	SubjectLink string
	// Links lead to the alloc or the run that the cause comes from.
	Links   []textLink
	Buttons []button
}

type textLink struct{ Text, Link string }

// Key tells a problem from the others on its page while its words change.
func (p problemView) Key() string { return p.SubjectLink + " " + p.Kind.String() }

func toneOf(p *pb.Problem) tone {
	switch p.Severity {
	case pb.Problem_critical:
		return toneBad
	case pb.Problem_warning:
		return toneWarning
	default:
		return toneBusy
	}
}

// problemViews is for the page of the problems' own job, run or node, which has its buttons at the top.
func problemViews(problems []*pb.Problem) []problemView {
	var views []problemView
	for _, p := range problems {
		view := problemView{Problem: p, Tone: toneOf(p)}
		switch {
		case p.Alloc != "":
			view.Links = linksWithLog("Alloc "+shortID(p.Alloc), link("allocs", p.Alloc))
		case p.Run != "":
			view.Links = []textLink{{Text: "Run " + shortID(p.Run), Link: link("runs", p.Run)}}
		case p.Kind == pb.Problem_crash_loop:
			view.Links = []textLink{{Text: "Logs", Link: link("jobs", p.Namespace, p.Job, "logs")}}
		}
		views = append(views, view)
	}
	return views
}

func linksWithLog(text, page string) []textLink {
	return []textLink{{Text: text, Link: page}, {Text: "Its log", Link: page + "#logs"}}
}

// problemsAmongOthers is for a page that has the problems of several jobs and nodes.
func (r *request) problemsAmongOthers(problems []*pb.Problem) []problemView {
	views := problemViews(problems)
	for i := range views {
		view := &views[i]
		job := &pb.JobRef{Namespace: view.Namespace, Name: view.Job}
		switch {
		case view.Job != "":
			view.Subject, view.SubjectLink = qualifiedName(view.Namespace, view.Job), jobLink(job)
		case view.Node != "":
			view.Subject, view.SubjectLink = view.Node, link("nodes", view.Node)
		default:
			view.Subject, view.SubjectLink = "cluster", "/nodes"
		}

		switch view.Kind {
		case pb.Problem_awaiting_promotion:
			view.Buttons = r.buttons(jobTarget(job), promoteAction)
		case pb.Problem_failed_run:
			view.Buttons = r.buttons(jobTarget(job), triggerAction)
		}
	}
	return views
}

// waitingProblems words the waits of a run or a plan.
func waitingProblems(job namedJob, waiting []*pb.Waiting) []problemView {
	var views []problemView
	for _, w := range waiting {
		p := problem.OfWaiting(job, w)
		views = append(views, problemView{Problem: p, Tone: toneOf(p)})
	}
	return views
}
