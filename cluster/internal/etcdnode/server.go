package etcdnode

import (
	"context"
	"expvar"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc"
	"go.etcd.io/etcd/server/v3/etcdserver/version"
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/grpc"

	"muster/internal/base/loop"
)

// transferTimeout bounds the wait for each candidate to take over as raft's leader.
const transferTimeout = 500 * time.Millisecond

// currentTimeout bounds the round with a quorum that IsCurrent makes.
const currentTimeout = 500 * time.Millisecond

// Server is a running etcd.
type Server struct {
	etcd   *embed.Etcd
	server *etcdserver.EtcdServer
	client *clientv3.Client
	room   *room
	// stop is shutDown, with whatever else the way that etcd was started calls for.
	stop func()
}

// Stop stops etcd, whether or not it has a quorum.
func (s *Server) Stop() { s.stop() }

func (s *Server) shutDown() {
	s.room.detach()
	s.client.Close()
	s.server.HardStop() // Without this, Close waits for a quorum.
	s.etcd.Close()
	s.room.close()
}

// Client returns a client that calls this etcd within the process. Stop closes it.
func (s *Server) Client() *clientv3.Client { return s.client }

// RegisterAPI registers etcd's own gRPC services. Their calls must end before Stop is called.
func (s *Server) RegisterAPI(registrar grpc.ServiceRegistrar) {
	etcdserverpb.RegisterKVServer(registrar, v3rpc.NewKVServer(s.server))
	etcdserverpb.RegisterWatchServer(registrar, v3rpc.NewWatchServer(s.server))
	etcdserverpb.RegisterClusterServer(registrar, v3rpc.NewClusterServer(s.server))
	etcdserverpb.RegisterMaintenanceServer(registrar, maintenanceServer{
		MaintenanceServer: v3rpc.NewMaintenanceServer(s.server, nil),
		etcd:              s,
	})
}

// Ready is closed once etcd can serve requests.
func (s *Server) Ready() <-chan struct{} { return s.server.ReadyNotify() }

// Stopping is closed when etcd begins to stop. It does that by itself only when it has been removed from its cluster.
func (s *Server) Stopping() <-chan struct{} { return s.server.StoppingNotify() }

// ID returns this member's etcd id.
func (s *Server) ID() uint64 { return uint64(s.server.MemberID()) }

// Leader returns the etcd id of raft's leader, or 0 if this member knows of none.
func (s *Server) Leader() uint64 { return s.server.Lead() }

// IsLeader reports whether this member is raft's leader.
func (s *Server) IsLeader() bool { return s.Leader() == s.ID() }

// LeaderChanged returns a channel that is closed when raft next has a new leader.
// It is not closed when a leader is lost and none follows.
func (s *Server) LeaderChanged() <-chan struct{} { return s.server.LeaderChangedNotify() }

// IsCurrent reports whether this member keeps up with a quorum. If not, what Leader says may be
// out of date, since an etcd that waits for its disk takes no note of elections.
func (s *Server) IsCurrent(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, currentTimeout)
	defer cancel()
	return s.server.LinearizableReadNotify(ctx) == nil
}

// AppliedIndex returns the index of the last raft entry that this member has applied.
func (s *Server) AppliedIndex() uint64 { return s.server.AppliedIndex() }

// CommittedIndex returns the index of the last raft entry that this member knows to be committed.
func (s *Server) CommittedIndex() uint64 { return s.server.CommittedIndex() }

// Size returns the size of the database's file, in bytes.
func (s *Server) Size() int64 { return s.server.Backend().Size() }

// SizeInUse returns how many bytes of the database's file held data at the last flush.
func (s *Server) SizeInUse() int64 { return s.server.Backend().SizeInUse() }

// Flush writes to the database what etcd has applied and so far only buffered.
func (s *Server) Flush() { s.server.Backend().ForceCommit() }

// Defragment gives the free part of the database's file back. This member applies nothing meanwhile.
func (s *Server) Defragment() error { return s.server.Defragment() }

// Member is one entry in etcd's member list.
type Member struct {
	ID uint64
	// Name is the node's. It is empty until the member has started and caught up once.
	Name    string
	PeerURL string
	Learner bool
}

// Members returns the member list, as this member has it.
func (s *Server) Members() []Member {
	listed := s.server.Cluster().Members()
	members := make([]Member, len(listed))
	for i, m := range listed {
		members[i] = Member{ID: uint64(m.ID), Name: m.Name, PeerURL: m.PeerURLs[0], Learner: m.IsLearner}
	}
	return members
}

// StartedPeers returns the other members that hold a copy of the state.
func (s *Server) StartedPeers() []Member {
	return slices.DeleteFunc(s.Members(), func(m Member) bool { return m.ID == s.ID() || m.Name == "" })
}

// Voters returns the ids of the voters, which may include this member.
func (s *Server) Voters() []uint64 {
	var ids []uint64
	for _, m := range s.Members() {
		if !m.Learner {
			ids = append(ids, m.ID)
		}
	}
	return ids
}

// CampaignIfAlone makes a lone voter elect itself at once, without waiting for the election timeout.
func (s *Server) CampaignIfAlone(ctx context.Context) {
	// The log has to be applied first, so this is repeated for up to a second.
	const attempts, pause = 200, 5 * time.Millisecond

	self := s.ID()
	for range attempts {
		voters := s.Voters()
		if s.Leader() != 0 || len(voters) > 1 {
			return
		}
		if len(voters) == 1 && voters[0] == self && s.raftHasAppliedAll() {
			_ = s.server.Process(ctx, &raftpb.Message{Type: raftpb.MsgTimeoutNow.Enum(), From: &self, To: &self})
		}
		if !loop.Sleep(ctx, pause) {
			return
		}
	}
}

// raftHasAppliedAll reports whether raft has been told that all committed entries are applied.
// Until then it reads those entries before it campaigns, and panics if etcd has compacted them,
// which etcd does just before it tells raft.
//
// etcd shows raft's status only as an expvar, and only for the last server that the process has started.
func (s *Server) raftHasAppliedAll() bool {
	status, _ := expvar.Get("raft.status").(expvar.Func).Value().(raft.Status)
	return status.ID == s.ID() && status.Applied >= status.GetCommit()
}

// EnsureClusterVersion has the leader of a new cluster record the cluster's version,
// without which no member can join. etcd does that when it is elected, but it can
// miss an election right at its start, and then waits four seconds.
func (s *Server) EnsureClusterVersion() {
	if s.server.ClusterVersion() != nil {
		return
	}
	monitor := version.NewMonitor(s.server.Logger(), etcdserver.NewServerVersionAdapter(s.server))
	_ = monitor.UpdateClusterVersionIfNeeded() // Only a downgrade can fail.
}

// TransferLeadership offers raft's leadership, if this member has it, to each
// candidate in turn. It reports whether this member is left without it.
func (s *Server) TransferLeadership(candidates []uint64) bool {
	self := s.ID()
	for _, candidate := range candidates {
		if candidate == self || !s.IsLeader() {
			continue
		}
		ctx, cancel := context.WithTimeout(context.Background(), transferTimeout)
		_ = s.server.MoveLeader(ctx, self, candidate) // If this fails, the next candidate is tried.
		cancel()
	}
	return !s.IsLeader()
}
