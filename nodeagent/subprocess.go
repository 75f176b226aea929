package nodeagent

import (
	"errors"
	"log/slog"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/baseline"
	"muster/nodeagent/internal/keeper"
	"muster/nodeagent/internal/network"
	"muster/nodeagent/internal/proxy"
	"muster/nodeagent/internal/sandbox"
)

// This file holds the entry points of the processes that an agent starts, and the cleanup of those that it leaves.

// ResetProcess rids this process of what it has inherited that would reach a
// task's files, or put the agent at risk. It is called before a node makes any file.
func ResetProcess() { baseline.ResetAgent() }

// RunKeeper runs the process that is parent to a node's process tasks. It returns when
// it has no agent and no task. An ephemeral keeper ends its tasks when its agent goes.
func RunKeeper(dataDir string, ephemeral bool, log *slog.Logger) error {
	err := keeper.Run(dataDir, ephemeral, log)
	if ephemeral && err == nil {
		return Dismantle(dataDir) // Its agent may have been killed.
	}
	return err
}

// RunSandbox runs the process that sets up a sandbox, or with join enters a task's, and then becomes the command.
func RunSandbox(join bool) { sandbox.Main(join) }

// Helpers holds, by its hidden command, each process that serves a node's tasks while its agent is down.
// The first argument of each is the data directory.
var Helpers = map[string]func(args []string) error{
	proxy.HelperCommand:   proxy.Run,
	network.HelperCommand: network.RunHelper,
	dnsHelperCommand:      runDNSHelper,
}

// Sweep ends all that a node has left, once its keeper, which must be ephemeral or dead,
// is gone. engine is the address of its container engine, or empty for the environment's.
func Sweep(dataDir, engine string) error {
	return errors.Join(keeper.KillLeftovers(dataDir), registry.Sweep(dataDir, engine), Dismantle(dataDir))
}

// Dismantle removes the mounts and the network that an agent has made for its tasks, all of which have ended.
func Dismantle(dataDir string) error {
	allocdir.UnmountAll(dataDir)
	stopDNSHelper(dataDir)
	proxy.Stop(dataDir)
	return network.Remove(dataDir)
}

// Dismiss ends the keeper and the tasks of a node that has left its cluster, and removes their secrets.
func Dismiss(dataDir string) error {
	stopDNSHelper(dataDir)
	return errors.Join(keeper.Shutdown(dataDir), registry.Sweep(dataDir, ""), allocdir.RemoveAllSecrets(dataDir), proxy.Erase(dataDir), network.Erase(dataDir))
}
