package cluster

import (
	"testing"

	"go.uber.org/goleak"

	"muster/internal/testing/expect"
)

func TestRunLeavesNoGoroutine(t *testing.T) {
	before := goleak.IgnoreCurrent()
	startFounder(t).stop()

	var leak error
	defer func() { expect.NoError(t, leak) }() // If the wait fails, this names the goroutines.
	expect.Eventually(t, "the node's goroutines to end", func() bool {
		leak = goleak.Find(before)
		return leak == nil
	})
}
