package rig

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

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
	// newEngine, if set, gives each node a Docker engine in its namespace.
	newEngine func(*namespace) *Engine
}

// drop is a firewall rule. It is applied where packets arrive, so that their sender gets no error.
type drop struct {
	at    *Node
	match string
}

// StartNetwork is Start for nodes that can be cut off from each other.
func StartNetwork(tb testing.TB, n int, flags ...string) *Network {
	tb.Helper()
	return newNetwork(tb).grow(n, flags)
}

// StartNetworkWithEngines is StartNetwork for hosts that each have a Docker engine. Its Image also has some programs of this machine.
func StartNetworkWithEngines(tb testing.TB, n int, programs ...string) *Network {
	tb.Helper()
	w := newNetwork(tb)
	w.newEngine = func(own *namespace) *Engine {
		e := newEngineIn(tb, own)
		e.Programs = programs
		e.Start()
		return e
	}
	return w.grow(n, nil)
}

func newNetwork(tb testing.TB) *Network {
	tb.Helper()
	for _, program := range []string{"ip", "nft", "nsenter"} {
		_, err := exec.LookPath(program)
		expect.SkipUnless(tb, err == nil, "the program "+program)
	}
	w := &Network{Cluster: &Cluster{tb: tb}, hub: newNamespace(tb)}
	w.hub.run("link add hub up type bridge", "ip", "-batch", "-")
	return w
}

func (w *Network) grow(n int, flags []string) *Network {
	w.tb.Helper()
	for range n {
		w.Add(flags...)
	}
	if n > 0 {
		w.AwaitVoters(votersAmong(n))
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
	n := w.newHost(flags)
	n.Host = w.plugIn(n.namespace, n.Name)
	return n
}

// newHost returns the next node, with no link yet.
func (w *Network) newHost(flags []string) *Node {
	w.tb.Helper()
	if len(w.Nodes) > 0 && !slices.Contains(flags, "--join") {
		flags = append(slices.Clone(flags), "--join", w.Token())
	}
	// These come first, so that they are still there when the node is cleaned up.
	own := newNamespace(w.tb)
	own.run("link set lo up", "ip", "-batch", "-")
	var engine *Engine
	if w.newEngine != nil {
		engine = w.newEngine(own)
	}
	n := w.Next(flags...)
	n.namespace = own
	n.engine = engine
	return n
}

// plugIn links a namespace to the hub, and returns the address that it has there: that of the latest node.
func (w *Network) plugIn(own *namespace, name string) string {
	w.tb.Helper()
	address := fmt.Sprintf("192.0.2.%d", len(w.Nodes))
	w.hub.run(fmt.Sprintf("link add name to-%s up master hub type veth peer name eth0 netns %s", name, own.path), "ip", "-batch", "-")
	own.run(fmt.Sprintf("address add %s/24 dev eth0\nlink set eth0 up", address), "ip", "-batch", "-")
	return address
}

// Path is the way through a router. The hosts at its ends see links of the usual size.
type Path struct {
	MTU int
	// Silent drops a larger packet with no word to its sender.
	Silent bool
}

// AddBehindNAT is Add for a node whose router lets in only the answers to what the node has sent, and changes its ports.
func (w *Network) AddBehindNAT(path Path, flags ...string) *Node {
	w.tb.Helper()
	router := newNamespace(w.tb)
	n := w.newHost(flags)
	n.Host = "198.51.100.2"
	w.plugIn(router, n.Name)
	Sockets{namespace: router}.Run(fmt.Sprintf(`
		ip link add inner up type veth peer name eth0 netns %[1]s
		ip address add 198.51.100.1/24 dev inner
		ip route replace 192.0.2.0/24 dev eth0 mtu lock %[2]d
		ip route replace 198.51.100.0/24 dev inner mtu lock %[2]d
		echo 1 > /proc/sys/net/ipv4/ip_forward
		nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; oifname eth0 masquerade random; }'
		nft 'add chain ip nat pass { type filter hook forward priority 0; iifname eth0 ct state new drop; }'
		nft 'add chain ip nat in { type filter hook input priority 0; policy drop; }'`, n.namespace.path, path.MTU))
	if path.Silent {
		// Only the tunnel is left to find that out. The hosts' own connections are told the size, as such a router does.
		Sockets{namespace: router}.Run(`nft 'add chain ip nat own { type filter hook output priority 0; policy drop; }'
			nft 'insert rule ip nat pass tcp flags & syn == syn tcp option maxseg size set 1200'`)
	}
	n.Sockets().Run("ip address add " + n.Host + "/24 dev eth0; ip link set eth0 up; ip route add default via 198.51.100.1")
	n.Start()
	w.AwaitConnected(n)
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

// between returns the drops that stop packets from each node of from to each node of to.
func between(from, to []*Node) (drops []*drop) {
	for _, sender := range from {
		for _, receiver := range to {
			drops = append(drops, &drop{at: receiver, match: "ip saddr " + sender.Host})
		}
	}
	return drops
}

// impose puts drops in force. It returns a function that lifts these, and leaves any others.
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

// rewrite atomically replaces the firewall rules of each node whose drops have changed.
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
