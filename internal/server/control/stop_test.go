package control

import (
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

const plainService = `job "web" {
  group "g" {
    task "t" {
      driver = "raw_exec"
      config { command = "x" }
    }
  }
}`

func TestARetriedPurgeSucceedsAndSparesTheNextJob(t *testing.T) {
	req := &pb.StopJobRequest{Job: &pb.JobRef{Name: "web"}, Purge: true, RequestId: "the-request"}
	l := startLeader(t)
	expect.NoError(t, l.submit(plainService))
	first, err := l.StopJob(l.ctx, req)
	expect.NoError(t, err)

	l = l.successor()
	second, err := l.StopJob(l.ctx, req)
	if err != nil || !proto.Equal(first, second) {
		t.Errorf("the retry gave %v and %v, want %v", second, err, first)
	}
	expect.NoError(t, l.submit(plainService))
	_, err = l.StopJob(l.ctx, req)
	expect.NoError(t, err)
	_, err = l.GetJob(l.ctx, &pb.GetJobRequest{Job: req.Job})
	expect.NoError(t, err)

	_, err = l.StopJob(l.ctx, &pb.StopJobRequest{Job: &pb.JobRef{Name: "other"}, Purge: true, RequestId: req.RequestId})
	if status.Code(err) != codes.NotFound {
		t.Errorf("the same id for a job that never was gave %v", err)
	}
}

func TestARetriedRemovalSucceeds(t *testing.T) {
	l := startLeader(t)
	expect.NoError(t, l.Store.EditNodes(time.Now(), map[string]store.NodeEdit{"old": func(r *pb.NodeRecord) (string, error) {
		r.Id = "id-of-old"
		r.Role = pb.NodeRecord_worker
		return "", nil
	}}))
	req := &pb.RemoveNodeRequest{Name: "old", RequestId: "the-request"}
	_, err := l.RemoveNode(l.ctx, req)
	expect.NoError(t, err)

	l = l.successor()
	_, err = l.RemoveNode(l.ctx, req)
	expect.NoError(t, err)
}

func TestAbandonDataIsRefusedWhereItMeansNothing(t *testing.T) {
	l, web := startLeader(t), &pb.JobRef{Name: "web"}
	expect.NoError(t, l.submit(plainService))
	_, restart := l.RestartJob(l.ctx, &pb.JobRequest{Job: web, AbandonData: true})
	_, stop := l.StopJob(l.ctx, &pb.StopJobRequest{Job: web, AbandonData: true})
	_, cancel := l.CancelRun(l.ctx, &pb.IdRequest{Id: "1234", AbandonData: true})
	for _, err := range []error{restart, stop, cancel} {
		if status.Code(err) != codes.InvalidArgument {
			t.Errorf("got %v, want an invalid argument", err)
		}
	}
}
