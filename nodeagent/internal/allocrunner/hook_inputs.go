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
	if len(a.spec.Artifacts) == 0 {
		return nil
	}
	notes := a.config.dir(a.alloc.ID()).Notes(a.spec.Name)
	if err := notes.Create(); err != nil {
		return err
	}

	for i, spec := range a.spec.Artifacts {
		if notes.Has(fetchedNote, i) {
			continue
		}
		if err := fetchArtifact(ctx, a, taskenv.Resolve(a.env, spec), notes, i); err != nil {
			return err
		}
	}
	return nil
}

func fetchArtifact(ctx context.Context, a *attempt, spec *pb.Artifact, notes allocdir.Notes, index int) error {
	name := artifact.DisplayName(spec.Source)
	a.setWaiting("fetching " + name)

	root, destination, err := a.dir.Open(spec.Destination)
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
	if uid, gid := a.owner(); spec.Chown && uid >= 0 {
		req.Owner = &artifact.Owner{UID: uid, GID: gid}
	}
	if err := artifact.Fetch(ctx, req); err != nil {
		return err
	}
	if err := a.dir.Sync(spec.Destination); err != nil {
		return fmt.Errorf("artifact %s: cannot put it on disk: %w", name, err)
	}
	return notes.Mark(fetchedNote, index)
}
