// Package process implements the raw_exec and exec drivers. It works out what is to
// run and in what sandbox, and the node's keeper runs it.
package process

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/sandbox"
	"muster/pb"
)

const parent = "the keeper"

// Plugin describes the two drivers.
var Plugin = driver.Plugin{
	Kinds: []driver.Kind{
		{
			Name:         "raw_exec",
			Capabilities: driver.Capabilities{Filesystem: driver.HostFilesystem, FastStart: true, Parent: parent},
			Unconfined:   true,
		},
		{
			Name:         "exec",
			Capabilities: driver.Capabilities{Filesystem: driver.OverlayFilesystem, DefaultUser: defaultUser, FastStart: true, Parent: parent},
			Supported:    sandbox.Supported,
		},
	},
	Open: func(config driver.Config) (driver.Driver, error) { return &Driver{config: config}, nil },
	// Only the keeper knows, and opening the driver costs nothing.
	MayHaveTasks: func(string) bool { return true },
}

// Driver runs the process tasks of one node. All its state is in the keeper.
type Driver struct{ config driver.Config }

// MountedPaths returns none, since a process task has no setting that mounts its own files.
func (d *Driver) MountedPaths(*pb.Task) []string { return nil }

// Prepare writes the resolv.conf of a task that is to have its own.
func (d *Driver) Prepare(_ context.Context, t *driver.Task, _ func(string)) error {
	dns := t.Network.GetDns()
	if dns == nil || (t.Spec.GetExec() == nil && t.NetworkNamespace == "") {
		return nil
	}
	return driver.WriteResolvConf(t.Dir.ResolvConf(), driver.HostResolvConf, dns)
}

func (d *Driver) Start(ctx context.Context, t *driver.Task) (*pb.Process, error) {
	req, err := d.startRequest(t)
	if err != nil {
		return nil, err
	}
	if !needsSandbox(req.Sandbox) {
		// The keeper can then start the program directly, with no helper in between.
		req.Path, err = sandbox.LookPath(req)
		if err != nil {
			return nil, err
		}
		req.Sandbox = nil
	}
	return d.config.Keeper.Start(ctx, req)
}

// needsSandbox reports whether a process needs more than a fork and an exec. An exec task always has a user.
func needsSandbox(box *pb.Sandbox) bool {
	return box.User != nil || len(box.Cores) > 0 || box.Network != ""
}

// startRequest describes a task to the keeper.
func (d *Driver) startRequest(t *driver.Task) (*pb.StartRequest, error) {
	box := &pb.Sandbox{User: t.User, Cores: t.Cores, Network: t.NetworkNamespace}
	if t.User != nil || t.NetworkNamespace != "" {
		box.Hidden = d.config.DataDir
	}
	req := &pb.StartRequest{
		Ref:     t.Ref,
		Attempt: t.Attempt,
		Env:     t.Env,
		Tether:  t.DisconnectLease,
		LogDir:  t.Dir.Logs(),
		Logs:    t.Spec.Logs,
		Memory:  driver.MemoryLimit(t.Spec),
		Cpu:     t.MHz,
		Sandbox: box,
	}
	if t.Spec.Resources.MemoryMax > 0 {
		req.ReservedMemory = t.Spec.Resources.Memory
	}

	var home string // the task's directory, as the task sees it
	switch config := t.Spec.Driver.(type) {
	case *pb.Task_RawExec:
		home = t.Dir.Own
		req.Argv = append([]string{config.RawExec.Command}, config.RawExec.Args...)
		if !isMissingHome(config.RawExec.WorkDir, t.Env) {
			req.Dir = config.RawExec.WorkDir
		}
		box.Kept = []string{t.Dir.Shared, t.Dir.Own}
		if t.NetworkNamespace != "" {
			box.ResolvConf = t.Dir.ResolvConf()
		}
	case *pb.Task_Exec:
		home = "/"
		req.Argv = append([]string{config.Exec.Command}, config.Exec.Args...)
		req.Dir = config.Exec.WorkDir
		isolation, err := isolationOf(t, config.Exec)
		if err != nil {
			return nil, err
		}
		box.Isolation = isolation
	default:
		return nil, errors.New("the task is no process")
	}

	if !filepath.IsAbs(req.Dir) {
		req.Dir = filepath.Join(home, req.Dir)
	}
	box.Search = []string{filepath.Join(home, allocdir.Local), home, req.Dir}
	return req, nil
}

// isMissingHome reports whether a work_dir is the task's HOME, and this host has no such directory. That is so
// for many system users, and like a login or a cron job, their task starts all the same: in its own directory.
func isMissingHome(workDir string, env []string) bool {
	if workDir == "" || !slices.Contains(env, "HOME="+workDir) {
		return false
	}
	_, err := os.Stat(workDir)
	return errors.Is(err, fs.ErrNotExist)
}

// isolationOf returns the namespaces, mounts and capabilities of an exec task.
func isolationOf(t *driver.Task, config *pb.Exec) (*pb.Isolation, error) {
	var granted []string
	if t.User.Uid == 0 {
		granted = pb.DefaultCapabilities
	}
	capabilities, err := sandbox.Capabilities(granted, config.CapAdd, config.CapDrop)
	if err != nil {
		return nil, err
	}

	mounts := []*pb.Mount{{Source: t.Dir.Shared, Target: "/" + allocdir.Shared}}
	if t.Network.GetDns() != nil {
		mounts = append(mounts, &pb.Mount{Source: t.Dir.ResolvConf(), Target: driver.HostResolvConf, Readonly: true})
	}
	var hostVolumes []string
	for _, volume := range t.HostVolumes {
		hostVolumes = append(hostVolumes, volume.Path)
	}
	return &pb.Isolation{
		Confined:     t.Confined,
		HostVolumes:  hostVolumes,
		Root:         t.Dir.Own,
		Mounts:       slices.Concat(mounts, t.Volumes),
		HostPid:      config.HostPid,
		HostIpc:      config.HostIpc,
		Capabilities: capabilities,
	}, nil
}

func (d *Driver) Find(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	return d.config.Keeper.Find(ctx, ref)
}

func (d *Driver) Wait(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	return d.config.Keeper.Wait(ctx, ref)
}

func (d *Driver) Stop(ctx context.Context, req *pb.StopRequest) error {
	_, err := d.config.Keeper.Stop(ctx, req)
	return err
}

func (d *Driver) Signal(ctx context.Context, req *pb.SignalRequest) error {
	_, err := d.config.Keeper.Signal(ctx, req)
	return err
}

func (d *Driver) Measure(ctx context.Context, ref *pb.TaskRef) (*pb.Meter, error) {
	return d.config.Keeper.Measure(ctx, ref)
}

func (d *Driver) Forget(ctx context.Context, ref *pb.TaskRef) error {
	_, err := d.config.Keeper.Forget(ctx, ref)
	return err
}

// Close does nothing. An ephemeral keeper ends its tasks by itself when the agent goes.
func (d *Driver) Close() {}
