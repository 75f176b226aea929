package keeper

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/recordfile"
	"muster/internal/base/unixsock"
	"muster/internal/testing/expect"
	"muster/pb"
)

// keeperPids finds the node's keepers by their command line, so it includes those that have no socket yet.
func (n *node) keeperPids() (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		line, _ := os.ReadFile(path)
		if strings.Contains(string(line), "keeper\x00--data-dir\x00"+n.dir+"\x00") {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, pid)
		}
	}
	return pids
}

// staleConnection fails its first calls to Attach, like a connection that has not yet noticed that its keeper has died.
type staleConnection struct {
	pb.KeeperClient
	failures int
}

func (s *staleConnection) Attach(
	ctx context.Context, req *pb.AttachRequest, opts ...grpc.CallOption,
) (pb.Keeper_AttachClient, error) {
	if s.failures > 0 {
		s.failures--
		return nil, status.Error(codes.Unavailable, "the connection is closing")
	}
	return s.KeeperClient.Attach(ctx, req, opts...)
}

func TestAFailedAttachStartsNoSecondKeeper(t *testing.T) {
	n := newNode(t)
	conn, err := unixsock.NewClient(socketPath(n.dir))
	expect.NoError(t, err)
	defer conn.Close()
	stale := &staleConnection{KeeperClient: pb.NewKeeperClient(conn), failures: 2}
	client := &Client{KeeperClient: stale, dataDir: n.dir, ephemeral: true}
	_, err = client.attach(n.ctx)
	expect.NoError(t, err)

	keepers := n.keeperPids()
	conn.Close()
	if len(keepers) != 1 {
		t.Errorf("%d keepers were started", len(keepers))
	}
	for _, pid := range keepers {
		n.waitForExit(pid)
	}
}

func TestConnectSaysWhyTheKeeperCannotStart(t *testing.T) {
	n := newNode(t)
	expect.NoError(t, os.Mkdir(recordsPath(n.dir), 0o700))
	_, err := Connect(n.ctx, n.dir, true, slog.New(slog.DiscardHandler))
	expect.Contains(t, fmt.Sprint(err), "the keeper exited", recordsPath(n.dir))
}

// connectKillingKeepers calls Connect, and kills the first keepers that it starts.
// It holds the lock on the records meanwhile, so that none of them can answer first.
func (n *node) connectKillingKeepers(kills int) error {
	lock, err := recordfile.Open(recordsPath(n.dir), expect.Timeout)
	expect.NoError(n.t, err)
	result := make(chan error, 1)
	go func() {
		var err error
		n.Client, err = Connect(n.ctx, n.dir, true, slog.New(slog.DiscardHandler))
		result <- err
	}()
	var killed []int
	expect.Eventually(n.t, "keepers to kill", func() bool {
		for _, pid := range n.keeperPids() {
			if len(killed) == kills || slices.Contains(killed, pid) {
				continue
			}
			if err := syscall.Kill(pid, syscall.SIGKILL); err == nil {
				killed = append(killed, pid)
			}
		}
		return len(killed) == kills
	})
	expect.NoError(n.t, lock.Close())
	return <-result
}

func TestAKeeperThatIsKilledAsItStartsIsReplaced(t *testing.T) {
	n := newNode(t)
	expect.NoError(t, n.connectKillingKeepers(maxSpawns-1))
	defer n.waitForExit(n.keeperPid())
	defer n.Close()
	n.startScript(1, "exit 3")
	n.expectExit("{Code:3}")
}

func TestConnectGivesUpOnKeepersThatAreAlwaysKilled(t *testing.T) {
	err := newNode(t).connectKillingKeepers(maxSpawns)
	expect.Contains(t, fmt.Sprint(err), "the keeper exited", "killed")
}
