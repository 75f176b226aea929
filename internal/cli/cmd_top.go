package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/pb"
)

const (
	topRefresh = 2 * time.Second
	// maxTopRows is the most that the leader gives.
	maxTopRows = 1000
	// sparkMinutes is how many minutes of the last hour share one character.
	sparkMinutes = 4
)

var topSubjects = []string{"job", "node", "alloc"}

func topCommand() *command {
	return &command{
		name:    "top",
		args:    "[JOB]",
		summary: "Show what is really used, beside what is reserved",
		example: "muster top --by node",
		flags:   queryFlags(&cli.StringFlag{Name: "by", Usage: "list each job, node or alloc, as `KIND` says", DefaultText: "job, or with a JOB alloc"}),
		run:     withClient(runTop),
	}
}

func runTop(in *invocation, c *client) error {
	by := cmp.Or(strings.ToLower(in.String("by")), textIfElse(in.NArg() > 0, "alloc", "job"))
	if err := checkOneOf("--by", by, topSubjects); err != nil {
		return err
	}
	req := &pb.GetUsageRequest{By: pb.GetUsageRequest_By(pb.GetUsageRequest_By_value[by]), Target: in.jobArg(), Limit: maxTopRows}
	if req.By == pb.GetUsageRequest_node && in.NArg() == 0 {
		req.Target = nil // A namespace may come from the environment, and says nothing of nodes.
	}

	display := newProgressDisplay(in.stdout)
	for {
		_, height := in.stdout.size()
		isLive := display.width > 0 && !in.Bool("json")
		if isLive {
			req.Limit = uint32(max(1, height-5))
		}
		usage, err := c.GetUsage(in.ctx, req)
		switch {
		case err != nil:
			return err
		case in.Bool("json"):
			return in.printJSON(usage)
		case !isLive:
			usageTable(req.By, usage.Rows).write(in.stdout)
			for _, note := range usageNotes(usage) {
				in.notef("%s", note)
			}
			return nil
		}

		lines := strings.Split(strings.TrimSpace(usageTable(req.By, usage.Rows).String()), "\n")
		display.show(append(lines, usageNotes(usage)...), "", nil)
		if !loop.Sleep(in.ctx, topRefresh) {
			return nil // An interrupt is how it ends.
		}
	}
}

func usageTable(by pb.GetUsageRequest_By, rows []*pb.UsageRow) *table {
	t := newTable("ALLOC", textIfElse(by == pb.GetUsageRequest_alloc, "SLOT", "JOB"), "NAMESPACE", "NODE",
		"CPU USED/RESERVED", "MEMORY USED/RESERVED", "DISK USED/RESERVED", "CPU, LAST HOUR", "MEMORY, LAST HOUR")
	for _, row := range rows {
		t.addRow(
			shortID(row.Alloc),
			cmp.Or(row.Slot, row.Job),
			textIf(row.Job != "", formatNamespace(row.Namespace)),
			row.Node,
			formatUse(row, (*pb.Use).GetCpuMhz, "MHz"),
			formatUse(row, (*pb.Use).GetMemoryMib, "MiB"),
			formatUse(row, (*pb.Use).GetDiskMib, "MiB"),
			sparkline(row.History, (*pb.Use).GetCpuMhz),
			sparkline(row.History, (*pb.Use).GetMemoryMib),
		)
	}
	return t
}

// resource picks one figure of a use.
type resource func(*pb.Use) float64

func formatUse(row *pb.UsageRow, pick resource, unit string) string {
	return fmt.Sprintf("%s/%.0f %s", textIfElse(row.Used != nil, fmt.Sprintf("%.0f", pick(row.Used)), "-"), pick(row.Reserved), unit)
}

func usageNotes(usage *pb.GetUsageResponse) []string {
	var notes []string
	if len(usage.Rows) == 0 {
		notes = append(notes, "Nothing runs.")
	}
	if usage.RowsOmitted > 0 {
		notes = append(notes, fmt.Sprintf("%d that use less are not shown.", usage.RowsOmitted))
	}
	if nodes := usage.UnreportedNodes; len(nodes) > 0 {
		notes = append(notes, fmt.Sprintf("There are no figures from %s: %s",
			textfmt.Count(len(nodes)+int(usage.UnreportedNodesOmitted), "node"), textfmt.JoinFirst(nodes, 10)))
	}
	return notes
}

// sparkline draws the peaks of the last hour, from zero up to the highest. It leaves out the time before the first point.
func sparkline(history []*pb.UsagePoint, pick resource) string {
	if len(history) == 0 {
		return ""
	}
	levels := []rune("▁▂▃▄▅▆▇█")
	cellOf := func(p *pb.UsagePoint) int {
		return int(p.Time.AsTime().Sub(history[0].Time.AsTime()).Minutes()) / sparkMinutes
	}
	peaks := slices.Repeat([]float64{-1}, cellOf(history[len(history)-1])+1)
	for _, point := range history {
		peaks[cellOf(point)] = max(peaks[cellOf(point)], pick(point.Used))
	}

	highest := max(slices.Max(peaks), 1)
	var line []rune
	for _, peak := range peaks {
		if peak < 0 {
			line = append(line, ' ')
		} else {
			line = append(line, levels[int(peak/highest*float64(len(levels)-1))])
		}
	}
	return string(line)
}

// describeNodeUse words one resource of a node, of which it offers that much.
func describeNodeUse(row *pb.UsageRow, pick resource, offered uint32, unit string) string {
	text := fmt.Sprintf("%.0f/%d %s reserved", pick(row.GetReserved()), offered, unit)
	if row.GetUsed() == nil {
		return text
	}
	text += fmt.Sprintf("; %.0f of the host's %.0f in use", pick(row.Used), pick(row.Host))
	if len(row.History) > 0 {
		peak := slices.Max(mapTo(row.History, func(p *pb.UsagePoint) float64 { return pick(p.Used) }))
		text += fmt.Sprintf("; last hour %s, at most %.0f", sparkline(row.History, pick), peak)
	}
	return text
}

func mapTo[T, U any](items []T, convert func(T) U) []U {
	converted := make([]U, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}
