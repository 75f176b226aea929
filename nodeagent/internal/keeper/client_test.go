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

// keepers also finds those that have no socket yet.
func (n *node) keepers() (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		if line, _ := os.ReadFile(path); strings.Contains(string(line), "keeper\x00--data-dir\x00"+n.dir+"\x00") {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, pid)
		}
	}
	return pids
}

// staleConnection fails as one does that has yet to notice that its keeper has died.
type staleConnection struct {
	pb.KeeperClient
	failures int
}

func (s *staleConnection) Attach(ctx context.Context, req *pb.AttachRequest, opts ...grpc.CallOption) (pb.Keeper_AttachClient, error) {
	if s.failures--; s.failures >= 0 {
		return nil, status.Error(codes.Unavailable, "the connection is closing")
	}
	return s.KeeperClient.Attach(ctx, req, opts...)
}

func TestAFailedAttachStartsNoSecondKeeper(t *testing.T) {
	n := newNode(t)
	conn, err := unixsock.NewClient(socketPath(n.dir))
	expect.NoError(t, err)
	defer conn.Close()
	client := &Client{KeeperClient: &staleConnection{pb.NewKeeperClient(conn), 2}, dataDir: n.dir, ephemeral: true}
	_, _, err = client.attach(n.ctx)
	expect.NoError(t, err)

	keepers := n.keepers()
	if conn.Close(); len(keepers) != 1 {
		t.Errorf("%d keepers were started", len(keepers))
	}
	for _, pid := range keepers {
		n.awaitEnd(pid)
	}
}

func TestConnectSaysWhyTheKeeperCannotStart(t *testing.T) {
	n := newNode(t)
	expect.NoError(t, os.Mkdir(recordsPath(n.dir), 0o700))
	_, err := Connect(n.ctx, n.dir, true, slog.New(slog.DiscardHandler))
	expect.Contains(t, fmt.Sprint(err), "the keeper exited", recordsPath(n.dir))
}

// connectPast kills the first keepers that Connect starts, while a lock holds them back from answering.
func (n *node) connectPast(kills int) error {
	lock, err := recordfile.Open(recordsPath(n.dir), expect.Patience)
	expect.NoError(n.t, err)
	result := make(chan error, 1)
	go func() {
		var err error
		n.Client, err = Connect(n.ctx, n.dir, true, slog.New(slog.DiscardHandler))
		result <- err
	}()
	var killed []int
	expect.Eventually(n.t, "keepers to kill", func() bool {
		for _, pid := range n.keepers() {
			if len(killed) < kills && !slices.Contains(killed, pid) && syscall.Kill(pid, syscall.SIGKILL) == nil {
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
	expect.NoError(t, n.connectPast(firstKeepers-1))
	defer n.awaitEnd(n.keeperPid())
	defer n.Close()
	n.sh(1, "exit 3")
	n.expectExit("{Code:3}")
}

func TestConnectGivesUpOnKeepersThatAreAlwaysKilled(t *testing.T) {
	expect.Contains(t, fmt.Sprint(newNode(t).connectPast(firstKeepers)), "the keeper exited", "killed")
}
