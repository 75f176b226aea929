package reconciler

import (
	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file compares a job's older versions, and their allocs, with the current one.

// groupVersion names a group in one version of its job.
type groupVersion struct {
	version uint32
	group   string
}

// versionDiff is how a version of a group differs from the current one.
type versionDiff struct {
	tasks  bool // The tasks must be replaced.
	checks bool // The health checks differ, which applies in place.
}

// requestFor returns the request of a group in a version. It always returns the same
// one for them, so the requests of one index can be compared as pointers.
func (ix *jobIndex) requestFor(version *pb.Version, group string) *placement.Request {
	key := groupVersion{version: version.Version, group: group}
	if ix.requests[key] == nil {
		ix.requests[key] = placement.NewRequest(ix.state, ix.job, version, group)
	}
	return ix.requests[key]
}

// anyRequest reports whether test holds for one of the requests that the job has had use for.
func (ix *jobIndex) anyRequest(test func(*placement.Request) bool) bool {
	for _, req := range ix.requests {
		if test(req) {
			return true
		}
	}
	return false
}

// hasDistinctConstraint reports whether where the job's allocs fit depends on where its others are.
func (ix *jobIndex) hasDistinctConstraint() bool {
	return ix.anyRequest((*placement.Request).HasDistinctConstraint)
}

func (ix *jobIndex) diffVersion(version uint32, group string) versionDiff {
	if version == ix.job.Record.Version {
		return versionDiff{}
	}

	key := groupVersion{version: version, group: group}
	diff, ok := ix.versionDiffs[key]
	if !ok {
		old := ix.job.Versions[version].GetSpec().Group(group)
		current := ix.job.Spec().Group(group)
		diff = versionDiff{tasks: specdiff.NeedsReplacement(old, current), checks: !old.SameChecks(current)}
		ix.versionDiffs[key] = diff
	}
	return diff
}

// tasksDiffer reports whether an alloc of that version must be replaced to run the current one.
func (ix *jobIndex) tasksDiffer(version uint32, group string) bool {
	return ix.diffVersion(version, group).tasks
}

// healthMayDiffer reports whether an alloc that was healthy on that version might not
// be on the current one.
func (ix *jobIndex) healthMayDiffer(version uint32, group string) bool {
	diff := ix.diffVersion(version, group)
	return diff.tasks || diff.checks
}

// isOldVersion reports whether it takes a rollout to bring an alloc of that version to
// the current one. Any other version is as good as the current one, and its allocs move at once.
//
// New checks apply in place, but may fail every alloc. So they are rolled out
// too if there is anything to lose, which is when the group has a fallback.
func (ix *jobIndex) isOldVersion(g *groupIndex, version uint32) bool {
	if g.fallbackVersion == nil {
		return ix.tasksDiffer(version, g.name())
	}
	return ix.healthMayDiffer(version, g.name())
}

// outdated reports whether the rollout has yet to make the alloc run as the job now says.
func (ix *jobIndex) outdated(g *groupIndex, a *store.Alloc) bool {
	return ix.mustReplace(g, a) || ix.isOldVersion(g, a.Version())
}

// mustReplace reports whether it takes a new alloc to run as the job now says.
func (ix *jobIndex) mustReplace(g *groupIndex, a *store.Alloc) bool {
	if ix.predatesRestart(a) || ix.tasksDiffer(a.Version(), a.Placed.Group) {
		return true
	}
	n := ix.state.Node(a.Placed.Node)
	if n == nil {
		return false
	}
	// A move in place would hand the node a version that it does not understand.
	cannotMove := g.request.AsksMoreOf(n, ix.job.Versions[a.Version()])
	isOffNetwork := !a.Placed.PrivateNetwork && g.request.Group.NeedsPrivateNetwork()
	return cannotMove || isOffNetwork || !g.request.Suits(n)
}

// superseded reports whether a later restart or version has outdated the alloc. Unlike outdated, it
// ignores the alloc's node.
func (ix *jobIndex) superseded(g *groupIndex, a *store.Alloc) bool {
	return ix.predatesRestart(a) || ix.isOldVersion(g, a.Version())
}

// predatesRestart reports whether the job has been restarted since the alloc was placed.
func (ix *jobIndex) predatesRestart(a *store.Alloc) bool {
	return a.Placed.Change < ix.job.Record.Restarted
}
