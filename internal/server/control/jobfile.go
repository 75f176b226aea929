package control

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/auth/caller"
	"muster/internal/job"
	"muster/internal/job/hcl"
	"muster/internal/job/redact"
	"muster/pb"
	"muster/store"
)

// This file gives out a job's text, with its secrets or without.

// rereadInterval is how long one person's reads of one version count as a single one, as when a page keeps it on show.
const rereadInterval = 10 * time.Minute

func (s *Server) GetVersion(ctx context.Context, req *pb.GetVersionRequest) (*pb.GetVersionResponse, error) {
	var key store.JobKey
	var all []*pb.Version
	v, err := readJob(ctx, s, req.Job, func(_ *store.State, job *store.Job) (*pb.Version, error) {
		key, all = job.Key, versionsOf(job)
		if req.Version == "" {
			return job.Current(), nil
		}
		return job.FindVersion(req.Version)
	})
	if err != nil {
		return nil, err
	}

	if secrets := redact.Of(all...); secrets != nil {
		if req.HideSecrets || caller.Of(ctx).Viewer {
			return withoutSecrets(v, secrets), nil
		}
		if err := s.auditVersionRead(ctx, key, v); err != nil {
			return nil, Status(err)
		}
	}
	file, err := hcl.Standalone(v)
	return &pb.GetVersionResponse{Version: v, File: file}, Status(err)
}

// versionsOf returns all of a job's versions. What is a secret in one of them is hidden in each.
func versionsOf(j *store.Job) []*pb.Version { return slices.Collect(maps.Values(j.Versions)) }

// withoutSecrets writes the file anew, since the submitted one can spell a secret in any number of ways.
func withoutSecrets(v *pb.Version, secrets *redact.Secrets) *pb.GetVersionResponse {
	shown := proto.CloneOf(v)
	shown.Source = nil
	shown.Spec = redact.Copy(secrets, v.Spec)
	comments := hcl.Comments{"": {hcl.HiddenNotice}}
	return &pb.GetVersionResponse{Version: shown, File: hcl.Write(job.DraftOf(shown.Spec), comments).Text, SecretsHidden: true}
}

func (s *Server) auditVersionRead(ctx context.Context, key store.JobKey, v *pb.Version) error {
	act := store.Act{
		Attribution: byCaller(ctx),
		Class:       store.AuditReads,
		Kind:        pb.Event_job,
		Message:     fmt.Sprintf("version %d read, with its secrets", v.Version),
	}
	var known bool
	s.Store.View(func(state *store.State) {
		known = state.HasAudited(store.JobSubject(key), act, act.Time.Add(-rereadInterval))
	})
	if known {
		return nil
	}
	return s.Store.Audit(ctx, store.JobSubject(key), act)
}
