// Package nodeagent runs the allocs that the leader assigns to one node. It knows
// the cluster through the Dispatcher service alone, and goes on without it.
//
// This package holds the session with the leader and the assignment set. Each alloc
// is run by an allocrunner.Runner, and each task by one of the drivers in drivers.go.
//
// # The protocol
//
// The agent dials the leader, says hello, and reports the status of every alloc that it
// holds. The leader then sends the node's assignment set in chunks, and after that
// numbered diffs. On a gap in the numbers the agent hangs up, and the next session begins
// with a full set.
//
// The agent applies only a complete update, of its own cluster, that is no older than its
// last. It puts the update on disk, then starts and stops runners, and then acknowledges
// it. An alloc that has left the set is stopped, unless it left because the cluster was
// restored to an earlier state. Then it runs on as an orphan, until it is dismissed.
//
// One report of statuses is in flight at a time, until the leader says that it is
// committed. Each session opens with all statuses, which is how a lost one is resent.
//
// Heartbeats go both ways. While an alloc has a stop_on_client_after, a heartbeat asks
// for a lease, and the leader's answer renews the lease by which the keeper stops tasks.
// A session never waits for the disk: updates are queued, and applied apart from it.
//
// The leader's requests for logs, usage and commands come on the session. Each is answered
// on a stream of its own, so that a slow reader cannot hold the session up. When the
// cluster forgets an alloc, its logs move to an archive, which the leader searches by asking (retention.go).
//
// The leader also asks for the images of allocs that it has yet to place (pull.go). A pull
// outlasts its session for a while, so that a change of leader does not begin it anew.
//
// # A full disk
//
// While the disk of the data directory is under pressure, the node says so and is given no work.
// It frees what nothing needs, and then stops the alloc that is furthest over its reserved disk.
//
// # Restarts
//
// Tasks outlive the agent. It keeps the set, the job versions in it and each alloc's
// progress in agent.db (see records.go). A new agent restores a runner for each alloc that
// had not ended, and lets them adopt their tasks before it opens a session. It starts
// nothing until it has heard from the leader, or has waited allocrunner.LeaderTimeout.
//
// When the host goes down, the agent has each runner stop its tasks, sends the last
// statuses if it has a session, and returns (see shutdown.go).
//
// # Goroutines
//
// The goroutine of [Run] holds one session after another, and is each one's receiver. A
// session also has a sender, which it waits for. Besides those there are the runners, the
// queue of updates, the answers to the leader's requests, the pulls, the collector of ended allocs and their logs,
// the disks' monitors and relievers, the stall detector and the watch client. Run waits for these
// before it closes the drivers, the keeper's client and the records.
//
// # Locks
//
// allocSet.writeMu is held while allocs are added to the records or removed from them,
// and so across an fsync. allocSet.mu guards the set in memory, and is never held across
// I/O. writeMu is taken first. Runners call into the set from their loops, so the set never
// waits for a runner while it holds a lock. collector.removing is held across I/O, and is taken before both.
package nodeagent
