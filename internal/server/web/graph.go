package web

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// A graph is drawn in these units, and the style sheet stretches it.
const (
	graphWidth  = 600
	graphHeight = 100
	// graphGap is the time without a point across which no line is drawn.
	graphGap = 3 * time.Minute
)

// resource is one of the figures of a pb.Use, with its units.
type resource struct {
	Name   string
	pick   func(*pb.Use) float64
	factor float64
	units  []string
}

var resources = []resource{
	{Name: "CPU", pick: (*pb.Use).GetCpuMhz, factor: 1000, units: []string{"MHz", "GHz", "THz"}},
	{Name: "Memory", pick: (*pb.Use).GetMemoryMib, factor: 1024, units: []string{"MiB", "GiB", "TiB"}},
	{Name: "Disk", pick: (*pb.Use).GetDiskMib, factor: 1024, units: []string{"MiB", "GiB", "TiB"}},
}

// format returns an amount in the largest unit that it reaches.
func (r resource) format(amount float64) string {
	units := r.units
	for len(units) > 1 && amount >= r.factor {
		amount /= r.factor
		units = units[1:]
	}
	digits := 0
	if amount < 10 && amount >= 0.05 {
		digits = 1
	}
	return fmt.Sprintf("%.*f %s", digits, amount, units[0])
}

// graph shows the use of one resource now, and in the last hour.
type graph struct {
	Name string
	// Used is empty if there are no figures, and Host unless the graph is a node's.
	Used, Reserved, Peak, Host string
	// Share is how much of the reservation is used, as the length of a bar. Over says that it is more than all.
	Share string
	Over  bool
	// Line and Area are SVG paths. ReservedY is where the reservation is drawn, or empty if there is none.
	Line, Area, ReservedY string
}

func newGraphs(row *pb.UsageRow, now time.Time) []graph {
	points := row.History
	if row.Used != nil {
		points = append(points[:len(points):len(points)], &pb.UsagePoint{Time: pb.Time(now), Used: row.Used})
	}
	var graphs []graph
	for _, r := range resources {
		graphs = append(graphs, r.graph(row, points, now))
	}
	return graphs
}

func (r resource) graph(row *pb.UsageRow, points []*pb.UsagePoint, now time.Time) graph {
	used, reserved := r.pick(row.Used), r.pick(row.Reserved)
	g := graph{Name: r.Name, Reserved: r.format(reserved), Share: formatPercent(used / max(reserved, 1e-9)), Over: reserved > 0 && used > reserved}
	if row.Used != nil {
		g.Used = r.format(used)
	}
	if row.Host != nil {
		g.Host = r.format(r.pick(row.Host))
	}

	var peak float64
	for _, point := range points {
		peak = max(peak, r.pick(point.Used))
	}
	g.Peak = r.format(peak)
	top := max(1.1*max(peak, reserved), r.pick(row.Host), 1)
	y := func(amount float64) float64 { return graphHeight * (1 - amount/top) }
	if reserved > 0 {
		g.ReservedY = fmt.Sprintf("%.1f", y(reserved))
	}

	// Each point is a level step from its minute on, so that a single one shows too. The time is in whole minutes, or no two pages would be the same.
	var line, area strings.Builder
	end := now.Truncate(time.Minute).Add(time.Minute)
	x := func(t time.Time) float64 { return graphWidth * max(0, 1-end.Sub(t.Truncate(time.Minute)).Hours()) }
	for i, point := range points {
		at := point.Time.AsTime()
		from, to, level := x(at), x(at.Add(time.Minute)), y(r.pick(point.Used))
		if i+1 < len(points) && points[i+1].Time.AsTime().Sub(at) <= graphGap {
			to = x(points[i+1].Time.AsTime())
		}
		move := "L"
		if i == 0 || at.Sub(points[i-1].Time.AsTime()) > graphGap {
			move = "M"
		}
		fmt.Fprintf(&line, "%s%.0f %.1fH%.0f", move, from, level, to)
		fmt.Fprintf(&area, "M%.0f %dV%.1fH%.0fV%dZ", from, graphHeight, level, to, graphHeight)
	}
	g.Line, g.Area = line.String(), area.String()
	return g
}

// usageView is the data of the template "usage-graphs".
type usageView struct {
	Graphs []graph
	// HasHistory is false for an alloc.
	HasHistory bool
	// Lacking names the nodes that have given no figures.
	Lacking string
}

func newUsageView(row *pb.UsageRow, lacking string) *usageView {
	if row == nil {
		return nil
	}
	return &usageView{Graphs: newGraphs(row, time.Now()), HasHistory: row.Alloc == "", Lacking: lacking}
}

func describeUnreported(usage *pb.GetUsageResponse) string {
	nodes := usage.UnreportedNodes
	if len(nodes) == 0 {
		return ""
	}
	return formatCount(uint32(len(nodes))+usage.UnreportedNodesOmitted, "node") + ": " + textfmt.JoinFirst(nodes, 5)
}

// jobUsage returns nil for a job that uses nothing, and has not within the hour.
func (r *request) jobUsage(job *pb.Job) (*usageView, error) {
	usage, err := r.getUsage(&pb.GetUsageRequest{Target: &pb.JobRef{Namespace: job.Namespace, Name: job.Name}})
	if err != nil || len(usage.Rows) == 0 || job.AllocsLive == 0 && len(usage.Rows[0].History) == 0 {
		return nil, err
	}
	return newUsageView(usage.Rows[0], describeUnreported(usage)), nil
}

// getUsage has no figures from a leader of a release that keeps none.
func (r *request) getUsage(req *pb.GetUsageRequest) (*pb.GetUsageResponse, error) {
	usage, err := r.control.GetUsage(r.ctx, req)
	if isUnknownCall(err) {
		return &pb.GetUsageResponse{}, nil
	}
	return usage, err
}

// usageListView is the data of the template "usage".
type usageListView struct {
	By      string
	User    user
	Rows    []usageListRow
	Omitted uint32
	Lacking string
}

type usageListRow struct {
	textLink
	Node   string
	Graphs []graph
}

func usagePage(r *request) (page, error) {
	by := cmp.Or(pb.GetUsageRequest_By(pb.GetUsageRequest_By_value[r.formValue("by")]), pb.GetUsageRequest_job)
	usage, err := r.getUsage(&pb.GetUsageRequest{By: by, Limit: listLimit})
	if err != nil {
		return page{}, err
	}

	view := usageListView{By: by.String(), User: r.user, Omitted: usage.RowsOmitted, Lacking: describeUnreported(usage)}
	for _, row := range usage.Rows {
		entry := usageListRow{Graphs: newGraphs(row, time.Now())}
		switch by {
		case pb.GetUsageRequest_node:
			entry.textLink = textLink{Text: row.Node, Link: link("nodes", row.Node)}
		case pb.GetUsageRequest_alloc:
			entry.textLink = textLink{Text: qualifiedName(row.Namespace, row.Slot), Link: link("allocs", row.Alloc)}
			entry.Node = row.Node
		default:
			entry.textLink = textLink{Text: qualifiedName(row.Namespace, row.Job), Link: link("jobs", row.Namespace, row.Job)}
		}
		view.Rows = append(view.Rows, entry)
	}
	return page{Title: "Use", Section: "/", template: "usage", data: view}, nil
}
