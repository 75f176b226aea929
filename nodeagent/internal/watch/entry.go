package watch

import (
	"errors"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/pb"
)

// entry is a query that is in use, with its latest answer.
type entry struct {
	Query
	id        uint64                 // names the query on the stream
	interests map[*Interest]struct{} // those that hold it
	waiters   int                    // calls to Ask that wait for the first answer
	answered  chan struct{}          // closed by the first answer

	// Instances arrive as diffs, so they are kept apart from the rest of the answer.
	answer    *pb.Answer // nil until the first answer
	instances map[string]*pb.Instance
	assembled *pb.Answer // the two together, cached by read
}

// update takes in an answer from the leader. It notifies the interests only if
// something differs, which in the first answer from a new leader is seldom so.
func (e *entry) update(answer *pb.Answer) {
	first := e.answer == nil
	instancesChanged := e.updateInstances(answer)
	rest := &pb.Answer{Refusal: answer.Refusal, Services: answer.Services, Variables: answer.Variables, Namespaces: answer.Namespaces}
	changed := instancesChanged || !proto.Equal(rest, e.answer)
	e.answer = rest

	if first {
		close(e.answered)
	}
	if first || changed {
		e.assembled = nil
		for interest := range e.interests {
			loop.Notify(interest.changed)
		}
	}
}

// updateInstances applies an answer's instances, which are a diff or a whole list, and reports whether any changed.
func (e *entry) updateInstances(answer *pb.Answer) bool {
	previous := e.instances
	if !answer.Diff {
		e.instances = make(map[string]*pb.Instance, len(answer.Instances))
	}

	changed := len(answer.Gone) > 0
	for _, instance := range answer.Instances {
		changed = changed || !proto.Equal(instance, previous[instance.Id])
		e.instances[instance.Id] = instance
	}
	for _, id := range answer.Gone {
		delete(e.instances, id)
	}
	return changed || len(e.instances) != len(previous)
}

// read returns the whole answer, with its instances in the order of their ids, or the leader's refusal as an error.
func (e *entry) read() (*pb.Answer, error) {
	if e.answer.Refusal != "" {
		return nil, errors.New(e.answer.Refusal)
	}
	if e.assembled == nil {
		byID := func(a, b *pb.Instance) int { return strings.Compare(a.Id, b.Id) }
		e.assembled = &pb.Answer{
			Services:   e.answer.Services,
			Variables:  e.answer.Variables,
			Namespaces: e.answer.Namespaces,
			Instances:  slices.SortedFunc(maps.Values(e.instances), byID),
		}
	}
	return e.assembled, nil
}
