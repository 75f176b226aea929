package e2e

import (
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// systemd does not restart an agent that exits with 2, which stands for a bad config.
func TestACrashOfTheAgentIsNotTakenForABadConfig(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	n := c.Nodes[0]
	n.Agent.Signal(syscall.SIGSEGV) // Go's runtime meets this as it does any fatal error
	end := n.Agent.Wait()
	if end.Code != -1 {
		t.Errorf("the agent exited with %d, and not by a signal", end.Code)
	}
	expect.Contains(t, end.Stderr, "SIGSEGV", "goroutine ")

	n.Agent = nil // the rig takes a trace in a node's log for a failure
	n.Start()
}
