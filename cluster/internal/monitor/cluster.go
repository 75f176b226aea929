package monitor

import (
	"maps"
	"slices"
	"time"

	"muster/internal/base/loop"
	"muster/internal/health"
	"muster/internal/health/problem"
	"muster/pb"
	"muster/store"
)

const (
	// maxTold bounds the problems of nodes and of the cluster that are told of at a time. Others are told of as these end.
	maxTold = 100
	// maxEvents bounds the events of one change.
	maxEvents = 10
)

// clusterWatch is what the monitor remembers of the nodes and the cluster.
type clusterWatch struct {
	// troubled names the nodes that have a problem, or are set to drain and so may get one while their record stays the same.
	troubled store.Set[string]
	next     time.Time
	pacer    pacer
}

// checkCluster tells what there is to tell of the nodes and the cluster, and returns when to look at them again.
func (m *monitor) checkCluster(changedNodes store.Set[string]) time.Time {
	w, now := &m.cluster, time.Now()
	if len(changedNodes) == 0 && now.Before(w.next) {
		return w.next
	}
	maps.Copy(w.troubled, changedNodes)

	current, told := m.clusterProblems(now)
	began, ended := without(current, told), without(told, current)
	began = began[:min(len(began), maxTold-len(told)+len(ended))]
	tell, due := w.pacer.turn(len(began)+len(ended) > 0, settleTime, now)
	w.next = earliest(due, now.Add(loop.UntilNextTick(clusterInterval)))
	if !tell {
		return w.next
	}

	var events []string
	for _, p := range began {
		events = append(events, "problem: "+problem.Line(p))
	}
	for _, p := range ended {
		events = append(events, "over: "+p.Summary)
	}
	remaining := slices.Concat(without(told, ended), began)
	body := &pb.Notification{Health: &pb.HealthChange{Recovered: len(current) == 0, Ended: ended}, Problems: began}
	if err := m.Store.TellClusterHealth(now, remaining, events[:min(len(events), maxEvents)], body); err != nil {
		w.next = m.failed(err)
	}
	return w.next
}

// clusterProblems returns the problems that need attention, and those that have been told of.
// Of very many, it returns all that have been told of and enough others.
func (m *monitor) clusterProblems(now time.Time) (current, told []*pb.Problem) {
	status := m.ClusterStatus()
	var nodes []*store.Node
	m.Store.View(func(state *store.State) {
		told = state.ToldProblems()
		current = health.Judge{State: state, Now: now}.Cluster(status)
		for name := range m.cluster.troubled {
			if n := state.Node(name); n != nil {
				nodes = append(nodes, n)
			} else {
				delete(m.cluster.troubled, name)
			}
		}
	})

	store.Scan(m.Store.Mirror, slices.Values(nodes), func(state *store.State, n *store.Node) bool {
		problems := health.Judge{State: state, Now: now}.Node(n)
		if len(problems) == 0 && n.Record.Drain == nil {
			delete(m.cluster.troubled, n.Name)
		}
		wasTold := slices.ContainsFunc(told, func(p *pb.Problem) bool { return p.Node == n.Name })
		if wasTold || len(current) < 2*maxTold {
			current = append(current, slices.DeleteFunc(problems, func(p *pb.Problem) bool { return !problem.NeedsAttention(p) })...)
		}
		return true
	})
	return current, told
}
