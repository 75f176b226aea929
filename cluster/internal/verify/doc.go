// Package verify compares a member's copy of the state with the other members' copies.
//
// Each member judges only itself. It compares when it starts, at intervals, and when
// the leader passes on that another member differs from it. To compare, it hashes its
// keys at one revision, and asks every other member for its hash at that revision.
//
//   - Once any other copy has matched its own, it is trusted, and may lead.
//   - If most copies match each other and not its own, it is damaged. It records that
//     on disk, and stops using the copy. The leader then has it filled afresh.
//   - If neither happens and raft elects it, it leads once waiting would only cost availability.
//
// etcd's own corruption check is left off, because its alarm stops all writes.
//
// Verifier.Run is the one goroutine that gives verdicts. Others read them through
// channels and an atomic pointer, so the package has no locks.
package verify
