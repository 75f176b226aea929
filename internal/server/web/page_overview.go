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
	User        user
	ProblemList []problemView
	// MoreProblems counts those that ProblemList leaves out.
	MoreProblems uint32
	Gauges       []gauge
	Heatmap      []heatmapCell
}

func overviewPage(r *request) (page, error) {
	o, err := r.views.GetOverview(r.ctx, &pb.GetOverviewRequest{})
	if err != nil {
		return page{}, err
	}
	view := overviewView{
		Overview:     o,
		User:         r.user,
		ProblemList:  r.problemsAmongOthers(o.Problems),
		MoreProblems: o.GetProblemsTotal() - uint32(len(o.Problems)),
		Gauges:       loadGauges(o.Load),
	}
	for _, block := range o.Blocks {
		view.Heatmap = append(view.Heatmap, newHeatmapCell(block))
	}
	return page{Title: "Overview", Section: "/", template: "overview", data: view}, nil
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
