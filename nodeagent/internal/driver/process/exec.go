package process

import (
	"context"
	"os"
	"os/exec"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"muster/nodeagent/internal/cgroup"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/sandbox"
	"muster/pb"
)

// Exec runs the command as a child of the agent, in the task's cgroup and sandbox.
func (d *Driver) Exec(ctx context.Context, t *driver.Task, c driver.Command) (int32, error) {
	task, pidfd, err := d.openProcess(ctx, t.Ref)
	if err != nil {
		return 0, err
	}
	defer pidfd.Close()

	req, err := d.startRequest(t)
	if err != nil {
		return 0, err
	}
	req.Argv = c.Argv

	// In a session of its own, the command can be killed together with all that it starts.
	cmd := &exec.Cmd{SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	streams := newStdio()
	defer streams.close()
	if c.Terminal == nil {
		err = streams.connectPipes(cmd, c)
	} else {
		req.Env = append(slices.Clone(req.Env), "TERM="+c.Terminal.Type)
		err = streams.connectTerminal(cmd, c)
	}
	if err != nil {
		return 0, err
	}

	// Even without a sandbox the command begins as the helper, which sheds what the agent has inherited.
	err = startInSandbox(cmd, req, pidfd, cgroup.GroupsOf(task))
	if cmd.Process == nil {
		return 0, err
	}
	if err != nil {
		// The sandbox's helper runs, but has not become the command. It must still be waited for.
		killGroup(cmd)
	}
	return wait(ctx, cmd, streams), err
}

// wait copies a command's streams until it exits or ctx ends, and returns its exit code as a shell would.
func wait(ctx context.Context, cmd *exec.Cmd, streams *stdio) int32 {
	streams.start()
	stop := context.AfterFunc(ctx, func() { killGroup(cmd) })
	defer stop()

	_ = cmd.Wait() // its state says how it ended
	killGroup(cmd) // for whatever it has left behind
	streams.drain()

	status := cmd.ProcessState.Sys().(syscall.WaitStatus)
	if status.Signaled() {
		return 128 + int32(status.Signal())
	}
	return int32(status.ExitStatus())
}

func killGroup(cmd *exec.Cmd) { _ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }

// openProcess returns a task's process and a pidfd for it. It asks the keeper both
// before and after it opens that, so that the pid cannot have changed hands.
func (d *Driver) openProcess(ctx context.Context, ref *pb.TaskRef) (*pb.Process, *os.File, error) {
	task, err := d.Find(ctx, ref)
	if err != nil {
		return nil, nil, err
	}
	fd, err := unix.PidfdOpen(int(task.Pid), 0)
	if err != nil {
		return nil, nil, driver.ErrNotRunning
	}
	if again, err := d.Find(ctx, ref); err != nil || again.Exit != nil || again.Pid != task.Pid {
		unix.Close(fd)
		return nil, nil, driver.ErrNotRunning
	}
	return task, os.NewFile(uintptr(fd), "pidfd"), nil
}

// startInSandbox starts the helper that joins the sandbox of the task with that pidfd, and then becomes the command.
func startInSandbox(cmd *exec.Cmd, req *pb.StartRequest, pidfd *os.File, groups cgroup.Groups) error {
	link, err := sandbox.NewLink()
	if err != nil {
		return err
	}
	defer link.Close()

	cmd.Path = sandbox.Program
	cmd.Args = sandbox.Argv(true)
	cmd.Env = []string{}
	cmd.ExtraFiles = []*os.File{link.Far, pidfd}
	if sandbox.Cloneflags(req.Sandbox)&unix.CLONE_NEWPID != 0 {
		// A process cannot move to another PID namespace, so it must be born there.
		err = sandbox.StartInPIDNamespace(int(pidfd.Fd()), cmd.Start)
	} else {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	return link.Launch(req, func() error { return groups.AddProcess(cmd.Process.Pid) })
}
