package dispatcher

import (
	"slices"
	"strings"

	"muster/internal/discovery"
	"muster/pb"
	"muster/store"
)

// answerVariables answers a node's query for one variable, or for a list of
// them. It is the only way by which a secret leaves for a node, and it checks
// again for each answer that the node runs an alloc which may read it, or pulls for one.
func (d *Dispatcher) answerVariables(state *store.State, node string, query discovery.Query) *pb.Answer {
	job, ok := readerOn(state, node, query.Alloc)
	if !ok {
		return &pb.Answer{Refusal: "the leader sends no variables for an alloc that it does not have as live on this node"}
	}
	if query.Kind == pb.Query_variables {
		return &pb.Answer{Variables: listVariables(state, query.Name, job)}
	}

	// A variable that the job may not read looks like one that does not exist.
	v := state.Variable(store.VariableKey{Namespace: query.Namespace, Path: query.Name})
	if v == nil || !v.ReadableBy(job) {
		return &pb.Answer{}
	}
	items, err := d.secretKeys().Open(v.Key.String(), v.Sealed)
	if err != nil {
		return &pb.Answer{Refusal: err.Error()}
	}
	return &pb.Answer{Variables: []*pb.OpenVariable{{Path: v.Key.Path, Items: items, Time: v.Time}}}
}

// readerOn returns the job for which a node reads variables, given the id of one of its live allocs
// or of its pulls. A pull needs them for the password of a registry.
func readerOn(state *store.State, node, id string) (store.JobKey, bool) {
	if pull := state.PullsOn(node)[id]; pull != nil {
		return pull.Job, true
	}
	a := state.Alloc(id)
	if a == nil || a.Placed.Node != node || a.Ended() {
		return store.JobKey{}, false
	}
	return a.Job.Key, true
}

// listVariables returns the variables under a prefix that a job may read, in
// order of path and without their items.
func listVariables(state *store.State, prefix string, reader store.JobKey) []*pb.OpenVariable {
	var list []*pb.OpenVariable
	for v := range state.Variables() {
		if strings.HasPrefix(v.Key.Path, prefix) && v.ReadableBy(reader) {
			list = append(list, &pb.OpenVariable{Path: v.Key.Path, Time: v.Time})
		}
	}
	slices.SortFunc(list, func(a, b *pb.OpenVariable) int { return strings.Compare(a.Path, b.Path) })
	return list
}
