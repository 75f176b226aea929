package nodeagent

import (
	"errors"
	"log/slog"
	"net/netip"
	"os"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/baseline"
	"muster/nodeagent/internal/keeper"
	"muster/nodeagent/internal/network"
	"muster/nodeagent/internal/sandbox"
)

// This file holds the entry points of the processes that an agent starts, and the cleanup of those that it leaves.

// ResetProcess rids this process of what it has inherited that would reach a
// task's files, or put the agent at risk. It is called before a node makes any file.
func ResetProcess() { baseline.ResetAgent() }

// RunKeeper runs the process that is parent to a node's process tasks. It returns when
// it has no agent and no task. An ephemeral keeper ends its tasks when its agent goes.
func RunKeeper(dataDir string, ephemeral bool, log *slog.Logger) error {
	return keeper.Run(dataDir, ephemeral, log)
}

// RunSandbox runs the process that sets up a sandbox, or with join enters a task's, and then becomes the command.
func RunSandbox(join bool) { sandbox.Main(join) }

// NetworkHelperCommand is the hidden command that must call RunNetworkHelper.
const NetworkHelperCommand = network.HelperCommand

// RunNetworkHelper runs the process that carries a node's private network. It returns only if it fails.
func RunNetworkHelper(dataDir, gateway string) error {
	address, err := netip.ParseAddr(gateway)
	if err != nil {
		return err
	}
	return network.RunHelper(dataDir, address, os.Stdout)
}

// Sweep ends all that a node has left, once its keeper, which must be ephemeral or dead,
// is gone. engine is the address of its container engine, or empty for the environment's.
func Sweep(dataDir, engine string) error {
	return errors.Join(keeper.KillLeftovers(dataDir), registry.Sweep(dataDir, engine), Dismantle(dataDir))
}

// Dismantle removes the mounts and the network that an agent has made for its tasks, all of which have ended.
func Dismantle(dataDir string) error {
	allocdir.UnmountAll(dataDir)
	return network.Remove(dataDir)
}

// Dismiss ends the keeper and the tasks of a node that has left its cluster, and removes their secrets.
func Dismiss(dataDir string) error {
	return errors.Join(keeper.Shutdown(dataDir), registry.Sweep(dataDir, ""), allocdir.RemoveAllSecrets(dataDir), network.Erase(dataDir))
}
