package control

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/job"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// This file holds the calls that change a job which exists, without a new file.

var errNoDataToAbandon = status.Error(codes.InvalidArgument, "abandon_data has no meaning in this call")

func (s *Server) StartJob(ctx context.Context, req *pb.JobRequest) (*pb.JobChange, error) {
	return s.changeJobAbandoning(ctx, req.Job, req.RequestId, req.AbandonData, (*store.Change).Start)
}

func (s *Server) RestartJob(ctx context.Context, req *pb.JobRequest) (*pb.JobChange, error) {
	return s.changeJobKeepingData(ctx, req, (*store.Change).Restart)
}

func (s *Server) PromoteJob(ctx context.Context, req *pb.JobRequest) (*pb.JobChange, error) {
	return s.changeJobKeepingData(ctx, req, (*store.Change).Promote)
}

func (s *Server) PauseJob(ctx context.Context, req *pb.JobRequest) (*pb.JobChange, error) {
	return s.changeJobKeepingData(ctx, req, func(c *store.Change) (pb.Receipt_Effect, error) { return c.Pause(true) })
}

func (s *Server) ResumeJob(ctx context.Context, req *pb.JobRequest) (*pb.JobChange, error) {
	return s.changeJobKeepingData(ctx, req, func(c *store.Change) (pb.Receipt_Effect, error) { return c.Pause(false) })
}

func (s *Server) ScaleJob(ctx context.Context, req *pb.ScaleJobRequest) (*pb.JobChange, error) {
	if req.Count == nil {
		return nil, status.Error(codes.InvalidArgument, "give a count")
	}
	if *req.Count > job.MaxCount {
		return nil, status.Errorf(codes.InvalidArgument, "a count can be at most %d", job.MaxCount)
	}
	return s.changeJob(ctx, req.Job, req.RequestId, func(c *store.Change) (pb.Receipt_Effect, error) {
		return c.Scale(req.Group, *req.Count)
	})
}

func (s *Server) RevertJob(ctx context.Context, req *pb.RevertJobRequest) (*pb.JobChange, error) {
	return s.changeJobAbandoning(ctx, req.Job, req.RequestId, req.AbandonData, func(c *store.Change) (pb.Receipt_Effect, error) {
		return revert(c, req.Version)
	})
}

// revert takes a version's number or its tag.
func revert(c *store.Change, version string) (pb.Receipt_Effect, error) {
	to, err := c.State().Job(c.Key).FindVersion(version)
	if err != nil {
		return pb.Receipt_no_effect, err
	}
	return c.Revert(to)
}

func (s *Server) TagVersion(ctx context.Context, req *pb.TagVersionRequest) (*pb.JobChange, error) {
	if req.Stable == (req.Tag != "") {
		return nil, status.Error(codes.InvalidArgument, "give either a tag or stable")
	}
	if err := job.CheckName(req.Tag); err != nil && !req.Stable {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	return s.changeJob(ctx, req.Job, req.RequestId, func(c *store.Change) (pb.Receipt_Effect, error) {
		v, err := c.State().Job(c.Key).FindVersion(req.Version)
		switch {
		case err != nil:
			return pb.Receipt_no_effect, err
		case req.Stable:
			return c.MarkStable(v.Version, !req.Remove), nil
		case req.Remove:
			return c.Untag(v.Version, req.Tag)
		default:
			return c.Tag(v.Version, req.Tag)
		}
	})
}

// changeJobKeepingData is changeJob for a call that has no use for abandon_data.
func (s *Server) changeJobKeepingData(ctx context.Context, req *pb.JobRequest, apply changeFunc) (*pb.JobChange, error) {
	if req.AbandonData {
		return nil, errNoDataToAbandon
	}
	return s.changeJob(ctx, req.Job, req.RequestId, apply)
}

// changeJobAbandoning is changeJob for a request that may give up the data of slots that could not run beside it.
func (s *Server) changeJobAbandoning(
	ctx context.Context, ref *pb.JobRef, request string, abandonData bool, apply changeFunc,
) (*pb.JobChange, error) {
	var warnings []string
	result, err := s.changeJob(ctx, ref, request, func(c *store.Change) (pb.Receipt_Effect, error) {
		effect, err := apply(c)
		if abandonData && err == nil {
			warnings = reconciler.AbandonData(c)
		}
		return effect, err
	})
	if err != nil {
		return nil, err
	}
	result.Warnings = warnings
	return result, nil
}
