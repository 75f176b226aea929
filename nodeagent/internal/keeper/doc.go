// Package keeper is the process that is the parent of all of a node's process
// tasks, together with the agent's client for it. The keeper starts tasks,
// copies their output to log files and records their exits. What to start, stop
// or restart is for the agent to decide.
//
// Either process can be killed without harm to a task. The keeper writes its
// records to disk before it acts on them, and a new keeper adopts the tasks
// that the last one left.
//
// # Protocol
//
// The agent calls the Keeper service of pb/keeper.proto over the unix socket
// keeper.sock in the data directory. [Connect] starts a keeper if none is
// listening, and holds an Attach stream open. When that stream breaks, the
// client starts another keeper. A keeper exits once it has neither an attached
// agent nor a running task. An ephemeral keeper also stops its tasks as soon as
// its agent is gone.
//
// Every call is idempotent, and the client repeats a call whose keeper dies
// under it. A task is named by its alloc and its name, and the keeper knows only
// its latest attempt. Start begins an attempt only if its number is higher than
// the last one's and the last one has ended; otherwise it returns the record
// that is there. Stop names the attempt too, so a late repeat cannot hit the
// next one.
//
// The keeper stops a task by itself in one other case. A task with a disconnect lease (pb.Tether) is
// stopped when the node has been out of touch with the leader for too long,
// which the keeper learns from the agent (see lease.go). For a container,
// the agent sends a Start with a guard pid: the keeper then starts nothing, and
// only enforces the lease on that process.
//
// The keeper also writes down what a service says while no agent may be there to
// hear it (see transcribe.go), which is how the Docker driver learns who ended a
// container. It stays for such a transcription as it does for a task.
//
// # Records
//
// keeper.db holds one pb.Process for each task, and its file lock keeps a second
// keeper out. A record is written
//
//   - before the fork, with the attempt, the boot id, the cgroup and the FIFOs, so
//     that no attempt starts twice and a successor knows where to look;
//   - after the fork and before Start returns, with the pid and its start time. In a burst
//     this waits up to a second for the other forks, and is left out if the task ends first;
//   - after the task's whole process tree is gone and its output is copied, and
//     before Wait returns, with the exit.
//
// Forget deletes it. A request to stop is held in memory only, which is why
// Stop blocks until the exit: if the keeper dies first, the call is repeated.
//
// # Adoption
//
// A new keeper adopts every record that has no exit. It checks the boot id and
// the process's start time, so that it never takes a reused pid for the task. If
// the record has no pid yet, it looks for the task in its cgroup, or by a tag in
// its environment. Output has waited in the task's FIFOs meanwhile. The new
// keeper is not the parent of what it adopts, so it sees the exit through a
// pidfd but cannot learn the exit code, and records the exit as unseen.
//
// # Upgrades
//
// A running keeper may be of another build than the agent, and would ignore the
// fields of a request that it does not know. So [Connect] first calls Upgrade,
// and a keeper of another build replaces itself with the agent's executable by
// exec. It then adopts its own tasks as above, but is still their parent, so no
// exit code is lost. This works in both directions, provided that builds agree
// on the keeper's command line, the service, the records, the names of the files
// and cgroups, and the format of the lease.
//
// # Goroutines
//
// [Run] waits until the keeper is idle, while gRPC serves each call on a
// goroutine of its own. Each attempt has one goroutine, process.run, which owns
// it from its start or adoption to its recorded exit. That goroutine starts, and
// waits for, one that records the pid, one that blocks on the pidfd, one that
// waits for the OOM killer, and one for each output stream. In the
// agent, a Client has one goroutine that keeps it attached, and one for each
// keeper that it has started, which reaps that keeper.
//
// # Locks
//
// keeper.mu guards the table of tasks, the spare FIFOs and the counts that
// decide when to exit. It is never held across a fork or a write of a record.
//
// keeper.handover orders the release of the cgroups, when an agent goes, with their
// return when the next one attaches. It is taken before keeper.mu.
//
// keeper.unrecorded is held for reading while an exit status or some output has
// been taken from the kernel and is not yet on disk. Upgrade takes it for
// writing, so that the exec loses neither. Readers nest, and take keeper.mu
// inside it, so the writer must use TryLock: a waiting Lock would deadlock them.
package keeper
