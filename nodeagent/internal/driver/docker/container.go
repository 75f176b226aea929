package docker

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"

	"muster/nodeagent/internal/baseline"
	"muster/nodeagent/internal/cgroup"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// This file turns a task into the engine's description of a container.

// The labels by which the driver knows its containers. The first two say whose one is, since nodes may share an engine.
const (
	dataDirLabel = "muster.data_dir"
	nodeLabel    = "muster.node"
	allocLabel   = "muster.alloc"
	taskLabel    = "muster.task" // empty for a pause container
	attemptLabel = "muster.attempt"
)

// These bound the engine's own copy of a container's output. Each file is as large as one of the task's,
// but no smaller than what an engine writes in the moment that a busy agent may fall behind.
const (
	engineLogFiles   = 3
	minEngineLogSize = 16 // MiB
)

// The kernel's bounds on a CPU weight and, in microseconds, on a quota. The period is the engine's default.
const (
	minCPUShares     = 2
	maxCPUShares     = 1 << 18
	minCPUQuota      = 1000
	defaultCPUPeriod = 100_000
)

var illegalInName = regexp.MustCompile(`[^A-Za-z0-9_.-]`)

// containerName returns the same name to every agent that asks. A task's name that had to be changed gets a hash, to keep it unique.
func containerName(key driver.Key, attempt uint32) string {
	task := illegalInName.ReplaceAllString(key.Task, "_")
	if task != key.Task {
		task += fmt.Sprintf("-%.4x", sha256.Sum256([]byte(key.Task)))
	}
	return fmt.Sprintf("muster-%s-%s-%d", key.Alloc, task, attempt)
}

// allocLabels returns the labels that all the containers of a task's alloc have.
func (d *Driver) allocLabels(t *driver.Task) map[string]string {
	return map[string]string{
		dataDirLabel:       d.config.DataDir,
		nodeLabel:          d.config.NodeName,
		allocLabel:         t.Ref.Alloc,
		taskLabel:          "",
		"muster.namespace": t.Namespace,
		"muster.job":       t.Job,
		"muster.group":     t.Group,
	}
}

// createOptions describes a task's container. If that joins its group's network, it notes so in record.
func (d *Driver) createOptions(ctx context.Context, t *driver.Task, record *pb.Container) (client.ContainerCreateOptions, error) {
	options := client.ContainerCreateOptions{
		Name:       containerName(driver.KeyOf(t.Ref), t.Attempt),
		Config:     d.containerConfig(t),
		HostConfig: d.hostConfig(t),
	}
	if err := d.addMounts(options.HostConfig, t); err != nil {
		return options, err
	}

	var err error
	if joinsBridge(t) {
		err = d.joinBridge(ctx, t, options.HostConfig, record)
	} else {
		err = d.setOwnNetwork(ctx, t, &options)
	}
	return options, err
}

func (d *Driver) containerConfig(t *driver.Task) *container.Config {
	spec := t.Spec.GetDocker()
	config := &container.Config{
		Image:      spec.Image,
		Entrypoint: spec.Entrypoint,
		Cmd:        spec.Args,
		WorkingDir: spec.WorkDir,
		User:       t.Spec.User,
		Env:        t.Env,
		Tty:        spec.Tty,
		OpenStdin:  spec.Interactive,
		Labels:     map[string]string{},
	}
	if spec.Command != "" {
		config.Cmd = slices.Concat([]string{spec.Command}, spec.Args)
	}
	if spec.DisableHealthchecks {
		config.Healthcheck = &container.HealthConfig{Test: []string{"NONE"}}
	}

	// The driver's labels come last, so that a task cannot replace them.
	maps.Copy(config.Labels, spec.Labels)
	maps.Copy(config.Labels, d.allocLabels(t))
	config.Labels[taskLabel] = t.Ref.Task
	config.Labels[attemptLabel] = fmt.Sprint(t.Attempt)
	return config
}

func (d *Driver) hostConfig(t *driver.Task) *container.HostConfig {
	spec := t.Spec.GetDocker()
	host := &container.HostConfig{
		Resources:      d.resources(t),
		LogConfig:      logConfig(spec.Logging, t.Spec.Logs),
		Runtime:        spec.Runtime,
		Privileged:     spec.Privileged,
		CapAdd:         spec.CapAdd,
		CapDrop:        spec.CapDrop,
		SecurityOpt:    spec.SecurityOpt,
		GroupAdd:       spec.GroupAdd,
		PidMode:        container.PidMode(spec.PidMode),
		IpcMode:        container.IpcMode(spec.IpcMode),
		UTSMode:        container.UTSMode(spec.UtsMode),
		UsernsMode:     container.UsernsMode(spec.UsernsMode),
		Sysctls:        spec.Sysctl,
		ShmSize:        int64(spec.ShmSize),
		OomScoreAdj:    cmp.Or(int(spec.OomScoreAdj), baseline.TaskOOMScore),
		ReadonlyRootfs: spec.ReadonlyRootfs,
		StorageOpt:     spec.StorageOpt,
	}
	if spec.Init {
		host.Init = &spec.Init
	}
	return host
}

func (d *Driver) resources(t *driver.Task) container.Resources {
	spec := t.Spec.GetDocker()
	memoryLimit := int64(driver.MemoryLimit(t.Spec)) << 20
	r := container.Resources{
		Memory:     memoryLimit,
		MemorySwap: memoryLimit, // memory and swap together, so there is no swap
		CPUShares:  int64(min(max(t.MHz, minCPUShares), maxCPUShares)),
		CpusetCpus: cmp.Or(driver.CoreList(t.Cores), spec.CpusetCpus),
		PidsLimit:  new(cmp.Or(int64(spec.PidsLimit), int64(cgroup.ProcessesPerContainer()))),
	}
	if t.Spec.Resources.MemoryMax > 0 {
		r.MemoryReservation = int64(t.Spec.Resources.Memory) << 20
	}
	if spec.CpuHardLimit {
		r.CPUPeriod = int64(cmp.Or(spec.CpuCfsPeriod, defaultCPUPeriod))
		r.CPUQuota = max(minCPUQuota, r.CPUPeriod*int64(t.MHz)/int64(max(1, d.config.CoreMHz)))
	}

	for _, limit := range spec.Ulimits {
		r.Ulimits = append(r.Ulimits, &container.Ulimit{Name: limit.Name, Soft: limit.Soft, Hard: limit.Hard})
	}
	for _, device := range spec.Devices {
		r.Devices = append(r.Devices, container.DeviceMapping{
			PathOnHost:        device.HostPath,
			PathInContainer:   device.ContainerPath,
			CgroupPermissions: device.CgroupPermissions,
		})
	}
	return r
}

// logConfig returns the task's own logging block, or else the settings under which its output can be copied.
func logConfig(own *pb.Logging, logs *pb.Logs) container.LogConfig {
	if own != nil {
		return container.LogConfig{Type: own.Type, Config: own.Config}
	}
	if logs.GetDisabled() {
		return container.LogConfig{Type: "none"}
	}
	return container.LogConfig{Type: jsonFileDriver, Config: map[string]string{
		"max-size": fmt.Sprint(int64(max(logs.GetMaxFileSize(), minEngineLogSize)) << 20),
		"max-file": fmt.Sprint(engineLogFiles),
		"compress": "false",
	}}
}
