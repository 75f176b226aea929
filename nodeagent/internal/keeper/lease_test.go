package keeper

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/testing/expect"
	"muster/pb"
)

func TestATaskWhoseTetherHasRunOutIsNotStarted(t *testing.T) {
	n := newConnectedNode(t)
	n.Renew(Uptime() - 2*time.Second)
	p, err := n.Start(n.ctx, &pb.StartRequest{
		Ref: n.ref, Attempt: 1, Path: "/bin/sh", Argv: []string{"sh", "-c", ": >ran"}, Dir: n.dir, Memory: 32,
		Logs: &pb.Logs{Disabled: true}, Tether: &pb.Tether{Limit: durationpb.New(time.Second)},
	})
	expect.NoError(t, err)
	if _, err := os.Stat(filepath.Join(n.dir, "ran")); err == nil || p.Pid != 0 || !p.Exit.GetCutOff() {
		t.Errorf("the task was started: %s", p)
	}
}
