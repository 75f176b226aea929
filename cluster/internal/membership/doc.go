// Package membership is the leader's side of the membership protocol. It decides which
// nodes run etcd, and as what. The member package is the other side.
//
// # Check-ins
//
// Every member calls Manager.CheckIn with a pb.MemberReport, and gets a pb.MemberOrder.
// A member that runs etcd does so each second, and may be ordered to leave etcd, to
// restart it, to defragment, or to compare its copy of the state. A standby's call returns once there
// is room for it in etcd, with the cluster to join. Nodes are added one at a time, as learners.
//
// # Steps
//
// Manager.Run derives each etcd member's health from its check-ins. A member is alive only
// if its etcd follows this leader and its agent has a session. The pure function nextStep then
// picks one change to etcd's member list, until the voters rest at 1, 3 or 5. No step costs quorum.
//
// A member that reports a damaged copy of the state is removed as soon as the quorum can
// spare it. It then sets its data aside and checks in as a standby, and so is filled afresh.
//
// # Goroutines and locks
//
// Run is the only goroutine. The other methods are called by gRPC handlers. Locks are taken
// in this order: Manager.changeMu, which is held across each change to etcd's member list;
// the mirror's, in Store.View; and Manager.mu, which is never held across a call to another node.
package membership
