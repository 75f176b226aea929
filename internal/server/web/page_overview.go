package web

import (
	"fmt"
	"math"
	"strings"

	"muster/pb"
)

// overviewView is the data of the template "overview".
type overviewView struct {
	*pb.Overview
	User     user
	Problems []problem
	// MoreJobs and MoreNodes count those in trouble that Problems leaves out.
	MoreJobs, MoreNodes uint32
	// Advice is the cluster's warnings that are not problems yet.
	Advice  []*pb.Warning
	Gauges  []gauge
	Heatmap []heatmapCell
}

func overviewPage(r *request) (page, error) {
	o, err := r.views.GetOverview(r.ctx, &pb.GetOverviewRequest{})
	if err != nil {
		return page{}, err
	}
	view := overviewView{
		Overview:  o,
		User:      r.user,
		MoreJobs:  o.TroubledJobsTotal - uint32(len(o.TroubledJobs)),
		MoreNodes: o.TroubledNodesTotal - uint32(len(o.TroubledNodes)),
		Gauges:    loadGauges(o.Load),
	}

	// The problems of nodes and of the cluster come first, as those of jobs often follow from them.
	for _, s := range o.TroubledNodes {
		for _, p := range nodeProblems(s) {
			view.Problems = append(view.Problems, p.about(s.Node.Name, link("nodes", s.Node.Name)))
		}
	}
	for _, warning := range o.Warnings {
		if warning.Advice {
			view.Advice = append(view.Advice, warning)
			continue
		}
		p := problem{Tone: toneBad, Title: capitalize(warning.Problem), Cure: warning.Cure}
		view.Problems = append(view.Problems, p.about("cluster", "/nodes"))
	}
	view.Problems = append(view.Problems, r.troubledJobProblems(o.TroubledJobs)...)

	for _, block := range o.Blocks {
		view.Heatmap = append(view.Heatmap, newHeatmapCell(block))
	}
	return page{Title: "Overview", Section: "/", template: "overview", data: view}, nil
}

// troubledJobProblems returns the problems of several jobs, with the mere warnings last.
func (r *request) troubledJobProblems(jobs []*pb.JobStatus) []problem {
	var serious, warnings []problem
	for _, s := range jobs {
		problems := r.jobProblems(s)
		if len(problems) == 0 {
			// The cause is older than the few runs and allocs that a status has.
			problems = []problem{{Tone: toneWarning, Title: "The job needs attention"}}
		}
		for _, p := range problems {
			p = p.about(qualifiedName(s.Job.Namespace, s.Job.Name), jobLink(s.Job))
			if p.Tone == toneWarning {
				warnings = append(warnings, p)
			} else {
				serious = append(serious, p)
			}
		}
	}
	return append(serious, warnings...)
}

// heatmapCell is a block of nodes on the map of a large cluster.
type heatmapCell struct{ Link, Class, Title string }

// heatmapShades is how many shades the style sheet has for a cell that is not empty.
const heatmapShades = 5

// newHeatmapCell shades a block by the fuller of its resources.
func newHeatmapCell(block *pb.NodeBlock) heatmapCell {
	cpu, memory := cpuGauge(block.Load), memoryGauge(block.Load)
	fullness := min(1, max(cpu.fraction, memory.fraction))
	cell := heatmapCell{
		Link:  link("nodes", block.First),
		Class: fmt.Sprintf("heat%d", int(math.Ceil(heatmapShades*fullness))),
		Title: block.First,
	}
	if block.Nodes > 1 {
		cell.Link = "/nodes?from=" + formatUint(block.Offset)
		cell.Title += " to " + block.Last
	}

	cell.Title += fmt.Sprintf(": %s, CPU %s, memory %s", formatCount(block.Allocs, "alloc"), cpu.Percent(), memory.Percent())
	if block.Troubled > 0 {
		cell.Class = string(toneBad)
		cell.Title += ", " + formatCount(block.Troubled, "node") + " in trouble"
	}
	return cell
}

// maxAllocDots is how many of one job's allocs on a node get a dot of their own.
const maxAllocDots = 6

// allocDots shows one job's allocs on a node's tile.
type allocDots struct {
	// Tones has an entry for each dot, with the allocs in trouble first.
	Tones []tone
	// Total is set if there are more allocs than dots.
	Total uint32
	// Summary says the same in words.
	Summary string
}

func newAllocDots(share *pb.JobShare) allocDots {
	var dots allocDots
	var parts []string
	add := func(count uint32, t tone, state string) {
		if count == 0 {
			return
		}
		parts = append(parts, formatNumber(count)+" "+state)
		for range min(int(count), maxAllocDots-len(dots.Tones)) {
			dots.Tones = append(dots.Tones, t)
		}
	}
	add(share.Troubled, toneBad, "in trouble")
	add(share.Changing, toneBusy, "starting or stopping")
	add(share.Running, toneGood, "running")

	dots.Summary = strings.Join(parts, ", ")
	if total := share.Troubled + share.Changing + share.Running; total > maxAllocDots {
		dots.Total = total
	}
	return dots
}
