package control

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/caller"
	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

const (
	maxKeepVersions       = 1000
	maxKeepRuns           = 10_000
	minReplaceMemberAfter = 3 * time.Second
)

func (s *Server) GetCluster(ctx context.Context, _ *pb.GetClusterRequest) (*pb.ClusterStatus, error) {
	c, err := read(ctx, s, func(state *store.State) (*pb.ClusterStatus, error) {
		c := &pb.ClusterStatus{Id: state.Cluster.Id, Leader: state.Leader.GetNode(), RestoredAt: state.Cluster.RestoredAt, Settings: state.AllSettings()}
		var orphans, silent []string
		for _, n := range state.Nodes() {
			switch n.Record.Role {
			case pb.NodeRecord_standby:
				c.Standbys++
			case pb.NodeRecord_worker:
				c.Workers++
			}
			if !n.Ready() {
				silent = append(silent, n.Name)
			}
			for _, o := range n.Record.Orphans {
				orphans = append(orphans, fmt.Sprintf("%.8s of %s on %s", o.Alloc, o.Job, n.Name))
			}
		}
		if len(silent) > 0 {
			c.Warnings = append(c.Warnings, &pb.Warning{
				Problem: fmt.Sprintf("%s out of touch: %s", textfmt.Count(len(silent), "node"), textfmt.Some(silent, 5)),
				Cure:    "start each, or if it is gone for good, run `muster node remove NODE`",
			})
		}
		if len(orphans) > 0 {
			c.Warnings = append(c.Warnings, &pb.Warning{
				Problem: fmt.Sprintf("%s from before the restore, which no job knows: %s", textfmt.Count(len(orphans), "orphan"), textfmt.Some(orphans, 5)),
				Cure:    "submit their jobs again, and end each with `muster alloc stop ALLOC`; `muster node status NODE` lists them all",
			})
		}
		c.Warnings = append(c.Warnings, clockWarnings(s.Dispatcher.WrongClocks(), c.Leader, len(state.Nodes())-len(silent))...)
		return c, nil
	})
	if err == nil {
		s.Members.Describe(c)
	}
	return c, err
}

// clockWarnings takes how far ahead of the leader's each wrong clock is, and how many nodes are in touch.
func clockWarnings(wrong map[string]time.Duration, leader string, nodes int) []*pb.Warning {
	if len(wrong) == 0 {
		return nil
	}
	var clocks []string
	for _, node := range slices.Sorted(maps.Keys(wrong)) {
		direction := "ahead"
		if wrong[node] < 0 {
			direction = "behind"
		}
		clocks = append(clocks, fmt.Sprintf("node %s is %s %s", node, textfmt.Roughly(wrong[node].Abs()), direction))
	}
	w := &pb.Warning{
		Problem: fmt.Sprintf("clocks differ from that of the leader, %s: %s", leader, textfmt.Some(clocks, 5)),
		Cure:    "keep the clocks in step, with NTP; schedules, deadlines and certificates follow them",
	}
	if 2*len(wrong) > nodes {
		w.Cure = fmt.Sprintf("most nodes differ, so look first at the clock of %s; schedules, deadlines and certificates follow it", leader)
	}
	return []*pb.Warning{w}
}

func (s *Server) UpdateSettings(ctx context.Context, changed *pb.Settings) (settings *pb.Settings, err error) {
	switch {
	case changed.KeepVersions > maxKeepVersions:
		return nil, status.Errorf(codes.InvalidArgument, "keep_versions can be at most %d", maxKeepVersions)
	case changed.KeepRuns > maxKeepRuns:
		return nil, status.Errorf(codes.InvalidArgument, "keep_runs can be at most %d", maxKeepRuns)
	case changed.ReplaceMemberAfter != nil && changed.ReplaceMemberAfter.AsDuration() < minReplaceMemberAfter:
		return nil, status.Errorf(codes.InvalidArgument, "replace_member_after must be at least %s", minReplaceMemberAfter)
	}
	err = s.Store.UpdateSettings(ctx, actOf(ctx), changed)
	s.Store.View(func(state *store.State) { settings = state.AllSettings() })
	return settings, Status(err)
}

func (s *Server) Backup(_ *pb.BackupRequest, stream pb.Control_BackupServer) error {
	ctx, keys := stream.Context(), proto.CloneOf(s.Credentials)
	keys.Certificate = nil
	err := s.Store.Log(actOf(ctx), "backed up")
	if err == nil {
		err = stream.Send(&pb.BackupChunk{Credentials: keys, Members: s.Members.Addresses()})
	}
	if err == nil {
		err = s.Store.Export(ctx, func(entries []*pb.Entry) error { return stream.Send(&pb.BackupChunk{Entries: entries}) })
	}
	return Status(err)
}

// stopOrphan is StopAlloc for what no job knows. With no such orphan either, it returns missing.
func (s *Server) stopOrphan(ctx context.Context, id string, missing error) (*pb.JobChange, error) {
	who := caller.Of(ctx)
	var node string
	var found *pb.Orphan
	var ids []string
	s.Store.View(func(state *store.State) {
		for _, n := range state.Nodes() {
			for _, o := range n.Record.Orphans {
				if id != "" && strings.HasPrefix(o.Alloc, strings.ToLower(id)) && who.Reaches(o.Namespace) {
					node, found, ids = n.Name, o, append(ids, o.Alloc)
				}
			}
		}
	})
	if len(ids) == 0 {
		return nil, missing
	} else if len(ids) > 1 {
		return nil, ambiguous(id, ids)
	}
	err := s.Store.EditNode(ctx, time.Now(), node, func(record *pb.NodeRecord) (string, error) {
		for _, o := range record.Orphans {
			o.Stop = o.Stop || o.Alloc == found.Alloc
		}
		return fmt.Sprintf("orphan %.8s of %s stopped by %s", found.Alloc, found.Job, who.User), nil
	})
	return &pb.JobChange{Job: &pb.JobRef{Namespace: found.Namespace, Name: found.Job}, Receipt: &pb.Receipt{Effect: pb.Receipt_alloc_stopped}}, Status(err)
}
