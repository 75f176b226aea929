package docker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"
	"github.com/moby/moby/client"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// This file puts containers on the private network. An engine cannot start one in a namespace that it has not
// made, so the agent takes the pause container's. The engine then writes no files for names, and the driver does.

// OpenNetwork implements driver.NetworkManager.
func (d *Driver) OpenNetwork(ctx context.Context, t *driver.Task) (*os.File, error) {
	if err := d.ensurePauseContainer(ctx, t); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	found, err := d.engine().ContainerInspect(ctx, pauseContainerName(t.Ref.Alloc), client.ContainerInspectOptions{})
	if err != nil {
		return nil, errors.New("cannot set up the group's network: " + engineMessage(err))
	}

	// An engine may answer a moment before the process has its command.
	for range pauseLooks {
		if namespace := namespaceOfPause(found.Container.State.Pid, t.Ref.Alloc); namespace != nil {
			return namespace, nil
		}
		loop.Sleep(ctx, pauseLookInterval)
	}
	return nil, errors.New("cannot set up the group's network: its pause container has ended, or the engine's processes are hidden from the agent")
}

const (
	pauseLooks        = 400
	pauseLookInterval = 5 * time.Millisecond
)

// namespaceOfPause opens the network namespace of a process. It returns nil unless that is the alloc's pause container.
func namespaceOfPause(pid int, allocID string) *os.File {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil
	}
	command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if !strings.HasSuffix(string(command), strings.Join(pauseCommand(allocID), "\x00")+"\x00") {
		namespace.Close()
		return nil
	}
	return namespace
}

const hostsPath = "/etc/hosts"

// mountNameFiles gives a container its resolv.conf and its hosts file, unless it mounts its own.
func (d *Driver) mountNameFiles(ctx context.Context, host *container.HostConfig, t *driver.Task, hostname string) error {
	dns := mergeDNS(t.Spec.GetDocker().Dns, t.Network.Dns)
	err := errors.Join(
		driver.WriteResolvConf(t.Dir.ResolvConf(), driver.HostResolvConf, dns),
		os.WriteFile(t.Dir.Hosts(), []byte(d.hostsFile(ctx, t, hostname)), 0o644),
		os.Chmod(t.Dir.Hosts(), 0o644),
	)
	if err != nil {
		return fmt.Errorf("cannot write its files for names: %w", err)
	}

	own := slices.Concat(t.Spec.GetDocker().Mounts, t.Volumes)
	for _, file := range []mount.Mount{{Source: t.Dir.ResolvConf(), Target: driver.HostResolvConf}, {Source: t.Dir.Hosts(), Target: hostsPath}} {
		if slices.ContainsFunc(own, func(m *pb.Mount) bool { return filepath.Clean(m.Target) == file.Target }) {
			continue
		}
		// Only the older form of a bind mount labels the file for SELinux, and that form cannot hold a colon.
		if strings.Contains(file.Source, ":") {
			host.Mounts = append(host.Mounts, mount.Mount{Type: mount.TypeBind, Source: file.Source, Target: file.Target, ReadOnly: host.ReadonlyRootfs})
		} else {
			host.Binds = append(host.Binds, file.Source+":"+file.Target+":"+bindFlags(&pb.Mount{Readonly: host.ReadonlyRootfs, SelinuxLabel: "z"}))
		}
	}
	return nil
}

func (d *Driver) hostsFile(ctx context.Context, t *driver.Task, hostname string) string {
	var text strings.Builder
	// Splitting on white space keeps a value with a newline from adding lines of its own.
	add := func(address, name string) { fmt.Fprintln(&text, strings.Join(strings.Fields(address+" "+name), " ")) }
	add("127.0.0.1", "localhost")
	add("::1", "localhost ip6-localhost ip6-loopback")
	for _, entry := range groupExtraHosts(t) {
		name, address, _ := strings.Cut(entry, ":")
		if address == "host-gateway" {
			address = d.gateway(ctx).String()
		}
		add(strings.Trim(address, "[]"), name)
	}
	add(t.PrivateAddress.String(), hostname)
	return text.String()
}
