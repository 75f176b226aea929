// Package network puts a node's allocs on the cluster's private network.
//
// Each alloc has a network namespace, with one link to the node's router. The router is a namespace too, so
// the host's firewall and Docker's rules do not touch what passes between tasks, and one host can have several nodes.
//
//	alloc ── veth ──┐          ┌── tunnel ── WireGuard, over the host's UDP port ── other nodes' routers
//	                ├─ router ─┤
//	alloc ── veth ──┘          └── uplink ── the host: outbound access, and published ports
//
// The router's rules lead a service's address, an upstream and a cluster port to a healthy instance, and drop all that
// an alloc may not reach. They are made from what the node has learned, which is only what it has use for: its allocs'
// upstreams, the cluster ports, and what its tasks have asked for by a DNS query (names.go) or by sending to an address
// that the rules lack (misses.go). So a wall stands at the sender's node. The receiver adds one for a peer that is out
// of touch, whose rules may be those of an address's earlier holder.
//
// All of this is in the kernel, or in a helper process that passes DNS on and may do WireGuard (helper.go). Both outlive the agent.
//
// A [Manager] holds a pb.NetworkState under one lock. After each change, planOf works out from
// that what the kernel is to have, and the parts that differ from the last plan are written (kernel.go).
package network
