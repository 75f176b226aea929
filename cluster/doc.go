// Package cluster runs one node. It wires the node's parts together, and starts and
// stops them in order. The parts are in the packages under cluster/internal:
//
//	identity     the node's name, key and certificates, on disk
//	enroll       founding, joining and renewing, and the leader's signing of certificates
//	transport    the node's ports and addresses, and dialling other nodes
//	rpcserver    taking every call, and serving or forwarding it
//	authz        who may make which call
//	httpserver   the HTTP port and its certificate
//	leaderconn   finding the leader, and the connection to it
//	etcdnode     the embedded etcd and its data directory
//	verify       comparing this member's copy of the state with the others'
//	member       this node's side of membership: running etcd, checking in, and following raft
//	membership   the leader's side: which nodes run etcd, and as what
//	rotation     the leader's replacement of the cluster's keys
//	notify       the leader's delivery of webhooks
//	restore      starting over from a backup or a survivor
//
// # Start and stop
//
// Run locks the data directory and opens the ports. It then loads the node's identity,
// and joins or founds a cluster if the node has none. After that the gRPC server, the
// member, the renewal of certificates and HTTP run in the background, and the node agent
// in the foreground. So a node runs tasks as soon as it has joined, with or without etcd.
//
// The node stops when its context ends, when a part fails, or when it learns that it has
// been removed. The agent stops first, while there is still a leader to say goodbye to.
// The member then ends its leadership, hands raft's to another voter, and stops etcd. The
// gRPC server stops last. Tasks go on running, unless the node is ephemeral or was removed.
//
// # Leadership
//
// Raft's leader is the cluster's leader, once its copy of the state is trusted. It takes
// the leader key, which fences off every write of its predecessor. It then serves the
// leader's gRPC services, and runs the controllers that leader.go lists. These live and
// die together. If one fails, the leadership ends, and a member that raft still has as
// leader begins another. So there is never a leader that cannot serve its agents.
//
// Every node, the leader too, reaches the leader through one gRPC connection. That is
// closed when the leader changes, which ends the calls on it, so that their callers start again.
//
// # Membership
//
// A worker only runs tasks. A member also holds the cluster's keys, and checks in with
// the leader, which answers with an order: join etcd, leave it, defragment, or compare
// your copy. Up to five members run etcd, and the rest stand by. Each joins as a learner,
// and the leader promotes and removes them, one step at a time, until the voters rest at
// 1, 3 or 5. A member whose copy is outvoted is removed, and joins again to be filled afresh.
//
// # Goroutines and locks
//
// node.serve owns the node's goroutines, and a leadership owns those of its controllers.
// Each waits for them before it returns. This package has no locks, and each package below
// describes its own. Only those of membership are held together with another package's:
// Manager.changeMu comes before the mirror's lock, and Manager.mu after it.
package cluster
