// Package placement decides which node an alloc goes to, and which ports and
// cores it gets there. It knows nothing of why the alloc is wanted. It has no
// clock and no I/O, and takes its random source from the caller.
//
// # Placing an alloc
//
// A [Request] says what one alloc of a group needs. A [Ledger] is the cluster
// as one plan leaves it: the stored state, with the plan's own stops and
// placements laid over it. The caller gets a [Spot] from a [Picker], or from
// [Ledger.SpotOn] if the node is given, and takes it with [Ledger.Reserve].
//
// A node is tested in these steps. The first that fails is its obstacle, which
// is what [Ledger.Explain] reports.
//
//  1. It suits the group: it is in one of the job's datacenters, meets the
//     group's requirements, such as drivers and volumes, and passes its
//     constraints.
//  2. It is open for work: connected, not drained, not cordoned, and not short
//     of disk.
//  3. One more copy there breaks no distinct_hosts or distinct_property
//     constraint, and exceeds no quota of the namespace.
//  4. It has the memory, cores, CPU, disk and ports free. Only this step can be
//     passed by evicting allocs of a lower priority.
//
// The nodes that pass are ordered by their rank.
//
// # Waiting for room
//
// A [Threshold] sums up what many waiting requests lack on one node, so that
// the caller need not test each of them whenever some room comes free.
//
// # Ownership
//
// The package has no goroutines and no locks. It reads the store's state and
// never changes it, and the caller must hold that state still for as long as it
// uses a Ledger or a Picker. Those belong to one goroutine, and last for one
// plan. A Request and a Threshold may be kept from one plan to the next.
//
// # Files
//
//	request.go      what an alloc needs
//	requirement.go  the list of things that a node must offer
//	obstacle.go     the test of one node
//	ledger.go       what a plan has taken and given back
//	evict.go        which allocs must stop to make room
//	quota.go        what a namespace may reserve
//	usage.go        arithmetic on amounts of resources
//	rank.go         which of two nodes is better
//	picker.go       the best node, for many allocs in a row
//	allocator.go    numbered resources, for ports.go and cores.go
//	threshold.go    when waiting requests are worth testing again
//	explain.go      why no node will do, in words
package placement
