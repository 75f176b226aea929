package health

import (
	"cmp"
	"slices"
	"time"

	"muster/internal/health/problem"
	"muster/pb"
	"muster/store"
)

// Judge finds the problems in a state, as they are at a time.
type Judge struct {
	State *store.State
	Now   time.Time
}

// Same reports whether two problems of one job, or of the nodes and the cluster, are one that has lasted.
func Same(a, b *pb.Problem) bool { return a.Kind == b.Kind && a.Node == b.Node }

// finish gives problems their times and whole links, and sorts them. told are those that have been told of before.
func (j Judge) finish(problems, told []*pb.Problem) []*pb.Problem {
	for _, p := range problems {
		p.Since = cmp.Or(p.Since, pb.Time(j.Now))
		i := slices.IndexFunc(told, func(old *pb.Problem) bool { return Same(old, p) })
		if i >= 0 && told[i].Since.AsTime().Before(p.Since.AsTime()) {
			p.Since = told[i].Since
		}
		p.Link = j.ConsoleURL() + p.Link
	}
	problem.Sort(problems)
	return problems
}

// ConsoleURL returns what a page's path is to follow in a link. It is empty if the leader serves no console.
func (j Judge) ConsoleURL() string {
	leader := j.State.Node(j.State.Leader.GetNode())
	if leader == nil {
		return ""
	}
	return leader.Record.Info.GetHttpUrl()
}
