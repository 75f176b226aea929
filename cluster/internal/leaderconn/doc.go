// Package leaderconn keeps a node connected to the leader.
//
// A Tracker holds what the node knows of the leader, and one connection to it. While
// the node's own etcd knows the leader, the member package keeps the Tracker current.
// Otherwise a Finder does, by watching the Directory service of the members that the
// node remembers. A Directory passes on only what its node knows at first hand, so a
// stale answer cannot go round in a circle.
//
// A node that remembers no live member cannot find the cluster. So the leader runs a
// Beckoner, which tells each node that has no session where the members are.
//
// Every view carries an epoch, which each restore raises. A node follows no leader of
// an earlier epoch than the latest that it has heard of.
//
// Tracker.mu is the only lock. A Finder has one goroutine while it runs, and Stop waits for it.
package leaderconn
