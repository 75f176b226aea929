package leaderconn

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/transport"
	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/internal/base/loop"
	"muster/pb"
)

const (
	// viewInterval is how often a node repeats its view, so that a watcher can tell a quiet node from one that has gone.
	viewInterval = time.Second
	// viewTimeout is how long a watcher waits for each view.
	viewTimeout = 2 * viewInterval
)

// Directory implements pb.DirectoryServer, which every node serves.
type Directory struct {
	pb.UnimplementedDirectoryServer
	Tracker    *Tracker
	LocalState *authz.LocalState
	GiveKeys   func(context.Context) (*pb.Credentials, error)
}

// Rekey gives a member the cluster's keys.
func (d *Directory) Rekey(ctx context.Context, _ *pb.RekeyRequest) (*pb.Credentials, error) {
	return d.GiveKeys(ctx)
}

// WatchLeader streams what this node's own etcd knows of the leader.
func (d *Directory) WatchLeader(_ *pb.WatchLeaderRequest, stream pb.Directory_WatchLeaderServer) error {
	ctx := stream.Context()
	for {
		if err := d.LocalState.RefuseRemoved(caller.Of(ctx)); err != nil {
			return err
		}

		info, changed := d.Tracker.Get()
		keys := d.Tracker.identity.Credentials()
		view := &pb.LeaderView{KeyGeneration: keys.Generation, Rotating: keys.Rotating()}
		if !info.indirect {
			proto.Merge(view, info.View)
		}
		if err := stream.Send(view); err != nil {
			return err
		}

		select {
		case <-changed:
		case <-time.After(viewInterval):
		case <-ctx.Done():
			return nil
		}
	}
}

// Beckon remembers the members in a leader's view, unless this node already follows a leader of that epoch or a later one.
func (d *Directory) Beckon(_ context.Context, view *pb.LeaderView) (*pb.BeckonResponse, error) {
	d.Tracker.ObserveEpoch(view)
	info, _ := d.Tracker.Get()
	if info.View.Leader == "" || info.View.Epoch < view.Epoch {
		d.Tracker.identity.AddMembers(view.Members)
	}
	if !info.indirect && info.View.Leader != view.Leader {
		loop.Notify(d.Tracker.disputed)
	}
	return &pb.BeckonResponse{}, nil
}

// Ask calls the Directory at an address once. It returns the view, and the id of the node that gave it.
func Ask(ctx context.Context, dialer transport.Dialer, address string) (view *pb.LeaderView, nodeID string, err error) {
	conn, err := dialer.Dial(address)
	if err != nil {
		return nil, "", err
	}
	defer conn.Close()

	ctx, cancel := context.WithTimeout(ctx, viewTimeout)
	defer cancel()
	stream, err := pb.NewDirectoryClient(conn).WatchLeader(ctx, &pb.WatchLeaderRequest{})
	if err != nil {
		return nil, "", err
	}
	view, err = stream.Recv()
	if err != nil {
		return nil, "", err
	}
	return view, pki.ID(transport.KeyHolder(stream.Context()).PublicKey), nil
}
