package keeper

import (
	"fmt"

	"muster/nodeagent/internal/cgroup"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// Lister finds the processes of tasks as a keeper does, but in the calling process.
type Lister struct{ scanner *scanner }

// NewLister returns a Lister, which goroutines may share.
func NewLister() Lister { return Lister{scanner: newScanner()} }

// Processes returns the ids of the processes of the attempt that a keeper's record describes.
func (l Lister) Processes(record *pb.Process) []int {
	if record.Pid == 0 || record.Exit != nil {
		return nil
	}
	t := tree{
		scanner: l.scanner,
		group:   cgroup.Group(record.Cgroup),
		tag:     tagOf(record),
		mainPid: int(record.Pid),
	}
	return t.pids()
}

// tagOf returns the value of tagVariable in an attempt's processes.
func tagOf(record *pb.Process) string {
	return fmt.Sprintf("%s.%d", driver.KeyOf(record.Ref), record.Attempt)
}
