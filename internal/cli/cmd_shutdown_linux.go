package cli

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"os/signal"
	"time"

	"muster/cluster"
	"muster/internal/base/logwriter"
	"muster/nodeagent"
)

func shutdownCommand() *command {
	return &command{
		name:    "shutdown",
		summary: "Stop this node's tasks and its agent before the host goes down; services start again with the agent",
		example: "muster shutdown --config /etc/muster/muster.hcl",
		flags:   agentFlags(),
		run:     runShutdown,
	}
}

func runShutdown(in *invocation) error {
	if err := in.applyConfig(); err != nil {
		return err
	}
	config, err := in.nodeConfig()
	if err != nil {
		return in.withConfigPosition(err)
	}
	defer logwriter.Flush(config.Log)
	return cluster.Shutdown(in.ctx, config)
}

// runNode runs a node until the command is interrupted, which leaves the tasks running.
// If the host is going down, or `muster shutdown` says so, the node stops them first.
func (in *invocation) runNode(config cluster.Config) error {
	asked := make(chan os.Signal, 1)
	signal.Notify(asked, cluster.ShutdownSignal)
	defer signal.Stop(asked)

	shutdown := make(chan struct{})
	config.Shutdown = shutdown
	ctx, stop := context.WithCancel(context.WithoutCancel(in.ctx))
	defer stop()
	ended := make(chan error, 1)
	go func() { ended <- cluster.Run(ctx, config) }()

	hostGoesDown := true
	select {
	case err := <-ended:
		return err
	case <-asked:
	case <-in.ctx.Done():
		hostGoesDown = systemdIsStopping()
	}

	// A node that has never run has no tasks, and may be waiting to join.
	if hostGoesDown && nodeagent.HasRun(config.DataDir) {
		close(shutdown)
	} else {
		stop()
	}
	return <-ended
}

// systemdIsStopping reports whether systemd runs this host, and is shutting it down.
func systemdIsStopping() bool {
	if _, err := os.Stat("/run/systemd/system"); err != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	state, _ := exec.CommandContext(ctx, "systemctl", "is-system-running").Output() // it fails in each state but "running"
	return string(bytes.TrimSpace(state)) == "stopping"
}
