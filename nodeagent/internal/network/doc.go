// Package network puts a node's allocs on the cluster's private network.
//
// Each alloc has a network namespace, with one link to the node's router. The router is a namespace too, so
// the host's firewall and Docker's rules do not touch what passes between tasks, and one host can have several nodes.
//
//	alloc ── veth ──┐          ┌── tunnel ── WireGuard, over the host's UDP port ── other nodes' routers
//	                ├─ router ─┤
//	alloc ── veth ──┘          └── uplink ── the host: outbound access, and published ports
//
// The router's rules lead a service's address to a healthy instance, and drop all that a namespace may not reach. They
// are made from what the node has learned, which is only what its tasks have asked for: by a DNS query (names.go),
// or by sending to an address that the rules lack (misses.go). So a wall stands at the sender's node.
//
// All of this is in the kernel, or in a helper process that does WireGuard and passes DNS on (helper.go). Both outlive the agent.
//
// A [Manager] holds a pb.NetworkState under its one lock. After each change, planOf works out
// from that what the kernel is to have, and the parts that differ from the last plan are written.
package network
