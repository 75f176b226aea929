package rig

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"muster/internal/base/datadir"
	"muster/internal/base/unixsock"
	"muster/internal/testing/expect"
	"muster/nodeagent"
	"muster/pb"
)

// port is where each node takes calls. Its etcd uses the next one.
const port = "7460"

// Node is one `muster agent` with its data directory.
type Node struct {
	Name, Dir, Host string
	// Flags are added at each start.
	Flags []string
	// Env is added to the environment of the agent and its commands.
	Env []string
	// User, if set, is who the agent and its commands run as.
	User *syscall.Credential
	// Program, if set, is run in place of the built binary.
	Program string
	// Agent is the latest agent process.
	Agent *Process

	tb        testing.TB
	log       strings.Builder // the output of the node's earlier agents
	namespace *namespace      // nil if the node is on the host's network
	engine    *Engine         // nil if the node has no Docker engine
	mounted   bool            // Dir is a file system of its own
}

// NewNode returns a node that has not been started.
func NewNode(tb testing.TB, name string, flags ...string) *Node {
	tb.Helper()
	n := &Node{tb: tb, Name: name, Dir: strictTempDir(tb), Flags: flags, Host: NewHost()}
	tb.Cleanup(n.unmount)
	tb.Cleanup(func() {
		if n.Agent == nil {
			return
		}
		n.Crash()
		log := n.Log()
		if strings.Contains(log, "goroutine ") { // a panic and the report of a data race both say this
			tb.Errorf("node %s panicked", name)
		}
		if tb.Failed() {
			tb.Logf("log of node %s:\n%s", name, log)
		}
	})
	return n
}

// NewHost returns a loopback address that nothing else is likely to use.
func NewHost() string { return fmt.Sprintf("127.%d.%d.%d", 1+rand.N(250), rand.N(256), 1+rand.N(250)) }

// Log returns what all of the node's agents have said.
func (n *Node) Log() string { return n.log.String() + n.Agent.Stderr() }

// Engine returns the node's Docker engine, or nil.
func (n *Node) Engine() *Engine { return n.engine }

// Address returns where the node takes calls from other nodes.
func (n *Node) Address() string { return n.Host + ":" + port }

// Command prepares a command for this node.
func (n *Node) Command(args ...string) *exec.Cmd {
	n.tb.Helper()
	cmd := Command(n.tb, args...)
	cmd.Path = cmp.Or(n.Program, cmd.Path)
	cmd.Env = slices.Concat(cmd.Env, n.Env, []string{"MUSTER_DATA_DIR=" + n.Dir})
	if n.engine != nil {
		cmd.Env = append(cmd.Env, "DOCKER_HOST="+n.engine.Host(), "DOCKER_CONFIG="+n.engine.ClientDir)
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: n.User}
	return cmd
}

// Launch starts the agent, and does not wait for it.
func (n *Node) Launch() *Process {
	n.tb.Helper()
	if n.Agent != nil {
		n.log.WriteString(n.Agent.Stderr())
	}
	args := []string{"agent", "--name", n.Name, "--listen", n.Address(), "--allow", "raw_exec", "--cpu", "100000", "--memory", "100000"}
	n.Agent = n.Beside(n.Command(append(args, n.Flags...)...))
	return n.Agent
}

// Beside starts a program on the node's network.
func (n *Node) Beside(cmd *exec.Cmd) *Process {
	n.tb.Helper()
	if n.namespace != nil {
		cmd = n.namespace.enter(cmd)
	}
	return Spawn(n.tb, cmd)
}

// Start starts the agent, and waits until it takes commands.
func (n *Node) Start() {
	n.tb.Helper()
	n.Launch()
	expect.Eventually(n.tb, "node "+n.Name+" to start", func() bool {
		if !n.Agent.Running() {
			n.tb.Fatalf("node %s exited", n.Name)
		}
		return unixsock.ListenerPID(datadir.SocketPath(n.Dir)) == n.Agent.Pid()
	})
}

// Stop shuts the agent down cleanly. Its tasks go on.
func (n *Node) Stop() {
	n.tb.Helper()
	n.Agent.Signal(syscall.SIGTERM)
	n.Agent.Wait().Exits(0)
}

// Upgrade restarts the agent as the built binary, as an operator would.
func (n *Node) Upgrade() {
	n.tb.Helper()
	n.Stop()
	n.Program = ""
	n.Start()
}

// Keeper returns the pid of the node's keeper, or 0.
func (n *Node) Keeper() int { return unixsock.ListenerPID(filepath.Join(n.Dir, "keeper.sock")) }

// Proxies returns the pids of the node's ingress proxies. There are two while one finishes with its connections.
func (n *Node) Proxies() []int { return processesWith("\x00ingress-proxy\x00" + n.Dir + "\x00") }

// Crash kills the agent, the keeper and the tasks, as losing the machine would.
func (n *Node) Crash() {
	n.tb.Helper()
	n.Agent.Kill()
	engine := noEngine()
	if n.engine != nil {
		engine = n.engine.Host()
	}
	expect.Eventually(n.tb, "the end of the tasks of "+n.Name, func() bool {
		keepers := n.keepers()
		for _, pid := range keepers {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		return len(keepers) == 0 && n.sweep(engine) == nil
	})
}

// sweep ends all that the node has left, in the network that it has run in.
func (n *Node) sweep(engine string) error {
	if n.namespace == nil {
		return nodeagent.Sweep(n.Dir, engine)
	}
	_, err := inNamespace(n.namespace, func() (none struct{}, err error) { return none, nodeagent.Sweep(n.Dir, engine) })
	return err
}

// keepers finds the node's keepers by their command lines, so that it
// also finds one that is only just starting and has no socket yet.
func (n *Node) keepers() []int { return processesWith("\x00keeper\x00--data-dir\x00" + n.Dir + "\x00") }

func processesWith(arguments string) (pids []int) {
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commands {
		if command, _ := os.ReadFile(path); bytes.Contains(command, []byte(arguments)) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, pid)
		}
	}
	return pids
}

// Reboot is Crash and Start. The node's lease is removed between them, as it would not count after a real boot.
func (n *Node) Reboot() {
	n.tb.Helper()
	n.Crash()
	expect.NoError(n.tb, os.RemoveAll(filepath.Join(n.Dir, "lease")))
	n.Start()
}

// Run runs a command on this node.
func (n *Node) Run(args ...string) Result {
	n.tb.Helper()
	return Spawn(n.tb, n.Command(args...)).Wait()
}

// Control returns a client of the node's API.
func (n *Node) Control() pb.ControlClient {
	n.tb.Helper()
	conn, err := unixsock.NewClient(datadir.SocketPath(n.Dir), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	expect.NoError(n.tb, err)
	n.tb.Cleanup(func() { conn.Close() })
	return pb.NewControlClient(conn)
}
