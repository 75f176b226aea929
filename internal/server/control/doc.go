// Package control is the Control and Console services as the leader serves
// them. It resolves names, turns requests into changes to the store, and turns
// the state into answers. Its exported methods are the calls that pb documents.
//
// # Reads
//
// A read first confirms the leadership with a quorum, and then looks at the
// store's mirror. Every write waits while a view of the mirror is open, so a
// view does a bounded amount of work. A list takes a snapshot of an ordered index
// in one view, and store.Scan then visits the items a few at a time. Sorting, and
// the wording of suggestions (see lazyError), happen outside any view.
//
// So the items of a list and their order are as of one revision, and each item is
// shown as it is when it is visited. The status of a job or a node is all of one
// revision, unless it shows more than store.ScanBatch allocs.
//
// # Writes
//
// A write is built inside a view, by one of the store's rules, and may be built
// more than once. A commit proves the leadership. A request that turns out to
// write nothing confirms it as a read does.
//
// # Goroutines and locks
//
// Only ReadLogs starts goroutines, and it waits for them. Console.mu guards the
// sign-in codes. The two locks of a logReader are described there.
package control
