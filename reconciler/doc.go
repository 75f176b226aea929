// Package reconciler decides what should run where. Its core, the [Planner], is
// pure: a state, a time and a random source go in, and a [Plan] comes out.
//
// # The loop
//
// [Run] lasts for one leadership. It waits until the store's watch reports a
// change or one of the planner's alarms is due, calls [Planner.Plan], commits
// the plan, and tells [Planner.Done] how that went. A commit returns when the
// mirror shows it, so each plan starts from the last one, and takes in all that
// has changed meanwhile. Nothing polls, and there is no debounce.
//
// The planner marks the jobs and slots that a change bears on, and puts those
// jobs in a work queue, by priority and then by age. A job that finds no room
// joins a wait list with the jobs that want the same shape of room, and costs
// nothing until room comes free that could help the first of them.
//
// # The index
//
// A slot is a place that a group wants filled. Its slotDiff says what it needs,
// and follows from the state and the time alone. It has two parts: the slot's
// state, such as empty, starting or outdated, and its pending updates. Those are
// the writes that need no room and that no policy slows down, such as stopping
// an alloc that is not wanted. All four types of job are diffed by the same code.
//
// A jobIndex holds one job's slots by their state, and is kept from plan to
// plan. Only the slots that were marked are diffed again, so one status report
// costs one diff, however large the job. Slots that have never had an alloc are
// only counted, and the runs of a long backlog are indexed as those ahead of
// them get under way. The index is a cache: it is built anew when the job
// changes, and a new Planner decides as an old one would.
//
// # A pass
//
// A pass turns one job's index into one [store.Change]. For a service or a
// system job it writes the pending updates and brings the deployment up to
// date. Then, group by group, it fills empty slots, moves allocs off drained
// nodes, takes the rollout a step further, and grants restarts for changed
// inputs. For a batch job it ends the runs that are over, writes the pending
// updates, launches the runs that are due, fills their slots, oldest run first,
// and deletes old ones.
//
// A pass does not apply its own writes to the index. Its commit comes back
// through the watch, which marks those slots and brings the next pass. Package
// placement chooses the nodes, against a ledger that the passes of one plan share.
//
// # The rules that guard a service
//
// What works is not given up for what has not been seen to work:
//
//   - The version guard (guard.go) decides which version a slot may be given.
//     Until a new version is proven it gets only a few slots, and the others run
//     the fallback, which is the last version that worked.
//   - The disruption budget (budget.go) limits how many slots may be unavailable
//     at once. Rollouts, migrations and restarts for changed inputs share it.
//   - A running alloc is not stopped for another until that one's node has pulled its images (pull.go).
//   - An alloc whose slot the job has dropped is retained (retain.go) while
//     nothing else serves.
//   - A group that must not run twice gets no new alloc while an old one may
//     still be running (disconnect.go), and a slot with data stays on its node (home.go).
//
// # The bounds of a plan
//
// A plan is one transaction of about keysPerPlan keys at most, of which one job
// may take keysPerJob. A job that needs more, or whose index takes long to
// build, goes to the back of the queue, so that a huge job holds up no small
// one. A plan that has gone stale fails whole, and is made again. If plans keep
// failing, the job at fault is found and planned by itself (commit.go).
//
// # Ownership and locks
//
// The package starts no goroutine and has no lock. The Planner, with its queue,
// wait lists, alarms and indexes, belongs to the goroutine that calls Run.
//
// The state belongs to the store's mirror, and is only read here. Plan is
// called inside [store.Feed.Take], which holds the mirror still. The indexes
// keep pointers into the state from one plan to the next, but follow them only
// inside Plan. A finished Plan is plain data, and is committed with no lock held.
//
// [Preview], [Explain], [Warnings] and the functions in data.go serve the API.
// They share nothing with the Planner, and may be called from any goroutine
// that holds the state still. A Preview takes several views, as a rollout takes several plans.
//
// # Files
//
//	The loop     loop.go, metrics.go
//	Which jobs   planner.go, observe.go, queue.go, alarms.go, waitlist.go, wakeup.go, commit.go
//	The index    jobindex.go, groupindex.go, runindex.go, slotstate.go, versions.go
//	One slot     diff.go, diff_service.go, diff_batch.go, reschedule.go,
//	             disconnect.go, reconnect.go, flapping.go
//	A pass       pass.go, place.go, home.go, events.go, waiting.go
//	Services     deployment.go, progress.go, rollout.go, guard.go, budget.go,
//	             drain.go, restart.go, retain.go, pull.go
//	Batch jobs   runs.go, runresult.go, runhistory.go, schedule.go, clock.go, after.go, overdue.go
//	For the API  preview.go, explain.go, data.go
//	Helpers      orderedset.go, times.go
package reconciler
