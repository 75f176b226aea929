package health

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"strconv"

	"muster/internal/base/textfmt"
	"muster/internal/health/problem"
	"muster/pb"
	"muster/store"
)

// This file judges a node's part of the private network.

// Network returns the problems of a node's tunnels, its cluster ports and its routes.
func (j Judge) Network(n *store.Node) []*pb.Problem {
	if !isInTouch(n) {
		return nil
	}
	var problems []*pb.Problem
	add := func(kind pb.Problem_Kind, summary, cause, cure string) {
		problems = append(problems, nodeProblem(n, kind, summary, cause, cure))
	}

	if peers := j.unreachablePeers(n); len(peers) > 0 {
		var names, endpoints []string
		for _, peer := range peers {
			names = append(names, peer.Name)
			endpoints = append(endpoints, j.describeEndpoint(peer))
		}
		add(pb.Problem_silent_tunnel, "has no tunnel to "+textfmt.JoinFirst(names, 5),
			fmt.Sprintf("nothing passes between %s and %s, so their tasks cannot connect", j.describeEndpoint(n), textfmt.JoinFirst(endpoints, 5)),
			"let UDP through to those ports, in the hosts' firewalls and in any between them")
	}
	if held := n.Record.NetworkTrouble.GetHeldPorts(); len(held) > 0 {
		var numbers []string
		for _, port := range held {
			numbers = append(numbers, strconv.Itoa(int(port)))
		}
		add(pb.Problem_held_port, "leaves a cluster port closed", "another program on its host has port "+textfmt.JoinFirst(numbers, 10),
			"give the job another port, or stop that program")
	}
	if clash := DescribeClash(j.State, n); clash != "" && (j.State.ServesOthers(n) || runsBridgeGroup(n)) {
		add(pb.Problem_network_clash, "puts no new alloc on the private network", clash,
			"choose a range that no host uses, with `muster cluster set network_range=CIDR`")
	}
	return problems
}

func nodeProblem(n *store.Node, kind pb.Problem_Kind, summary, cause, cure string) *pb.Problem {
	return &pb.Problem{
		Kind:     kind,
		Severity: pb.Problem_warning,
		Node:     n.Name,
		Summary:  "node " + n.Name + " " + summary,
		Cause:    cause,
		Cure:     cure,
		Link:     problem.Path("nodes", n.Name),
	}
}

// isInTouch reports whether a node's agent runs, and so would answer a tunnel that is new to it. n may be nil.
func isInTouch(n *store.Node) bool { return n != nil && n.Ready() && n.Record.AwayUntil == nil }

// unreachablePeers returns the nodes that are in touch with the leader and not with this one. Where
// both ends of a tunnel report it, it counts for the one that has more such, since the fault is likelier there.
func (j Judge) unreachablePeers(n *store.Node) []*store.Node {
	var peers []*store.Node
	own := n.Record.NetworkTrouble.GetSilentPeers()
	for _, name := range own {
		peer := j.State.Node(name)
		if !isInTouch(peer) {
			continue
		}
		theirs := peer.Record.NetworkTrouble.GetSilentPeers()
		reportsIt := slices.Contains(theirs, n.Name) || len(theirs) == pb.MaxSilentPeers
		if !reportsIt || cmp.Or(cmp.Compare(len(theirs), len(own)), cmp.Compare(n.Name, name)) < 0 {
			peers = append(peers, peer)
		}
	}
	return peers
}

func (j Judge) describeEndpoint(n *store.Node) string {
	host, port, _ := net.SplitHostPort(j.State.TunnelEndpoint(n))
	return fmt.Sprintf("%s (UDP port %s at %s)", n.Name, port, host)
}

// DescribeClash says which of a host's routes lead into the range of the private network, or returns "" if none does.
func DescribeClash(state *store.State, n *store.Node) string {
	clashes := state.RouteClashes(n)
	if len(clashes) == 0 {
		return ""
	}
	return fmt.Sprintf("the network_range %s clashes with its host's route to %s", state.NetworkRange(), textfmt.JoinFirst(clashes, 5))
}

func runsBridgeGroup(n *store.Node) bool {
	for _, a := range n.Assigned {
		if a.Group().WantsPrivateNetwork() {
			return true
		}
	}
	return false
}
