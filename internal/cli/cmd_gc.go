package cli

import (
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func gcCommand() *command {
	return &command{
		name:    "gc",
		args:    "[NODE]",
		summary: "Free disk space now: remove unused images that nodes have pulled, and the files and logs of ended allocs",
		example: "muster gc\nmuster gc node-1",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withClient(collectGarbage),
	}
}

// collectGarbage says what has been freed, and fails if some node has not done all that it was asked.
func collectGarbage(in *invocation, c *client) error {
	answer, err := c.CollectGarbage(in.ctx, &pb.CollectGarbageRequest{Node: in.arg(0)})
	if err != nil {
		return err
	}
	if in.Bool("json") {
		err = in.printJSON(answer)
	} else {
		in.printReclaimed(answer.Nodes)
	}
	if err != nil {
		return err
	}

	unfinished := 0
	for _, n := range answer.Nodes {
		if n.Error != "" {
			in.notef("%s: %s", n.Node, escapeLine(strings.TrimPrefix(n.Error, "node "+n.Node+" ")))
			unfinished++
		}
	}
	if unfinished > 0 {
		return fmt.Errorf("%d of %s may have more to free", unfinished, textfmt.Count(len(answer.Nodes), "node"))
	}
	return nil
}

// printReclaimed has a line for each node that has freed something, and then their sum.
func (in *invocation) printReclaimed(nodes []*pb.Reclaimed) {
	var bytes uint64
	freeing := 0
	for _, n := range nodes {
		if n.Images == 0 && n.Allocs == 0 {
			continue
		}
		in.printf("%s: removed %s", n.Node, describeReclaimed(n))
		for _, image := range n.RemovedImages {
			in.printf("  %s (%s)", image.Name, humanize.IBytes(image.Bytes))
		}

		freeing++
		bytes += n.ImageBytes + n.AllocBytes
	}

	if freeing == 0 {
		in.printf("Freed nothing.")
		return
	}
	in.printf("Freed %s on %s.", humanize.IBytes(bytes), textfmt.Count(freeing, "node"))
}

func describeReclaimed(r *pb.Reclaimed) string {
	var parts []string
	if r.Images > 0 {
		parts = append(parts, fmt.Sprintf("%s (%s)", textfmt.Count(r.Images, "image"), humanize.IBytes(r.ImageBytes)))
	}
	if r.Allocs > 0 {
		parts = append(parts, fmt.Sprintf("the files of %s (%s)", textfmt.Count(r.Allocs, "ended alloc"), humanize.IBytes(r.AllocBytes)))
	}
	return strings.Join(parts, " and ")
}
