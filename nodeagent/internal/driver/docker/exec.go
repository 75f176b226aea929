package docker

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/moby/moby/api/pkg/stdcopy"
	"github.com/moby/moby/client"
	"golang.org/x/sys/unix"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// detachKeys is a sequence that nobody types. The engine cannot be told to have none, and its default takes Ctrl-P from a shell.
const detachKeys = "ctrl-@,ctrl-^,ctrl-_,ctrl-],ctrl-@"

func (d *Driver) Exec(ctx context.Context, t *driver.Task, c driver.Command) (int32, error) {
	a, err := d.running(ctx, t.Ref)
	if err != nil {
		return 0, err
	}

	options := client.ExecCreateOptions{
		Cmd:          c.Argv,
		AttachStdin:  c.Stdin != nil,
		AttachStdout: true,
		AttachStderr: true,
		DetachKeys:   detachKeys,
	}
	if terminal := c.Terminal; terminal != nil {
		options.TTY = true
		options.Env = []string{"TERM=" + terminal.Type}
		options.ConsoleSize = client.ConsoleSize{Height: uint(terminal.Size.GetRows()), Width: uint(terminal.Size.GetColumns())}
	}
	created, err := d.engine().ExecCreate(ctx, a.containerID(), options)
	if err != nil {
		return 0, errors.New(engineMessage(err))
	}

	end := a.commands.begin()
	code, err := d.runExec(ctx, created.ID, c)
	end(err == nil && int(code) == killedExitCode)
	if err != nil {
		a.killExec(created.ID)
	}
	return code, err
}

// runExec starts a command that the engine has created, copies its streams, and returns its exit code.
func (d *Driver) runExec(ctx context.Context, execID string, c driver.Command) (int32, error) {
	conn, err := d.attach(ctx, execID, c.Terminal != nil)
	if err != nil {
		return 0, errors.New(engineMessage(err))
	}
	ctx, cancel := context.WithCancel(ctx)
	var resizer sync.WaitGroup
	defer resizer.Wait()
	defer cancel()
	context.AfterFunc(ctx, conn.Close)

	if c.Terminal != nil {
		d.resizeExec(ctx, execID, c.Terminal.Size) // an older engine takes no size at the start
		resizer.Go(func() { d.followResizes(ctx, execID, c.Terminal.Resized) })
	}
	if c.Stdin != nil {
		// This goroutine ends with Stdin, which is the caller's to close.
		go func() {
			_, _ = io.Copy(conn.Conn, c.Stdin)
			_ = conn.CloseWrite()
		}()
	}

	if c.Terminal != nil {
		_, err = io.Copy(c.Stdout, conn.Reader)
	} else {
		_, err = stdcopy.StdCopy(c.Stdout, c.Stderr, conn.Reader)
	}
	// The engine resets the connection if the command has left input unread.
	if err != nil && !errors.Is(err, unix.ECONNRESET) {
		return 0, err
	}
	return d.execExitCode(ctx, execID)
}

// execExitCode waits until the engine knows how a command has ended, which may be a moment after its output does.
func (d *Driver) execExitCode(ctx context.Context, execID string) (int32, error) {
	delay := time.Millisecond
	for {
		result, err := d.engine().ExecInspect(ctx, execID, client.ExecInspectOptions{})
		if err != nil || !result.Running {
			return int32(result.ExitCode), err
		}
		loop.Sleep(ctx, delay) // if ctx ends, the next call fails
		delay = min(2*delay, time.Second)
	}
}

func (d *Driver) resizeExec(ctx context.Context, execID string, size *pb.TerminalSize) {
	_, _ = d.engine().ExecResize(ctx, execID, client.ExecResizeOptions{Height: uint(size.GetRows()), Width: uint(size.GetColumns())})
}

func (d *Driver) followResizes(ctx context.Context, execID string, sizes <-chan *pb.TerminalSize) {
	for {
		select {
		case size := <-sizes:
			d.resizeExec(ctx, execID, size)
		case <-ctx.Done():
			return
		}
	}
}

// attach starts a command and connects to it. It returns when ctx ends, which the client's own call does not while the engine hangs.
func (d *Driver) attach(ctx context.Context, execID string, tty bool) (*client.HijackedResponse, error) {
	type outcome struct {
		result client.ExecAttachResult
		err    error
	}
	done := make(chan outcome)
	go func() {
		result, err := d.engine().ExecAttach(ctx, execID, client.ExecAttachOptions{TTY: tty})
		select {
		case done <- outcome{result: result, err: err}:
		case <-ctx.Done():
			if err == nil {
				result.Close()
			}
		}
	}()

	select {
	case o := <-done:
		return &o.result.HijackedResponse, o.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

var errNoPid = errors.New("the engine has yet to name the command's process")

// killExec kills a command that was given up. The engine has no call for that, so it is done by
// pid. The engine may name the pid only after the command's first output, or start it later still.
func (a *attempt) killExec(execID string) {
	began := time.Now()
	kill := func(ctx context.Context) error {
		result, err := a.engine().ExecInspect(ctx, execID, client.ExecInspectOptions{})
		if err != nil {
			return err
		}
		if result.PID == 0 && result.ExitCode == 0 && time.Since(began) < callTimeout {
			return errNoPid
		}
		if result.Running && canSignal(result.PID, a.containerID()) {
			_ = unix.Kill(-result.PID, unix.SIGKILL) // if this fails, it has just ended
		}
		return nil
	}

	// The first second of trying goes on even if the agent is shutting down. After
	// that it moves to the background, so that a slow engine holds up no caller.
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if err := retry(ctx, kill); errors.Is(err, context.DeadlineExceeded) {
		a.workers.Go(func() { _ = retry(a.ctx, kill) })
	}
}
