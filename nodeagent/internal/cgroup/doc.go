// Package cgroup gives each task a control group, version 1 or 2, which holds every
// process that it starts, limits its memory and its processes, and weighs its use of the CPU.
//
// It writes the few files that it needs itself. The libraries for this add a
// process to a group only after it has started, when it may have forked already.
//
// # Where the groups are
//
// A node's groups are the children of one [Root]. Version 1 has a hierarchy for each
// controller, and in each the root is a child of this process's own group.
//
// In version 2 each part of the tree has one manager, and a group whose children have
// controllers may hold no process. So the root is made in a subtree that has been delegated,
// and the processes at the top of that subtree are moved to a leaf beside it. The subtree is
//
//   - a scope of the node's own, if the user may ask systemd for one. No restart of the agent's unit touches it.
//   - for a user other than root, the highest group above this process that the user
//     may write to, as in a unit with User= and Delegate=yes.
//   - otherwise the group of process 1, which is a container's, or the whole tree on a host without systemd.
//
// Most versions of systemd start a service in the top group of its subtree, which fails while
// that has controllers. [Root.Release] and [Root.Reclaim] are for that case.
package cgroup
