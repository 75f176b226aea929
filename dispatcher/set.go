package dispatcher

import (
	"maps"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/store"
)

// chunkBytes is the size past which an update is continued in another message.
const chunkBytes = 64 << 10

// sentSet is what a session has told its node. Each update is the difference
// between that and the allocs that the node should hold, whatever caused it.
type sentSet struct {
	number   uint64
	mark     uint64 // of the node's last change that it has seen
	allocs   map[string]sentAlloc
	versions map[versionID]int // how many of the allocs need each
}

// sentAlloc is the part of an assignment that can change.
type sentAlloc struct {
	versionID
	stop, claimed, undecided bool
	restartGranted           uint32
}

// versionID goes by the job's id, because a name can come to mean another job.
type versionID struct {
	job     string
	version uint32
}

// advance returns the chunks that bring the node up to state, or none if it is.
// The first call returns the full set, even if that is empty.
func (s *sentSet) advance(state *store.State, node string, forget []string) []*pb.SetUpdate {
	var c chunker
	if s.number == 0 {
		s.allocs, s.versions = map[string]sentAlloc{}, map[versionID]int{}
		c.room(0)
	}
	changed, mark := state.ChangedOn(node, s.mark)
	s.mark = mark
	for a := range changed {
		s.put(&c, state, a)
	}
	if live := state.LiveOn(node); len(s.allocs) > len(live) {
		for id, was := range s.allocs {
			if live[id] == nil {
				delete(s.allocs, id)
				s.versions[was.versionID]--
				u := c.room(len(id))
				u.Remove = append(u.Remove, id)
			}
		}
	}
	maps.DeleteFunc(s.versions, func(_ versionID, needed int) bool { return needed == 0 })
	if n := state.Node(node); n != nil {
		for _, o := range n.Record.Orphans {
			if o.Stop { // said again until the node no longer lists it
				u := c.room(len(o.Alloc))
				u.Dismiss = append(u.Dismiss, o.Alloc)
			}
		}
	}
	for _, id := range forget {
		u := c.room(len(id))
		u.Forget = append(u.Forget, id)
	}

	stamp := &pb.SetStamp{Cluster: state.Cluster.GetId(), Epoch: state.Cluster.GetEpoch(), Revision: state.Revision}
	for i, u := range c.chunks {
		s.number++
		u.Number, u.More, u.Stamp = s.number, i < len(c.chunks)-1, stamp
	}
	return c.chunks
}

func (s *sentSet) put(c *chunker, state *store.State, a *store.Alloc) {
	now := sentAlloc{
		versionID: versionID{a.Placed.JobId, a.Version()}, stop: !a.Wanted(), claimed: a.Claimed(),
		undecided: a.Wanted() && a.State() == pb.Alloc_unknown, restartGranted: a.Intent.GetRestartGranted(),
	}
	was, sent := s.allocs[a.ID]
	if sent && was == now {
		return
	} else if sent {
		s.versions[was.versionID]--
	}
	if _, has := s.versions[now.versionID]; !has {
		v := &pb.AssignedVersion{JobId: now.job, Version: now.version, Spec: a.Job.Versions[now.version].GetSpec()}
		u := c.room(proto.Size(v))
		u.Versions = append(u.Versions, v)
	}
	s.allocs[a.ID] = now
	s.versions[now.versionID]++
	assignment := &pb.Assignment{
		Alloc: a.ID, Placed: a.Placed, Version: now.version, Stop: now.stop, Claimed: now.claimed,
		Undecided: now.undecided, RestartGranted: now.restartGranted,
	}
	if now.stop {
		assignment.Grace = graceFor(a)
	}
	if run := state.Run(a.Placed.Run); run != nil && !now.stop {
		assignment.Run = &pb.RunInput{Due: run.Due, Meta: run.Meta, Payload: run.Payload, Sealed: run.Sealed, NotBefore: run.NotBefore}
	}
	u := c.room(proto.Size(assignment))
	u.Put = append(u.Put, assignment)
}

type chunker struct {
	chunks []*pb.SetUpdate
	size   int // of the last
}

// room returns the chunk to add that many bytes to.
func (c *chunker) room(size int) *pb.SetUpdate {
	if len(c.chunks) == 0 || c.size > 0 && c.size+size > chunkBytes {
		c.chunks, c.size = append(c.chunks, &pb.SetUpdate{}), 0
	}
	c.size += size
	return c.chunks[len(c.chunks)-1]
}
