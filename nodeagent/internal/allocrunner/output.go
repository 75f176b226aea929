package allocrunner

import (
	"errors"
	"io/fs"
	"slices"
	"time"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// taskOutput is where a task leaves files that later work relies on once the task is
// complete. A complete task is not run again, so those must survive a power cut.
// The zero value is for a task that leaves none, and costs nothing.
type taskOutput struct {
	dir     *allocdir.TaskDir
	volumes []string
	// foundPrestart is set for a prestart task that an earlier agent may have started.
	foundPrestart bool
}

// output returns the places whose files must be on disk before the task counts as complete.
func (t *taskRunner) output() taskOutput {
	config, alloc, spec := t.group.config, t.group.alloc, t.spec()
	mayComplete := spec.Transient() || alloc.Job.Batch()
	if !mayComplete || t.isSidecar() {
		return taskOutput{}
	}

	out := taskOutput{foundPrestart: t.stage() == pb.Lifecycle_prestart && t.phase == phaseFinding}
	hasPoststop := t.group.any(func(other *taskRunner) bool { return other.stage() == pb.Lifecycle_poststop })
	if spec.Transient() || hasPoststop || alloc.Group.EphemeralDisk.GetSticky() {
		out.dir = new(config.dir(alloc.ID()).Task(t.name))
	}
	for _, volume := range alloc.Group.Volumes {
		writes := func(m *pb.VolumeMount) bool { return m.Volume == volume.Name && !m.ReadOnly }
		offered := config.Node.Info.HostVolumes[volume.Source]
		if offered != nil && !offered.ReadOnly && slices.ContainsFunc(spec.VolumeMounts, writes) {
			out.volumes = append(out.volumes, offered.Path)
		}
	}
	return out
}

// commit puts the files of an attempt that has succeeded on disk. It returns the process as
// it is, or with another exit if they may not be there. boot is when the machine booted.
func (o taskOutput) commit(p *pb.Process, boot time.Time) *pb.Process {
	if code := exitCode(p.Exit); code == nil || *code != 0 {
		return p
	}
	endedAs := func(exit *pb.Exit) *pb.Process {
		return &pb.Process{Attempt: p.Attempt, Started: p.Started, Exit: exit}
	}
	if o.foundPrestart && p.Exit.Time != nil && p.Exit.Time.AsTime().Before(boot) {
		// The machine went down between the exit and this step, and may have taken the files with it.
		return endedAs(driver.Unseen())
	}

	var errs []error
	if o.dir != nil {
		errs = append(errs, o.dir.SyncAll())
	}
	for _, volume := range o.volumes {
		errs = append(errs, allocdir.SyncVolume(volume))
	}
	for _, err := range errs {
		// What the task has removed, or the agent may not read, is no failure of the disk.
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
			cause := "it exited with code 0, but its files cannot be put on disk: " + driver.Cause(err)
			return endedAs(&pb.Exit{How: &pb.Exit_Setback{Setback: cause}})
		}
	}
	return p
}
