package dispatcher

import (
	"maps"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/store"
)

// chunkBytes is the size past which an update is continued in another message.
const chunkBytes = 64 << 10

// sentSet is the assignment set as a session has sent it to its node. Each
// update is the difference between that and the allocs that the node should
// hold, whatever caused it.
type sentSet struct {
	lastNumber uint64 // of the last chunk sent; zero before the first
	cursor     uint64 // how far State.ChangedOn has been read for this node
	allocs     map[string]sentAlloc
	versions   map[versionID]int // the versions that the node has, with how many of the allocs need each
}

// sentAlloc is the part of an assignment that can change. Its fields are as in pb.Assignment.
type sentAlloc struct {
	version        versionID
	stop           bool
	claimed        bool
	undecided      bool
	restartGranted uint32
}

// versionID names a version of a job. It uses the job's id, because a name can
// come to mean another job.
type versionID struct {
	jobID  string
	number uint32
}

// advance brings the set up to state, and returns the chunks that do the same
// for the node. It returns none if the node lacks nothing, but the first call
// returns the full set even if that is empty. forget lists allocs whose files
// the node may delete.
func (s *sentSet) advance(state *store.State, node string, forget []string) []*pb.SetUpdate {
	var update updateBuilder
	if s.lastNumber == 0 {
		s.allocs = map[string]sentAlloc{}
		s.versions = map[versionID]int{}
		update.chunkFor(0)
	}

	changed, cursor := state.ChangedOn(node, s.cursor)
	s.cursor = cursor
	for a := range changed {
		s.put(&update, state, a)
	}
	s.removeEnded(&update, state.AssignedTo(node))
	// The agent drops the same versions, without being told.
	maps.DeleteFunc(s.versions, func(_ versionID, users int) bool { return users == 0 })

	if n := state.Node(node); n != nil {
		for _, orphan := range n.Record.Orphans {
			if orphan.Stop { // This is repeated until the node no longer lists the orphan.
				chunk := update.chunkFor(len(orphan.Alloc))
				chunk.Dismiss = append(chunk.Dismiss, orphan.Alloc)
			}
		}
	}
	for _, id := range forget {
		chunk := update.chunkFor(len(id))
		chunk.Forget = append(chunk.Forget, id)
	}

	stamp := &pb.SetStamp{Cluster: state.Cluster.GetId(), Epoch: state.Cluster.GetEpoch(), Revision: state.Revision}
	for i, chunk := range update.chunks {
		s.lastNumber++
		chunk.Number = s.lastNumber
		chunk.More = i < len(update.chunks)-1
		chunk.Stamp = stamp
	}
	return update.chunks
}

// put adds an alloc's assignment to the update, unless the node has it as it
// is. Its version goes first if the node lacks that.
func (s *sentSet) put(update *updateBuilder, state *store.State, a *store.Alloc) {
	current := sentAlloc{
		version:        versionID{jobID: a.Placed.JobId, number: a.Version()},
		stop:           !a.Wanted(),
		claimed:        a.Claimed(),
		undecided:      a.Wanted() && a.State() == pb.Alloc_unknown,
		restartGranted: a.Intent.GetRestartGranted(),
	}
	if previous, sent := s.allocs[a.ID]; sent {
		if previous == current {
			return
		}
		s.versions[previous.version]--
	}

	if _, sent := s.versions[current.version]; !sent {
		version := &pb.AssignedVersion{
			JobId:   current.version.jobID,
			Version: current.version.number,
			Spec:    a.Job.Versions[current.version.number].GetSpec(),
		}
		chunk := update.chunkFor(proto.Size(version))
		chunk.Versions = append(chunk.Versions, version)
	}
	s.allocs[a.ID] = current
	s.versions[current.version]++

	assignment := newAssignment(state, a, current)
	chunk := update.chunkFor(proto.Size(assignment))
	chunk.Put = append(chunk.Put, assignment)
}

// removeEnded takes out the allocs that are no longer live on the node.
func (s *sentSet) removeEnded(update *updateBuilder, live map[string]*store.Alloc) {
	if len(s.allocs) <= len(live) {
		return // Every live alloc has been put, so the set holds no others.
	}
	for id, sent := range s.allocs {
		if live[id] != nil {
			continue
		}
		delete(s.allocs, id)
		s.versions[sent.version]--
		chunk := update.chunkFor(len(id))
		chunk.Remove = append(chunk.Remove, id)
	}
}

func newAssignment(state *store.State, a *store.Alloc, sent sentAlloc) *pb.Assignment {
	assignment := &pb.Assignment{
		Alloc:          a.ID,
		Placed:         a.Placed,
		Version:        sent.version.number,
		Stop:           sent.stop,
		Claimed:        sent.claimed,
		Undecided:      sent.undecided,
		RestartGranted: sent.restartGranted,
	}
	if sent.stop {
		assignment.Grace = stopGrace(a)
		return assignment
	}
	if run := state.Run(a.Placed.Run); run != nil {
		assignment.Run = &pb.RunInput{
			Due:       run.Due,
			Meta:      run.Meta,
			Payload:   run.Payload,
			Sealed:    run.Sealed,
			NotBefore: run.NotBefore,
		}
	}
	return assignment
}

// updateBuilder splits one update into chunks of about chunkBytes.
type updateBuilder struct {
	chunks   []*pb.SetUpdate
	lastSize int // the bytes in the last chunk
}

// chunkFor returns the chunk to which to add an item of that many bytes. An
// item that is larger than chunkBytes gets a chunk of its own.
func (b *updateBuilder) chunkFor(size int) *pb.SetUpdate {
	full := b.lastSize > 0 && b.lastSize+size > chunkBytes
	if len(b.chunks) == 0 || full {
		b.chunks = append(b.chunks, &pb.SetUpdate{})
		b.lastSize = 0
	}
	b.lastSize += size
	return b.chunks[len(b.chunks)-1]
}
