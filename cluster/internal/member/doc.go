// Package member is a node's side of the membership protocol. It runs etcd when the leader
// says so, and leads when raft says so. The membership package is the other side.
//
// Member.Run is three nested loops, each of which lasts as long as one thing does:
//
//	Run         the node. As a standby, it checks in until the leader adds it to etcd.
//	runEtcd     one etcd, with its verifier. It ends when the member is removed from etcd,
//	            whose data Run then sets aside. The node is then a standby again.
//	runReplica  one mirror of that etcd. It ends if the mirror falls behind or the copy is damaged.
//
// A worker never runs etcd, so its Run only looks for the leader.
//
// With a mirror, runReplica has four goroutines. One feeds the mirror, one checks in, one
// waits for a verdict of damage, and followRaft begins and ends leadership. A member whose
// copy is damaged or unreadable has no mirror. It still votes and checks in, but never leads.
//
// The package has no locks. The Finder is started and stopped by one goroutine at a
// time, which is followRaft's while that runs, and otherwise Run's.
package member
