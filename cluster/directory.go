package cluster

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"muster/internal/auth/caller"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// A member repeats its view this often, so that a listener can tell a quiet one
// from one that has gone.
const viewInterval = time.Second

// directory tells other nodes what this one's own etcd knows of the leader.
type directory struct {
	pb.UnimplementedDirectoryServer
	*node
}

func (d directory) WatchLeader(_ *pb.WatchLeaderRequest, stream pb.Directory_WatchLeaderServer) error {
	for {
		if err := d.refuseRemoved(caller.Of(stream.Context())); err != nil {
			return err
		}
		h, changed := d.route.get()
		if h.hearsay {
			h.view = &pb.LeaderView{}
		}
		if err := stream.Send(h.view); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-time.After(viewInterval):
		case <-stream.Context().Done():
			return nil
		}
	}
}

func (d directory) Beckon(_ context.Context, view *pb.LeaderView) (*pb.BeckonResponse, error) {
	d.learn(view)
	if h, _ := d.route.get(); h.view.Leader == "" || h.view.Epoch < view.Epoch {
		d.hint(view.Members)
	}
	return &pb.BeckonResponse{}, nil
}

// beckon tells the nodes that have no session where the members are, until the
// term ends. After a restore, or a lone voter's move, they have no other way to know.
// It passes the outcome of each call to note.
func (s *seat) beckon(st *store.Store, note func(node string, err error)) error {
	const atOnce, longestPause = 64, time.Minute
	ctx := st.Term()
	for pause := time.Second; loop.Sleep(ctx, pause); pause = min(2*pause, longestPause) {
		absent := map[string]*pb.NodeRecord{}
		view := &pb.LeaderView{Leader: s.addresses.advertised, Members: s.memberAddresses()}
		st.View(func(state *store.State) {
			view.Epoch = state.Cluster.Epoch
			for _, n := range state.Nodes() {
				if !n.Online && n.Record.Info.GetAddress() != "" {
					absent[n.Name] = n.Record
				}
			}
		})
		var calls errgroup.Group
		calls.SetLimit(atOnce)
		for name, record := range absent {
			calls.Go(func() error {
				err := s.beckonTo(ctx, record, view)
				note(name, err)
				return err
			})
		}
		_ = calls.Wait() // most are simply down
	}
	return context.Cause(ctx)
}

func (s *seat) beckonTo(ctx context.Context, record *pb.NodeRecord, view *pb.LeaderView) error {
	conn, err := s.dialNode(record.Info.Address, record.Role == pb.NodeRecord_worker)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	_, err = pb.NewDirectoryClient(conn).Beckon(ctx, view)
	return err
}
