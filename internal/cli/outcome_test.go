package cli

import (
	"strings"
	"testing"

	"muster/pb"
)

func TestChangeOutcome(t *testing.T) {
	const change = 5
	deployment := func(change uint32, state pb.Deployment_State) *pb.Deployment {
		return &pb.Deployment{Change: change, State: state}
	}
	rollback := func(state pb.Deployment_State) *pb.Deployment {
		return &pb.Deployment{Change: change + 1, State: state, Rollback: &pb.Rollback{Change: change}}
	}
	latest, overtaken := &pb.Job{Change: change}, &pb.Job{Change: change + 1}

	for _, test := range []struct {
		name       string
		job        *pb.Job
		deployment *pb.Deployment
		// want begins the result, or "error: " and the error. It is empty while the change is under way.
		want string
	}{
		{"no deployment yet", latest, deployment(change-1, pb.Deployment_succeeded), ""},
		{"rolling out", latest, deployment(change, pb.Deployment_running), ""},
		{"rolled out", latest, deployment(change, pb.Deployment_succeeded), "version 0 is running"},
		{"old allocs linger", &pb.Job{Change: change, AllocsStopping: 1}, deployment(change, pb.Deployment_succeeded), ""},
		{"failed", latest, deployment(change, pb.Deployment_failed), "error: version 0 of"},
		{"canaries", latest, deployment(change, pb.Deployment_awaiting_promotion), "error: the canaries"},
		{"overtaken", overtaken, deployment(change, pb.Deployment_cancelled), "error: another change"},
		{"overtaken after its end", overtaken, deployment(change, pb.Deployment_succeeded), "version 0 is running"},
		{"rolling back", overtaken, rollback(pb.Deployment_running), ""},
		{"rolled back", overtaken, rollback(pb.Deployment_succeeded), "error: version 0 of"},
		{"stopping", &pb.Job{Change: change, State: pb.Job_stopped, AllocsLive: 1}, nil, ""},
		{"silent", &pb.Job{Change: change, State: pb.Job_stopped, AllocsLive: 1, AllocsUnknown: 1}, nil, "stopped, but for 1"},
	} {
		got, err := changeOutcome(&pb.Receipt{Change: change}, &pb.JobStatus{Job: test.job, Deployment: test.deployment})
		if err != nil {
			got = "error: " + err.Error()
		}
		endedTooSoon := test.want == "" && got != ""
		if endedTooSoon || !strings.HasPrefix(got, test.want) {
			t.Errorf("%s: the outcome is %q, want %q", test.name, got, test.want)
		}
	}
}
