package store

import (
	"testing"

	"muster/pb"
)

func TestServingGoesByEachTasksRoleAndEachChecksPolicy(t *testing.T) {
	hook := func(h pb.Lifecycle_Hook, sidecar bool) *pb.Lifecycle { return &pb.Lifecycle{Hook: h, Sidecar: sidecar} }
	for _, c := range []struct {
		lifecycle *pb.Lifecycle
		state     pb.TaskStatus_State
		onUpdate  pb.Check_OnUpdate
		check     *pb.CheckStatus
		want      bool
	}{
		{state: pb.TaskStatus_complete},
		{lifecycle: hook(pb.Lifecycle_prestart, false), state: pb.TaskStatus_complete, want: true},
		{lifecycle: hook(pb.Lifecycle_prestart, true), state: pb.TaskStatus_complete},
		{lifecycle: hook(pb.Lifecycle_poststart, false), state: pb.TaskStatus_restarting},
		{lifecycle: hook(pb.Lifecycle_poststop, false), state: pb.TaskStatus_pending, want: true},
		{state: pb.TaskStatus_running, check: &pb.CheckStatus{Warning: true}},
		{state: pb.TaskStatus_running, onUpdate: pb.Check_ignore_warnings, check: &pb.CheckStatus{Warning: true}, want: true},
		{state: pb.TaskStatus_running, onUpdate: pb.Check_ignore_warnings, check: &pb.CheckStatus{}},
		{state: pb.TaskStatus_running, onUpdate: pb.Check_ignore, check: &pb.CheckStatus{}, want: true},
	} {
		group := &pb.Group{
			Tasks: []*pb.Task{{Lifecycle: c.lifecycle}}, Update: &pb.Update{HealthCheck: pb.Update_checks},
			Services: []*pb.Service{{Checks: []*pb.Check{{OnUpdate: c.onUpdate}}}},
		}
		a := &Alloc{
			Job:    &Job{Versions: map[uint32]*pb.Version{0: {Spec: &pb.JobSpec{Groups: []*pb.Group{group}}}}},
			Placed: &pb.Placed{}, Status: &pb.Status{State: pb.Status_running, Tasks: []*pb.TaskStatus{{State: c.state}}},
		}
		if c.check != nil {
			a.Status.Checks = append(a.Status.Checks, c.check)
		}
		if a.Serving() != c.want {
			t.Errorf("%+v: got %t", c, !c.want)
		}
	}
}
