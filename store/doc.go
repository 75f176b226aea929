// Package store is the only code that knows Muster's keys in etcd. Every member
// reads them through a Mirror. The leader, and no one else, writes them through
// a Store.
//
// # Kinds
//
// The table in kinds.go has one entry for each kind of record. It gives the
// key's pattern, the message, the function that puts a record in the State, and
// how purges, restores, locks and the quota treat it. A key that matches no
// pattern is ignored, though a backup keeps it. A field that this build does not
// know is dropped as the record is decoded. So a new field belongs to a feature,
// and is not written while a member's build lacks that (feature.go, withheld.go).
//
// # Fencing
//
// A leadership begins when its node writes the leader key. Every transaction
// requires that key to be still at the revision of that write, so a deposed
// leader's writes fail whole. A write returns once the mirror shows it. A write
// whose outcome is unknown ends the leadership, and the next one fences it off.
// A read proves nothing by itself, so it first confirms the leadership with a quorum.
//
// # The mirror
//
// Load lists the keys at one revision, and Mirror.Run follows them with one
// watch. It decodes outside the lock, and applies whole transactions to the
// State, which keeps its indexes and sums in step. What only the leader knows,
// such as which nodes have a session, is a Note: it is in the State and never in etcd.
//
// The State may be read only inside a view (Mirror.View), and no write can
// return while one is open. So a view is short. A reader with many items to
// look at takes a snapshot of an ordered index, which costs the same however
// large the index is, and gives it to Scan, which opens a view for each few items.
//
// # Feeds
//
// A controller learns what has changed from a Feed. Changes pile up in its Delta
// as marks on jobs, slots and nodes, so a slow controller holds up no one, and
// its work follows the size of the change and not that of the cluster.
//
// # Changes
//
// A Change is a diff of one job. Its methods are the rules of a job's life
// (lifecycle.go) and of its runs (launch.go). It commits whole, and only if the
// records that it was built from are unchanged.
//
// The writers of one job, of one node or of the cluster's history queue for a
// key lock, and hold it until the mirror shows their write. So each builds on the
// write before it, and few have to try again. A write comes in one of four ways:
//
//	update.go    It is built from the state with its keys locked, and committed alone.
//	request.go   It is built likewise, and its answer is stored for a retry.
//	batch.go     It is committed with others of its type that wait for the same key.
//	prepared.go  It was built beforehand, as a plan is, and fails if it has gone stale.
//
// # Goroutines and locks
//
// The package starts no goroutine. Its caller runs Mirror.Run on every member,
// and on the leader also the compactor and Store.AwaitSuccessor.
//
// A lock may be taken only while holding those above it in this list:
//
//	key locks       These order the writers (lock.go). A writer asks for all of its keys in one step.
//	                The one on the cluster's history also guards the request log.
//	compactor.mu    It is held during a compaction.
//	Mirror.mu       It guards the State and the feeds. It is never held during I/O, and views do not nest.
//	reservation.mu  It guards the key locks that a stale plan has left for the next.
//	lockTable.mu    It guards the queues of the key locks. A batch takes it inside a view.
//	withheld.mu     It guards the whole values of records that are being written in part.
//	index.cloning   It is held while a reader takes a snapshot.
package store
