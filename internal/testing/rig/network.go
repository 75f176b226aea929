package rig

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

// Network is a cluster whose nodes each have a network namespace, joined by a
// bridge in one more. No packet can leave it, and the host's own network and
// firewall are never touched. Commands still reach a node through its socket,
// but one that is cut off cannot answer them: pick the node to ask.
type Network struct {
	*Cluster
	hub   *namespace
	drops []*drop
}

// drop is a rule on what comes in to a node, so that the sender learns nothing.
type drop struct {
	at    *Node
	match string
}

// StartNetwork is Start for nodes that can be cut off from each other.
func StartNetwork(tb testing.TB, n int, flags ...string) *Network {
	tb.Helper()
	for _, program := range []string{"ip", "nft", "nsenter"} {
		_, err := exec.LookPath(program)
		expect.Machine(tb, err == nil, "the program "+program)
	}
	w := &Network{Cluster: &Cluster{tb: tb}, hub: newNamespace(tb)}
	w.hub.run("link add hub up type bridge", "ip", "-batch", "-")
	for range n {
		w.Add(flags...)
	}
	if n > 0 {
		w.AwaitVoters(min(5, n-1+n%2))
	}
	return w
}

// Add starts another node, and waits until it can take work.
func (w *Network) Add(flags ...string) *Node {
	w.tb.Helper()
	n := w.NewNode(flags...)
	n.Start()
	w.AwaitConnected(n)
	return n
}

// NewNode returns the cluster's next node, wired up and not yet started.
func (w *Network) NewNode(flags ...string) *Node {
	w.tb.Helper()
	if len(w.Nodes) > 0 {
		flags = append(slices.Clone(flags), "--join", w.Token())
	}
	n := w.Next(flags...)
	n.namespace, n.Host = newNamespace(w.tb), fmt.Sprintf("192.0.2.%d", len(w.Nodes))
	w.hub.run(fmt.Sprintf("link add name to-%s up master hub type veth peer name eth0 netns %s", n.Name, n.namespace.path), "ip", "-batch", "-")
	n.namespace.run(fmt.Sprintf("address add %s/24 dev eth0\nlink set eth0 up\nlink set lo up", n.Host), "ip", "-batch", "-")
	return n
}

// Others returns the nodes that are not among these.
func (w *Network) Others(nodes ...*Node) []*Node {
	return slices.DeleteFunc(slices.Clone(w.Nodes), func(n *Node) bool { return slices.Contains(nodes, n) })
}

// Isolate drops all that passes between these nodes and the others.
func (w *Network) Isolate(nodes ...*Node) (heal func()) {
	w.tb.Helper()
	others := w.Others(nodes...)
	return w.impose(append(between(nodes, others), between(others, nodes)...))
}

// Drop drops what goes one way, and lets what comes back pass.
func (w *Network) Drop(from, to []*Node) (heal func()) {
	w.tb.Helper()
	return w.impose(between(from, to))
}

// BlockCalls drops what is sent to the port on which a node takes calls. Its etcd stays in touch.
func (w *Network) BlockCalls(from []*Node, to *Node) (heal func()) {
	w.tb.Helper()
	drops := between(from, []*Node{to})
	for _, d := range drops {
		d.match += " tcp dport " + port
	}
	return w.impose(drops)
}

func between(from, to []*Node) (drops []*drop) {
	for _, sender := range from {
		for _, receiver := range to {
			drops = append(drops, &drop{receiver, "ip saddr " + sender.Host})
		}
	}
	return drops
}

// impose returns a function that lifts these drops, and leaves any others in force.
func (w *Network) impose(drops []*drop) (lift func()) {
	w.tb.Helper()
	w.drops = append(w.drops, drops...)
	w.rewrite(drops)
	return func() {
		w.tb.Helper()
		w.drops = slices.DeleteFunc(w.drops, func(d *drop) bool { return slices.Contains(drops, d) })
		w.rewrite(drops)
	}
}

// rewrite replaces the rules of each node that changed drops are at, in one step.
func (w *Network) rewrite(changed []*drop) {
	w.tb.Helper()
	for _, n := range w.Nodes {
		if !slices.ContainsFunc(changed, func(d *drop) bool { return d.at == n }) {
			continue
		}
		rules := []string{"add table ip rig", "add chain ip rig in { type filter hook input priority 0; }", "flush chain ip rig in"}
		for _, d := range w.drops {
			if d.at == n {
				rules = append(rules, "add rule ip rig in "+d.match+" drop")
			}
		}
		n.namespace.run(strings.Join(rules, "\n"), "nft", "-f", "-")
	}
}

// namespace is a network namespace with no name. It is held by a descriptor
// and by the processes in it, so it goes when they do.
type namespace struct {
	tb   testing.TB
	path string
}

func newNamespace(tb testing.TB) *namespace {
	tb.Helper()
	file, err := unshare()
	expect.Machine(tb, !errors.Is(err, os.ErrPermission), "root, to make network namespaces")
	expect.NoError(tb, err)
	tb.Cleanup(func() { file.Close() })
	return &namespace{tb, fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), file.Fd())}
}

// unshare takes its thread into a new namespace and back. Letting the thread
// end there would kill the processes that it has started, by their Pdeathsig.
func unshare() (*os.File, error) {
	const own = "/proc/thread-self/ns/net"
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(own)
	if err != nil {
		return nil, err
	}
	defer home.Close()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return nil, err
	}
	file, err := os.Open(own)
	if err := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); err != nil {
		panic(fmt.Errorf("a thread is stranded in a network namespace: %w", err))
	}
	return file, err
}

// enter makes cmd run in the namespace, under the pid that it starts with.
// `ip netns exec` would hide the cgroup mounts from it.
func (ns *namespace) enter(cmd *exec.Cmd) *exec.Cmd {
	inside := exec.Command("nsenter", append([]string{"--net=" + ns.path, "--", cmd.Path}, cmd.Args[1:]...)...)
	inside.Env, inside.SysProcAttr = cmd.Env, cmd.SysProcAttr
	return inside
}

func (ns *namespace) run(input, program string, args ...string) {
	ns.tb.Helper()
	cmd := ns.enter(exec.Command(program, args...))
	cmd.Stdin = strings.NewReader(input + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		ns.tb.Fatalf("%s: %v\n%s\n%s", cmd, err, input, out)
	}
}
