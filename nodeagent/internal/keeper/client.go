package keeper

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/textfmt"
	"muster/internal/base/unixsock"
	"muster/pb"
)

const (
	// maxSpawns is how many keepers in a row may end with errKeeperGone before Connect gives up.
	maxSpawns = 3
	// connectGrace is how long Connect goes on after its context has ended. A keeper
	// that was started and never attached to would linger until its attachTimeout.
	connectGrace = 2 * time.Second
	// existingKeeperTimeout bounds each try to attach to a keeper that is listening already, as it may be about to exit.
	existingKeeperTimeout = time.Second
	// respawnDelay is the pause after a keeper could not be replaced.
	respawnDelay = time.Second
	// retryDelay is the pause before a call is repeated.
	retryDelay = 5 * time.Millisecond
)

// errKeeperGone means that a keeper ended without an error of its own: it was killed, or had waited too long for its agent.
var errKeeperGone = errors.New("the keeper exited")

// Client is the agent's connection to its keeper. A call waits until there is a
// keeper, and is repeated if the keeper dies under it.
type Client struct {
	pb.KeeperClient
	// NoLimits says why memory limits are not enforced. It is empty if they are.
	NoLimits string

	dataDir   string
	ephemeral bool
	inService bool // as in pb.AttachResponse
	conn      *grpc.ClientConn
	detach    context.CancelFunc // ends the Attach stream and the workers
	workers   sync.WaitGroup

	lease        *lease
	leaseUnsent  chan struct{} // receives when the keeper has yet to hear of a renewal
	leaseUnsaved chan struct{} // receives when the file has yet to show one
}

// attachment is an open Attach stream, with the keeper's first and only message on it.
type attachment struct {
	stream   pb.Keeper_AttachClient
	response *pb.AttachResponse
}

// Connect attaches to the node's keeper, after upgrading it to this build. Until
// Close, it starts a keeper whenever there is none.
func Connect(ctx context.Context, dataDir string, ephemeral bool, log *slog.Logger) (*Client, error) {
	conn, err := unixsock.NewClient(socketPath(dataDir),
		grpc.WithUnaryInterceptor(retryUnavailable),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 3 * time.Millisecond, Multiplier: 1.2, MaxDelay: 200 * time.Millisecond},
			MinConnectTimeout: attachTimeout,
		}))
	if err != nil {
		return nil, err
	}
	c := &Client{
		KeeperClient: pb.NewKeeperClient(conn),
		dataDir:      dataDir,
		ephemeral:    ephemeral,
		conn:         conn,
		lease:        loadLease(dataDir),
		leaseUnsent:  make(chan struct{}, 1),
		leaseUnsaved: make(chan struct{}, 1),
	}
	if err := c.upgradeKeeper(ctx); err != nil {
		return nil, errors.Join(err, conn.Close())
	}

	// The stream lasts until Close. ctx can end it only while Connect runs.
	streamCtx, detach := context.WithCancel(context.WithoutCancel(ctx))
	c.detach = detach
	stopWatchingCtx := context.AfterFunc(ctx, func() { time.AfterFunc(connectGrace, detach) })
	attached, err := c.attach(streamCtx)
	for spawns := 1; errors.Is(err, errKeeperGone) && spawns < maxSpawns; spawns++ {
		attached, err = c.attach(streamCtx)
	}
	stopWatchingCtx()
	if err != nil {
		detach()
		return nil, errors.Join(err, conn.Close())
	}

	c.NoLimits = attached.response.NoLimits
	c.inService = attached.response.InService
	c.workers.Go(func() { c.stayAttached(streamCtx, attached, log) })
	c.workers.Go(func() { c.sendRenewals(streamCtx, log) })
	c.workers.Go(func() { c.saveRenewals(streamCtx, log) })
	return c, nil
}

// Close detaches from the keeper, which goes on running if it has tasks.
func (c *Client) Close() {
	c.releaseCgroups()
	c.detach()
	c.workers.Wait()
	c.conn.Close()
}

// retryUnavailable is an interceptor that repeats a call until some keeper answers it.
func retryUnavailable(
	ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	opts = append(opts, grpc.WaitForReady(true))
	for {
		err := invoke(ctx, method, req, reply, conn, opts...)
		if status.Code(err) != codes.Unavailable {
			return err
		}
		time.Sleep(retryDelay)
	}
}

// stayAttached replaces the keeper each time that it dies, until ctx ends.
func (c *Client) stayAttached(ctx context.Context, attached *attachment, log *slog.Logger) {
	for {
		if attached != nil {
			_, _ = attached.stream.Recv() // This returns when the keeper is gone.
		}
		if ctx.Err() != nil {
			return
		}

		log.Warn("the keeper has gone; starting another, which adopts the tasks")
		var err error
		attached, err = c.attach(ctx)
		if err != nil && ctx.Err() == nil {
			log.Error("cannot start the keeper", "error", err)
			time.Sleep(respawnDelay)
		}
	}
}

// attach opens an Attach stream to the keeper that is listening, or else to one that it starts.
func (c *Client) attach(ctx context.Context) (*attachment, error) {
	for ctx.Err() == nil && c.keeperListens(ctx) {
		tryCtx, cancel := context.WithCancel(ctx)
		// A deadline on the context would also end the stream that this returns.
		timeout := time.AfterFunc(existingKeeperTimeout, cancel)
		attached, err := c.tryAttach(tryCtx)
		timeout.Stop()
		if err == nil {
			return attached, nil
		}
		cancel()
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}

	// Only one keeper is started, however often a stale connection to the last one fails meanwhile.
	keeperCtx, keeperExited := context.WithCancelCause(ctx)
	if err := c.spawn(keeperExited); err != nil {
		keeperExited(err)
	}
	for keeperCtx.Err() == nil {
		if attached, err := c.tryAttach(keeperCtx); err == nil {
			return attached, nil
		}
	}
	return nil, context.Cause(keeperCtx)
}

func (c *Client) tryAttach(ctx context.Context) (*attachment, error) {
	stream, err := c.Attach(ctx, &pb.AttachRequest{}, grpc.WaitForReady(true))
	if err != nil {
		return nil, err
	}
	response, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	return &attachment{stream: stream, response: response}, nil
}

func (c *Client) keeperListens(ctx context.Context) bool {
	conn, err := unixsock.Dial(ctx, socketPath(c.dataDir))
	if err != nil {
		return false
	}
	conn.Close()
	return true
}

// spawn starts a keeper. When that keeper ends, onExit is called with the reason.
func (c *Client) spawn(onExit func(error)) error {
	logPath := filepath.Join(c.dataDir, "keeper.log")
	logFile, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer logFile.Close()

	cmd := &exec.Cmd{
		// This is still the agent's build if the executable has been replaced or removed.
		Path:   "/proc/self/exe",
		Args:   []string{os.Args[0], "keeper", "--data-dir", c.dataDir, fmt.Sprintf("--ephemeral=%t", c.ephemeral)},
		Dir:    "/",
		Stderr: logFile,
		// In a session of its own, the keeper is out of reach of the terminal's Ctrl-C.
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("starting the keeper: %w", err)
	}

	// Nothing waits for this goroutine, because the keeper is meant to outlive the agent.
	go func() {
		_ = cmd.Wait() // ProcessState says how it ended.
		onExit(exitError(cmd.ProcessState, logPath))
	}()
	return nil
}

// exitError describes the end of a keeper. For one that failed, it quotes the keeper's log.
func exitError(state *os.ProcessState, logPath string) error {
	if state.ExitCode() <= 0 { // The code is -1 after a signal.
		return fmt.Errorf("%w (%s)", errKeeperGone, state)
	}
	logged, _ := os.ReadFile(logPath)
	return fmt.Errorf("the keeper exited (%s): %s", state, textfmt.Truncate(strings.TrimSpace(string(logged)), 500))
}
