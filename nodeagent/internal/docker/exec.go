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

// detachKeys stands in for none, which the engine cannot be told. Its own would take Ctrl-P from a shell.
const detachKeys = "ctrl-@,ctrl-^,ctrl-_,ctrl-],ctrl-@"

func (d *Driver) Exec(ctx context.Context, t *driver.Task, c driver.Command) (_ int32, err error) {
	a, err := d.running(ctx, t.Ref)
	if err != nil {
		return 0, err
	}
	options := client.ExecCreateOptions{Cmd: c.Argv, AttachStdin: c.Stdin != nil, AttachStdout: true, AttachStderr: true, DetachKeys: detachKeys}
	if term := c.Terminal; term != nil {
		options.TTY, options.Env = true, []string{"TERM=" + term.Type}
		options.ConsoleSize = client.ConsoleSize{Height: uint(term.Size.GetRows()), Width: uint(term.Size.GetColumns())}
	}
	created, err := d.engine.ExecCreate(ctx, a.id(), options)
	if err != nil {
		return 0, errors.New(said(err))
	}
	defer func() {
		if err != nil {
			a.abandon(created.ID)
		}
	}()
	attached, err := d.attach(ctx, created.ID, options.TTY)
	if err != nil {
		return 0, errors.New(said(err))
	}
	ctx, cancel := context.WithCancel(ctx)
	var resizing sync.WaitGroup
	defer resizing.Wait()
	defer cancel()
	context.AfterFunc(ctx, attached.Close)

	resize := func(size *pb.TerminalSize) {
		_, _ = d.engine.ExecResize(ctx, created.ID, client.ExecResizeOptions{Height: uint(size.GetRows()), Width: uint(size.GetColumns())})
	}
	if c.Terminal != nil {
		resize(c.Terminal.Size) // an older engine takes no size at the start
		resizing.Go(func() {
			for {
				select {
				case size := <-c.Terminal.Resized:
					resize(size)
				case <-ctx.Done():
					return
				}
			}
		})
	}
	if c.Stdin != nil {
		go func() { // ends with Stdin, which is the caller's to close
			_, _ = io.Copy(attached.Conn, c.Stdin)
			_ = attached.CloseWrite()
		}()
	}
	if options.TTY {
		_, err = io.Copy(c.Stdout, attached.Reader)
	} else {
		_, err = stdcopy.StdCopy(c.Stdout, c.Stderr, attached.Reader)
	}
	// The engine resets the connection if the command has left input unread.
	if err != nil && !errors.Is(err, unix.ECONNRESET) {
		return 0, err
	}
	for wait := time.Millisecond; ; wait = min(2*wait, time.Second) {
		result, err := d.engine.ExecInspect(ctx, created.ID, client.ExecInspectOptions{})
		if err != nil || !result.Running {
			return int32(result.ExitCode), err
		}
		loop.Sleep(ctx, wait)
	}
}

// attach ends with ctx, which the client's own call does not while the engine hangs.
func (d *Driver) attach(ctx context.Context, exec string, tty bool) (*client.HijackedResponse, error) {
	type outcome struct {
		client.ExecAttachResult
		err error
	}
	done := make(chan outcome)
	go func() {
		result, err := d.engine.ExecAttach(ctx, exec, client.ExecAttachOptions{TTY: tty})
		select {
		case done <- outcome{result, err}:
		case <-ctx.Done():
			if err == nil {
				result.Close()
			}
		}
	}()
	select {
	case o := <-done:
		return &o.HijackedResponse, o.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

var errNoPid = errors.New("the engine has yet to name the command's process")

// abandon kills a command that was given up. The engine has no call for that,
// and may name the process only after its first output, or start it later still.
func (a *attempt) abandon(exec string) {
	since := time.Now()
	kill := func(ctx context.Context) error {
		result, err := a.engine.ExecInspect(ctx, exec, client.ExecInspectOptions{})
		switch {
		case err != nil:
			return err
		case result.PID == 0 && result.ExitCode == 0 && time.Since(since) < callPatience:
			return errNoPid
		case result.Running && inReach(result.PID, a.id()):
			_ = unix.Kill(-result.PID, unix.SIGKILL) // else it has just ended
		}
		return nil
	}
	// The first second outlasts an agent that is shutting down. A slower engine holds up no caller.
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if errors.Is(persist(ctx, kill), context.DeadlineExceeded) {
		a.workers.Go(func() { _ = persist(a.life, kill) })
	}
}
