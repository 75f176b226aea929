package sandbox

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"

	"muster/nodeagent/internal/baseline"
	"muster/pb"
)

// Main is the helper process. It does not return.
func Main(join bool) {
	// Namespaces, capabilities and cores are set for one thread, which is the one that the exec keeps.
	runtime.LockOSThread()
	baseline.ResetProcess() // This also has the link closed by the exec.
	baseline.ResetThread()
	link := os.NewFile(linkFD, "link")

	err := setUpAndExec(link, join)
	_, _ = link.WriteString(err.Error())
	os.Exit(1)
}

// setUpAndExec is the helper's side of the protocol. It returns only if it fails.
func setUpAndExec(link *os.File, join bool) error {
	parent := byteReader{link}
	var req pb.StartRequest
	if err := (protodelim.UnmarshalOptions{MaxSize: -1}).UnmarshalFrom(parent, &req); err != nil {
		return err
	}
	box := req.Sandbox
	baseline.SetTaskOOMScore() // A task's mounts may have no /proc in which this process shows.
	if err := enterNetwork(box.Network); err != nil {
		return fmt.Errorf("cannot enter the alloc's network: %w", err)
	}
	if err := setUpFilesystem(box, join); err != nil {
		return fmt.Errorf("cannot set up the sandbox: %w", err)
	}

	if _, err := link.Write([]byte{readyByte}); err != nil {
		return err
	}
	if _, err := parent.ReadByte(); err != nil {
		return err
	}

	if err := errors.Join(pinToCores(box.Cores), dropPrivileges(box)); err != nil {
		return err
	}
	if join {
		// A command that is run in a task dies with the agent. This comes last, as a change of user clears it.
		_ = unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0)
	}

	path, err := LookPath(&req)
	if err != nil {
		return err
	}
	if err := os.Chdir(req.Dir); err != nil {
		return err
	}
	return ExplainExecError(path, syscall.Exec(path, req.Argv, req.Env))
}

// enterNetwork moves the helper to the network namespace at a path, unless that is empty.
func enterNetwork(path string) error {
	if path == "" {
		return nil
	}
	namespace, err := os.Open(path)
	if err != nil {
		return err
	}
	defer namespace.Close()
	return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
}

// setUpFilesystem gives the helper the view of the files that the task is to have.
func setUpFilesystem(box *pb.Sandbox, join bool) error {
	switch {
	case join && box.Hidden != "":
		return joinNamespaces(box)
	case box.Isolation != nil:
		return isolate(box)
	case box.Hidden != "":
		return hideOnly(box)
	default:
		return nil
	}
}

// joinNamespaces enters the namespaces of the process at joinFD, except for the PID namespace, which StartInPIDNamespace sees to.
func joinNamespaces(box *pb.Sandbox) error {
	defer unix.Close(joinFD)
	// A thread cannot change its mount namespace while it shares its root and working directory with others.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(joinFD, int(Cloneflags(box)&^unix.CLONE_NEWPID))
}

func pinToCores(cores []uint32) error {
	if len(cores) == 0 {
		return nil
	}
	var set unix.CPUSet
	for _, core := range cores {
		set.Set(int(core))
	}
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return fmt.Errorf("cannot pin the task to the cores %v: %w", cores, err)
	}
	return nil
}
