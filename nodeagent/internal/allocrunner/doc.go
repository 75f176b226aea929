// Package allocrunner takes one alloc from its assignment to its end.
//
// # The life of an alloc
//
// The agent makes a [Runner] with [New], or with [Restore] for an alloc that an
// earlier agent had, and calls [Runner.Run], which goes through these stages:
//
//  1. Restore. If there was an earlier agent, the hooks read what it left, and each
//     task's driver is asked for the task's process.
//  2. Supervise. Tasks start when the gate is open and their lifecycle order allows.
//     They restart by their policy, and stop when they are no longer wanted. Each
//     change of status is put on disk, and then reported. A first attempt that has no
//     verdict on its health is only reported, since the driver's record says as much.
//     What checks find is reported at once and saved meanwhile, so a stalled disk holds no check up.
//  3. Release. Once all tasks have ended, the hooks free what another alloc may
//     need. Only then is the alloc's end reported.
//  4. Destroy. The hooks remove what need not stay with the logs, such as secrets.
//
// If the agent shuts down, Run returns at whatever stage it is in, and the tasks go on. If the
// host does, the tasks are stopped first, and the alloc waits for the next agent (shutdown.go).
//
// An attempt starts once. The runner numbers a task's attempts, and the driver records
// a number before it starts the process, and never starts that number again. So a
// runner that is unsure what an earlier agent did can simply ask.
//
// # The parts
//
//	taskGroup       the tasks together: their lifecycle order, and whether the alloc has failed
//	taskRunner      one task's attempts, stops and restarts
//	hookList        the ordered steps that prepare a task and clean up after an alloc
//	startGate       whether tasks may start: room, the due time, the claim and the lease
//	portWatch       ports that other programs hold, for which the alloc is declined
//	healthTracker   the verdict that a deployment waits for
//	checkRunner     one check, which follows its own task
//	serviceSet      the services that the alloc offers, and their withdrawal
//	restartRequests restarts for changed inputs, which wait for the leader's grant
//	reporter        the status, its record on disk, and the pace of reports
//
// To give allocs a new kind of resource, write a hook and add it to newHookList.
//
// # Goroutines and locks
//
// The goroutine of Run is the loop. It owns all of the state above, so none of that has
// a lock. On each pass it moves every task a step and works out the status. It then
// sleeps until an event comes, the alloc is updated, or the earliest deadline is due.
//
// The loop waits for nothing but the local disk. Whatever may take long runs in a helper
// goroutine: an attempt from its hooks to its exit, a stop, a check, the watch on a task's
// templates. A helper works on a taskSnapshot, and posts its result to the loop as a
// function. Run waits for all helpers before it returns.
//
// Other goroutines reach a runner through its exported methods, which use two atomics
// (the latest Alloc, and whether the lease has expired) or run on the loop. There is a
// mutex for each hook, so that tasks which start together prepare the alloc once, one for each
// check's listenerGuard, and one for the node's declineHistory.
package allocrunner
