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

// firstKeepers is how many keepers may go before they answer, without saying why, until an agent that starts gives up.
const firstKeepers = 3

// errGone is the end of a keeper that found no fault: it was killed, or had waited too long for its agent.
var errGone = errors.New("the keeper exited")

// Client is the agent's hold on its keeper. A call waits for the keeper to be
// there, and is repeated if the keeper dies under it.
type Client struct {
	pb.KeeperClient
	// NoLimits says why memory limits are not enforced, if they are not.
	NoLimits string

	dataDir   string
	ephemeral bool
	conn      *grpc.ClientConn
	stop      context.CancelFunc
	done      chan struct{}
}

// Connect attaches to the node's keeper, and starts one whenever there is none.
func Connect(ctx context.Context, dataDir string, ephemeral bool, log *slog.Logger) (*Client, error) {
	conn, err := unixsock.NewClient(socketPath(dataDir),
		grpc.WithUnaryInterceptor(persist),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 3 * time.Millisecond, Multiplier: 1.2, MaxDelay: 200 * time.Millisecond},
			MinConnectTimeout: attachPatience,
		}))
	if err != nil {
		return nil, err
	}
	c := &Client{KeeperClient: pb.NewKeeperClient(conn), dataDir: dataDir, ephemeral: ephemeral, conn: conn, done: make(chan struct{})}
	if err := c.upgrade(ctx); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	life, stop := context.WithCancel(context.WithoutCancel(ctx))
	c.stop = stop
	// A keeper that was started and never attached to would linger, so it is given a moment.
	giveUp := context.AfterFunc(ctx, func() { time.AfterFunc(2*time.Second, stop) })
	attached, greeting, err := c.attach(life)
	for tried := 1; errors.Is(err, errGone) && tried < firstKeepers; tried++ {
		attached, greeting, err = c.attach(life)
	}
	if giveUp(); err != nil {
		stop()
		return nil, errors.Join(err, conn.Close())
	}
	c.NoLimits = greeting.NoLimits
	go func() {
		defer close(c.done)
		for {
			if attached != nil {
				_, _ = attached.Recv() // returns when the keeper is gone
			}
			if life.Err() != nil {
				return
			}
			log.Warn("the keeper has gone; starting another, which adopts the tasks")
			if attached, _, err = c.attach(life); err != nil && life.Err() == nil {
				log.Error("cannot start the keeper", "error", err)
				time.Sleep(time.Second)
			}
		}
	}()
	return c, nil
}

// Close lets go of the keeper, which goes on if it has tasks.
func (c *Client) Close() {
	c.stop()
	<-c.done
	c.conn.Close()
}

func persist(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	for {
		err := invoke(ctx, method, req, reply, conn, append(opts, grpc.WaitForReady(true))...)
		if status.Code(err) != codes.Unavailable {
			return err
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func (c *Client) attach(ctx context.Context) (pb.Keeper_AttachClient, *pb.AttachResponse, error) {
	try := func(ctx context.Context) (pb.Keeper_AttachClient, *pb.AttachResponse, error) {
		stream, err := c.Attach(ctx, &pb.AttachRequest{}, grpc.WaitForReady(true))
		if err != nil {
			return nil, nil, err
		}
		greeting, err := stream.Recv()
		return stream, greeting, err
	}
	// A keeper that answers may be on its way out, so no attempt waits long for it.
	for ctx.Err() == nil && c.answers(ctx) {
		attempt, abandon := context.WithCancel(ctx)
		patience := time.AfterFunc(time.Second, abandon)
		stream, greeting, err := try(attempt)
		if patience.Stop(); err == nil {
			return stream, greeting, nil
		}
		abandon()
	}
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	// One keeper is started, however often the connection to the last one fails meanwhile.
	life, end := context.WithCancelCause(ctx)
	if err := c.spawn(end); err != nil {
		end(err)
	}
	for life.Err() == nil {
		if stream, greeting, err := try(life); err == nil {
			return stream, greeting, nil
		}
	}
	return nil, nil, context.Cause(life)
}

func (c *Client) answers(ctx context.Context) bool {
	probe, err := unixsock.Dial(ctx, socketPath(c.dataDir))
	if err == nil {
		probe.Close()
	}
	return err == nil
}

// spawn starts a keeper, and calls exited when it has.
func (c *Client) spawn(exited func(error)) error {
	logPath := filepath.Join(c.dataDir, "keeper.log")
	log, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := &exec.Cmd{
		Path:        "/proc/self/exe", // still this build if the file has been replaced or removed
		Args:        []string{os.Args[0], "keeper", "--data-dir", c.dataDir, fmt.Sprintf("--ephemeral=%t", c.ephemeral)},
		Dir:         "/",
		Stderr:      log,
		SysProcAttr: &syscall.SysProcAttr{Setsid: true}, // out of reach of the terminal's Ctrl-C
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("starting the keeper: %w", err)
	}
	// Nothing waits for this goroutine: the keeper is meant to outlive the agent.
	go func() {
		if _ = cmd.Wait(); cmd.ProcessState.ExitCode() <= 0 {
			exited(fmt.Errorf("%w (%s)", errGone, cmd.ProcessState))
			return
		}
		said, _ := os.ReadFile(logPath)
		exited(fmt.Errorf("the keeper exited (%s): %s", cmd.ProcessState, textfmt.Clip(strings.TrimSpace(string(said)), 500)))
	}()
	return nil
}
