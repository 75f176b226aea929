package web

import (
	"fmt"
	"math"
	"slices"

	"muster/pb"
)

type overview struct {
	*pb.Overview
	Who      viewer
	Problems []problem
	// Those in trouble that have no problem above.
	MoreJobs, MoreNodes uint32
	Advice              []*pb.Warning
	Gauges              []gauge
	Cells               []cell
}

// cell is a block of nodes on the map of a large cluster.
type cell struct{ Link, Class, Title string }

// heats is how many shades the style sheet has for a cell that is not empty.
const heats = 5

func overviewPage(v *visit) (page, error) {
	o, err := v.views.GetOverview(v.ctx, &pb.GetOverviewRequest{})
	if err != nil {
		return page{}, err
	}
	data := overview{
		Overview: o, Who: v.who, Gauges: loadGauges(o.Load),
		MoreJobs: o.TroubledJobsTotal - uint32(len(o.TroubledJobs)), MoreNodes: o.TroubledNodesTotal - uint32(len(o.TroubledNodes)),
	}
	add := func(subject, link string, problems []problem) {
		for _, p := range problems {
			p.Subject, p.Link = subject, link
			data.Problems = append(data.Problems, p)
		}
	}
	for _, s := range o.TroubledNodes {
		add(s.Node.Name, link("nodes", s.Node.Name), nodeProblems(s))
	}
	for _, w := range o.Warnings {
		if w.Advice {
			data.Advice = append(data.Advice, w)
		} else {
			add("cluster", "/nodes", []problem{{Tone: bad, What: capital(w.Problem), Cure: w.Cure}})
		}
	}
	causes := len(data.Problems) // a job's trouble often follows from these, so they stay first
	for _, s := range o.TroubledJobs {
		problems := v.jobProblems(s)
		if len(problems) == 0 { // its cause is further back than a status goes
			problems = []problem{{Tone: warning, What: "The job needs attention"}}
		}
		add(named(s.Job.Namespace, s.Job.Name), jobLink(s.Job), problems)
	}
	rank := map[tone]int{bad: 0, warning: 1}
	slices.SortStableFunc(data.Problems[causes:], func(a, b problem) int { return rank[a.Tone] - rank[b.Tone] })
	for _, b := range o.Blocks {
		data.Cells = append(data.Cells, cellOf(b))
	}
	return page{"Overview", "/", "overview", data}, nil
}

func cellOf(b *pb.NodeBlock) cell {
	g := loadGauges(b.Load)
	c := cell{link("nodes", b.First), fmt.Sprint("heat", math.Ceil(heats*min(1, max(g[0].fraction, g[1].fraction)))), b.First}
	if b.Nodes > 1 {
		c.Link, c.Title = fmt.Sprint("/nodes?from=", b.Offset), b.First+" to "+b.Last
	}
	c.Title += fmt.Sprintf(": %s, CPU %s, memory %s", count(b.Allocs, "alloc"), g[0].Percent(), g[1].Percent())
	if b.Troubled > 0 {
		c.Class, c.Title = string(bad), c.Title+", "+count(b.Troubled, "node")+" in trouble"
	}
	return c
}
