// Package dispatcher is the leader's side of the node agents. It sends each node
// its assignments, commits the statuses that come back, and decides which nodes
// are alive. It decides nothing about what runs where: it meets the reconciler
// only in the store. A [Dispatcher] lasts for one leadership.
//
// # Session
//
// An agent dials the leader and opens one stream, its session (session.go). A
// newer session of the same node ends the older one.
//
//	agent                                leader
//	Hello                        ──▶
//	Report ... Report (the last) ──▶     commits them, and marks the node ready
//	                             ◀──     Committed, for each report
//	                             ◀──     SetUpdate 1..n: the full set
//	Applied n                    ──▶     the node is online, and is offered work
//	                             ◀──     SetUpdate n+1: a diff
//	Applied n+1, Report, ...     ──▶
//
// The opening reports cover every alloc that the node has. Until they are
// committed the node gets no set and no lease, so nothing is decided about a
// returning node on old statuses.
//
// # Sets and diffs
//
// A node's assignment set is the live allocs that the store has on it. A session
// remembers what it has sent, and each update is the difference between that and
// the store, whatever caused it (assignments.go). A job version is sent once,
// for all the allocs that need it. Updates are numbered, and come in chunks if
// they are large. The agent applies only a complete update that is no older than
// its last, and stops whatever is not in the set. After a gap it opens a new
// session, which begins with the full set again.
//
// # Acknowledgements
//
// The agent acknowledges an update once it is on its disk (tracker.go). If a
// change stays unacknowledged for the node's timeout, the leader ends the
// session and takes back the allocs for which the node has reported no status.
// The reconciler places them elsewhere.
//
// # Statuses and claims
//
// A report is acknowledged only once it is committed, and the agent sends its
// statuses again until then (status.go). Reports from all nodes share
// transactions.
//
// Work that must not run twice is claimed first. The agent asks in a status, the
// next update shows the claim as committed, and only then does the task start.
// In the store a claim and a take-back each compare the other's key, so only one
// of them commits.
//
// # Pulls
//
// Before a rollout stops an alloc, the reconciler notes that a node is to pull the images
// of the next one. A session sends those pulls as it does the set, as differences (pulls.go), and
// notes the node's answers. Nothing is stored or acknowledged: each session asks for them all again.
//
// # Liveness
//
// Any message shows that a node is alive, and heartbeats write nothing. A node
// that is silent for its timeout is marked disconnected, and later down
// (liveness.go). One that says goodbye has longer to come back. The leader blames
// no node for a silence that is more likely its own fault: when it is new, when
// it has been paused, or when most nodes fall silent at once (detector.go).
//
// A heartbeat may ask for a lease, on the strength of which the node keeps tasks
// running. It is answered only after a quorum has confirmed this leadership.
//
// # Reverse streams
//
// The leader does not dial a node for logs, usage, exec or gc. It sends a request on
// the session, and the node opens a stream to answer it (reversestream.go). So
// these work wherever the node can reach the leader.
//
// # Watches
//
// On a second stream an agent watches the services and variables that its
// templates read (watch.go). Package discovery keeps the subscriptions. This
// package decides who may see what.
//
// # Goroutines
//
//   - [Dispatcher.Run] wakes the sessions whose sets have changed, enforces the
//     deadlines, and tells the store which nodes are online. It also runs the
//     discovery publisher, on a goroutine of its own.
//   - A session has three, so that a slow commit delays no heartbeat. One
//     receives, one sends, and the gRPC handler's own commits.
//   - A watch has one that receives and one that sends.
//
// The goroutines that receive and send may be blocked in their stream, which
// gRPC closes only when the handler returns. So they end just after it.
//
// The decisions are apart from the goroutines. nodeTracker, failureDetector and
// sentSet are given the state and the time, and neither send nor write. That
// lets the simulation in sim_test.go drive them.
//
// # Locks
//
//   - nodeTracker.mu guards what is known of each node. It is taken inside the
//     store's View and inside its node edits, so it is never held while calling
//     the store.
//   - Dispatcher.mu guards the open sessions and the pending reverse streams.
//   - updateLimiter.mu guards the rate limit that the sessions share.
//
// No other lock is taken while one of the last two is held.
package dispatcher
