package pb

import "slices"

// Dynamic ports come from this range, which lies below Linux's ephemeral ports.
const (
	FirstDynamicPort = 20000
	LastDynamicPort  = 31999
	DynamicPorts     = LastDynamicPort - FirstDynamicPort + 1
)

// Declined reports whether the node has ended an alloc because another program held one of its dynamic ports.
// That is no failure of the job. Any other alloc with a task that cannot be started fails, and does not stop.
func (s *Status) Declined() bool {
	unstartable := func(t *TaskStatus) bool { return t.State == TaskStatus_unstartable }
	return s.GetState() == Status_stopped && slices.ContainsFunc(s.Tasks, unstartable)
}
