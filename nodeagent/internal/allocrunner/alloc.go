package allocrunner

import (
	"cmp"
	"slices"
	"time"

	"muster/pb"
)

// Alloc is what the leader last said of an alloc. It never changes: an update is a new one.
type Alloc struct {
	*pb.Assignment
	// Job is the assigned version, and Group the alloc's group in it.
	Job   *pb.JobSpec
	Group *pb.Group
	// Stopping is set if the alloc was told to stop, or has left the assignment set.
	Stopping bool
	// Spent is set if the alloc came with a claim that this node did not make. That
	// claim is from before a restore of the cluster, and the work may have been done since.
	Spent bool
}

// ID returns the alloc's id.
func (a *Alloc) ID() string { return a.Alloc }

// LeaseLimit returns how long the alloc may run with no word from the leader, or zero if there is no limit.
func (a *Alloc) LeaseLimit() time.Duration {
	return a.Group.GetDisconnect().GetStopOnClientAfter().AsDuration()
}

// The job's current version may give a stop longer than the alloc's own does, so these three look at both.

func (a *Alloc) groupShutdownDelay() time.Duration {
	return cmp.Or(a.Grace.GetGroupShutdownDelay(), a.Group.ShutdownDelay).AsDuration()
}

func (a *Alloc) shutdownDelay(task string) time.Duration {
	return cmp.Or(a.Grace.GetShutdownDelays()[task], a.Group.Task(task).ShutdownDelay).AsDuration()
}

func (a *Alloc) killTimeout(task string) time.Duration {
	return cmp.Or(a.Grace.GetKillTimeouts()[task], a.Group.Task(task).KillTimeout).AsDuration()
}

// ClaimSettled reports whether the leader has committed an alloc's claim, or it needs none.
func ClaimSettled(a *pb.Assignment) bool { return a.Claimed || !a.Placed.Claim }

// ConflictsWith reports whether the alloc must not run beside another: it is that one's
// successor, fills the same slot, or holds one of the same ports or cores.
func (a *Alloc) ConflictsWith(other *Alloc) bool {
	mine, theirs := a.Placed, other.Placed
	// Jobs are compared by name, since one that was purged and submitted again has a new id.
	sameJob := a.Job.Name == other.Job.Name && a.Job.Namespace == other.Job.Namespace
	sameSlot := sameJob && mine.Run == theirs.Run && mine.Group == theirs.Group && mine.Index == theirs.Index
	sharesCore := slices.ContainsFunc(mine.Cores, func(core uint32) bool { return slices.Contains(theirs.Cores, core) })
	return sameSlot || sharesCore || mine.Previous == other.ID() || a.SharesPort(other)
}

// SharesPort reports whether two allocs hold a port of the same number.
func (a *Alloc) SharesPort(other *Alloc) bool {
	for _, port := range a.Placed.Ports {
		for _, taken := range other.Placed.Ports {
			if port == taken {
				return true
			}
		}
	}
	return false
}

func (a *Alloc) healthPolicy() pb.HealthPolicy { return a.Group.HealthPolicy(a.Placed, a.Version) }
