package nodeagent

import (
	"testing"
	"time"

	"muster/nodeagent/internal/keeper"
	"muster/pb"
)

func TestASavedStatusShowsNoTaskFromBeforeTheBootAsRunning(t *testing.T) {
	since := func(started time.Time) *pb.Status {
		task := &pb.TaskStatus{State: pb.TaskStatus_running, Pid: 7, Since: pb.Time(started)}
		return sinceBoot(&pb.Status{State: pb.Status_running, Tasks: []*pb.TaskStatus{task}, Services: []*pb.Offer{{Port: 80}}})
	}
	if s := since(time.Now()); s.State != pb.Status_running || len(s.Services) != 1 {
		t.Errorf("a task of this boot has the status %v", s)
	}
	if s := since(time.Now().Add(-keeper.Uptime() - time.Minute)); s.State != pb.Status_pending || s.Tasks[0].Pid != 0 || len(s.Services) > 0 {
		t.Errorf("a task of the last boot has the status %v", s)
	}
}
