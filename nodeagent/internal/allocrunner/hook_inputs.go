package allocrunner

import (
	"context"
	"fmt"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/artifact"
	"muster/nodeagent/internal/taskenv"
	"muster/pb"
)

// payloadHook writes the payload of the alloc's run, for a task that asks for it.
// It does so before every attempt, so the file needs no fsync.
type payloadHook struct{ noHook }

func (payloadHook) prepareTask(_ context.Context, a *attempt) error {
	if a.spec.PayloadFile == "" {
		return nil
	}
	if err := a.dir.WriteLocal(a.spec.PayloadFile, a.alloc.Run.GetPayload()); err != nil {
		return fmt.Errorf("cannot write the payload: %w", err)
	}
	return nil
}

// The kinds of note on an artifact.
const (
	fetchedNote = "artifact" // it is in place, and on disk
	scratchNote = "scratch"  // the directory in which it is downloaded and unpacked
)

// artifactHook fetches each of a task's artifacts once in the life of the alloc.
type artifactHook struct{ noHook }

func (artifactHook) prepareTask(ctx context.Context, a *attempt) error {
	return a.fetchArtifacts(ctx, a.config.dir(a.alloc.ID()).Notes(a.spec.Name), a.setWaiting)
}

// fetchArtifacts fetches those of the task's artifacts that notes does not have.
func (s *taskSnapshot) fetchArtifacts(ctx context.Context, notes allocdir.Notes, waiting func(string)) error {
	if len(s.spec.Artifacts) == 0 {
		return nil
	}
	if err := notes.Create(); err != nil {
		return err
	}

	for i, spec := range s.spec.Artifacts {
		if notes.Has(fetchedNote, i) {
			continue
		}
		spec = taskenv.Resolve(s.env, spec)
		waiting("fetching " + artifact.DisplayName(spec.Source))
		if err := s.fetchArtifact(ctx, spec, notes, i); err != nil {
			return err
		}
	}
	return nil
}

func (s *taskSnapshot) fetchArtifact(ctx context.Context, spec *pb.Artifact, notes allocdir.Notes, index int) error {
	name := artifact.DisplayName(spec.Source)
	root, destination, err := s.dir.Open(spec.Destination)
	if err != nil {
		return fmt.Errorf("artifact %s: %w", name, err)
	}
	defer root.Close()

	req := artifact.Request{
		Spec:        spec,
		Root:        root,
		Destination: destination,
		Scratch:     notes.Path(scratchNote, index),
		Limits:      artifact.LimitsFor(root.Name()),
	}
	if uid, gid := s.owner(); spec.Chown && uid >= 0 {
		req.Owner = &artifact.Owner{UID: uid, GID: gid}
	}
	if err := artifact.Fetch(ctx, req); err != nil {
		return err
	}
	if err := s.dir.Sync(spec.Destination); err != nil {
		return fmt.Errorf("artifact %s: cannot put it on disk: %w", name, err)
	}
	return notes.Mark(fetchedNote, index)
}
