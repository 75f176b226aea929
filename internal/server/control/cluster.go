package control

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/internal/health"
	"muster/internal/job"
	"muster/pb"
	"muster/store"
)

// The bounds of the settings.
const (
	maxKeepVersions       = 1000
	maxKeepRuns           = 10_000
	minReplaceMemberAfter = 3 * time.Second
	minLogRetention       = time.Second
	maxNotifyURL          = 2048
)

func (s *Server) GetCluster(ctx context.Context, _ *pb.GetClusterRequest) (*pb.ClusterStatus, error) {
	var nodes iter.Seq[*store.Node]
	c, err := read(ctx, s, func(state *store.State) (*pb.ClusterStatus, error) {
		nodes = copyOf(state.Nodes())
		return &pb.ClusterStatus{
			Id:         state.Cluster.Id,
			Leader:     state.Leader.GetNode(),
			RestoredAt: state.Cluster.RestoredAt,
			Settings:   state.AllSettings(),
		}, nil
	})
	if err != nil {
		return nil, err
	}

	var silent, orphans, outdated []string
	scanAll(s, nodes, func(state *store.State, n *store.Node) {
		if !n.Ready() {
			silent = append(silent, n.Name)
		}
		if health.IsOutdated(state, n) {
			outdated = append(outdated, n.Name)
		}
		for _, o := range n.Record.Orphans {
			orphans = append(orphans, fmt.Sprintf("%.8s of %s on %s", o.Alloc, o.Job, n.Name))
		}
	})

	if len(silent) > 0 {
		c.Warnings = append(c.Warnings, &pb.Warning{
			Problem: fmt.Sprintf("%s out of touch: %s", textfmt.Count(len(silent), "node"), textfmt.JoinFirst(silent, 5)),
			Cure:    "start each, or if it is gone for good, run `muster node remove NODE`",
		})
	}
	if len(orphans) > 0 {
		c.Warnings = append(c.Warnings, &pb.Warning{
			Problem: fmt.Sprintf("%s from before the restore, which no job knows: %s",
				textfmt.Count(len(orphans), "orphan"), textfmt.JoinFirst(orphans, 5)),
			Cure: "submit their jobs again, and end each with `muster alloc stop ALLOC`; `muster node status NODE` lists them all",
		})
	}
	if len(outdated) > 0 {
		c.Warnings = append(c.Warnings, &pb.Warning{
			Problem: fmt.Sprintf("%s too old to hold the cluster's data: %s",
				textfmt.Count(len(outdated), "member"), textfmt.JoinFirst(outdated, 5)),
			Cure: "upgrade each; `muster node list` shows their versions",
		})
	}
	s.describeMembers(c)
	return c, nil
}

// MemberStatus returns the part of the cluster's status that is about etcd's members and the clocks. It asks no quorum.
func (s *Server) MemberStatus() *pb.ClusterStatus {
	c := &pb.ClusterStatus{}
	s.Store.View(func(state *store.State) {
		c.Leader = state.Leader.GetNode()
		c.Settings = state.AllSettings()
	})
	s.describeMembers(c)
	return c
}

// describeMembers adds to a status that has its leader and its settings.
func (s *Server) describeMembers(c *pb.ClusterStatus) {
	var inTouch int
	s.Store.View(func(state *store.State) {
		for _, n := range state.Nodes() {
			var ready uint32
			if n.Ready() {
				ready = 1
				inTouch++
			}
			switch n.Record.Role {
			case pb.NodeRecord_standby:
				c.Standbys++
				c.StandbysReady += ready
			case pb.NodeRecord_worker:
				c.Workers++
			}
		}
	})
	c.Warnings = append(c.Warnings, clockWarnings(s.Dispatcher.ClockSkews(), c.Leader, inTouch)...)
	s.describeKeys(c)
	s.Members.Describe(c)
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
		clocks = append(clocks, fmt.Sprintf("node %s is %s %s", node, textfmt.CoarseDuration(wrong[node].Abs()), direction))
	}

	w := &pb.Warning{
		Kind:    pb.Problem_clock,
		Problem: fmt.Sprintf("clocks differ from that of the leader, %s: %s", leader, textfmt.JoinFirst(clocks, 5)),
		Cure:    "keep the clocks in step, with NTP; schedules, deadlines and certificates follow them",
	}
	if 2*len(wrong) > nodes {
		w.Cure = fmt.Sprintf("most nodes differ, so look first at the clock of %s; "+
			"schedules, deadlines and certificates follow it", leader)
	}
	return []*pb.Warning{w}
}

func (s *Server) UpdateSettings(ctx context.Context, changed *pb.Settings) (*pb.Settings, error) {
	switch {
	case changed.KeepVersions > maxKeepVersions:
		return nil, status.Errorf(codes.InvalidArgument, "keep_versions can be at most %d", maxKeepVersions)
	case changed.KeepRuns > maxKeepRuns:
		return nil, status.Errorf(codes.InvalidArgument, "keep_runs can be at most %d", maxKeepRuns)
	case changed.ReplaceMemberAfter != nil && changed.ReplaceMemberAfter.AsDuration() < minReplaceMemberAfter:
		return nil, status.Errorf(codes.InvalidArgument, "replace_member_after must be at least %s", minReplaceMemberAfter)
	case changed.LogRetention != nil && changed.LogRetention.AsDuration() < minLogRetention:
		return nil, status.Errorf(codes.InvalidArgument, "log_retention must be at least %s", minLogRetention)
	case changed.GetNotifyUrl() != "" && (!job.IsWebhookURL(*changed.NotifyUrl) || len(*changed.NotifyUrl) > maxNotifyURL):
		return nil, status.Errorf(codes.InvalidArgument,
			"notify_url must begin with http:// or https://, name a host, and have at most %d bytes; an empty one turns it off", maxNotifyURL)
	case pb.Outcome_name[int32(changed.NotifyOn)] == "" || pb.Notify_Format_name[int32(changed.NotifyFormat)] == "":
		return nil, status.Error(codes.InvalidArgument, "notify_on is success, failure or any, and notify_format is json or text")
	}
	if _, err := pb.ParseNetworkRange(cmp.Or(changed.NetworkRange, pb.DefaultNetworkRange)); err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "network_range %v", err)
	}
	if err := checkACMESettings(changed); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	// A client may send back the settings that it has read.
	if strings.HasSuffix(changed.GetNotifyUrl(), pb.HiddenPath) {
		changed.NotifyUrl = nil
	}

	if err := s.Store.UpdateSettings(ctx, byCaller(ctx), changed); err != nil {
		return nil, Status(err)
	}
	var settings *pb.Settings
	s.Store.View(func(state *store.State) { settings = state.AllSettings() })
	return settings, nil
}

func (s *Server) Backup(_ *pb.BackupRequest, stream pb.Control_BackupServer) error {
	ctx := stream.Context()
	if err := s.Store.Log(byCaller(ctx), "backed up"); err != nil {
		return Status(err)
	}

	keys := proto.CloneOf(s.Credentials())
	keys.Certificate = nil // which is this node's, and not the cluster's
	if err := stream.Send(&pb.BackupChunk{Credentials: keys, Members: s.Members.Addresses()}); err != nil {
		return err
	}
	checkKeys := sync.OnceValue(func() error { return s.checkOpensState(keys) })
	return Status(s.Store.Export(ctx, func(entries []*pb.Entry) error {
		if err := checkKeys(); err != nil { // The export's revision is fixed by now.
			return err
		}
		return stream.Send(&pb.BackupChunk{Entries: entries})
	}))
}
