package reconciler

import (
	"cmp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/store"
)

// This file plays the agents of a testCluster.

func everyAlloc(*store.Alloc) bool { return true }

// runAgents has the agents that are in touch start and stop, once, those of their allocs that
// are selected, and end all remnants. It reports whether they had anything new to report.
func (tc *testCluster) runAgents(selected func(*store.Alloc) bool) (acted bool) {
	for _, a := range tc.allocs() {
		if !tc.isReady(a.Placed.Node) || !a.Assigned() || !selected(a) {
			continue
		}

		before := a.Status
		switch {
		case !a.Wanted():
			tc.report(a, pb.Status_stopped, pb.Status_undecided)
		case a.Placed.Run != "":
			tc.report(a, pb.Status_running, pb.Status_undecided)
		case a.Health() != pb.Status_unhealthy:
			tc.report(a, pb.Status_running, pb.Status_healthy)
		}
		acted = acted || !proto.Equal(before, a.Status)
	}

	byID := func(a, b *store.Remnant) int { return strings.Compare(a.ID, b.ID) }
	for _, r := range slices.SortedFunc(tc.Remnants(), byID) {
		if tc.isReady(r.Node) {
			tc.must(tc.PutStatuses(tc.EndedRemnants(r.Node, nil)))
			acted = true
		}
	}
	return acted
}

func (tc *testCluster) isReady(node string) bool {
	n := tc.Node(node)
	return n != nil && n.Ready()
}

// report has an alloc's agent say that it is in a state.
func (tc *testCluster) report(a *store.Alloc, state pb.Status_State, health pb.Status_Health) {
	task := &pb.TaskStatus{
		Name:  "t",
		State: pb.TaskStatus_State(pb.TaskStatus_State_value[state.String()]),
		Since: pb.Time(tc.now),
	}
	if a.Status.GetState() == state {
		task.Since = a.Status.Tasks[0].Since
	}

	status := &pb.Status{
		State:        state,
		Version:      a.Version(),
		Health:       health,
		Claimed:      a.Placed.Claim,
		Started:      a.Status.GetStarted(),
		Tasks:        []*pb.TaskStatus{task},
		InputRestart: nextInputRestart(a, health),
	}
	if state == pb.Status_running && a.Placed.Run != "" {
		status.Started = cmp.Or(status.Started, pb.Time(tc.now))
	}

	switch {
	case state == pb.Status_failed:
		status.Cause = "exited with code 1"
		task.ExitCode = new(int32(1))
	case health == pb.Status_unhealthy:
		status.Cause = "not healthy in time"
	}
	tc.putStatus(a, status)
}

// nextInputRestart returns an alloc's request to restart, if it has made one, as
// its next report has it.
func nextInputRestart(a *store.Alloc, health pb.Status_Health) *pb.InputRestart {
	restart := proto.CloneOf(a.Status.GetInputRestart())
	if restart == nil {
		return nil
	}
	if granted := restart.Cause != "" && !a.WantsRestart(); granted {
		restart.Cause = ""
		restart.Recovering = true
	}
	if health == pb.Status_healthy {
		restart.Recovering = false
	}
	return restart
}

// changeInput has a running alloc's agent say that its templates have changed.
func (tc *testCluster) changeInput(a *store.Alloc) {
	status := proto.CloneOf(a.Status)
	if last := status.GetInputRestart(); last.GetCause() == "" {
		status.InputRestart = &pb.InputRestart{
			Number:     last.GetNumber() + 1,
			Cause:      "template env changed",
			Recovering: last.GetRecovering(),
		}
	}
	tc.putStatus(a, status)
}

func (tc *testCluster) putStatus(a *store.Alloc, status *pb.Status) {
	tc.must(tc.PutStatuses([]store.StatusReport{{Node: a.Placed.Node, Alloc: a.ID, Status: status}}))
}
