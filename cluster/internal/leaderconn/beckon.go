package leaderconn

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"muster/cluster/internal/transport"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

const (
	// The pause before each round of Beckon calls doubles from the first to the longest.
	firstBeckonPause   = time.Second
	longestBeckonPause = time.Minute

	beckonTimeout        = 2 * time.Second
	maxConcurrentBeckons = 64
)

// Beckoner runs on the leader, and tells the nodes that have no session where the members
// are. After a restore, or after a lone voter has moved, they have no other way to know.
type Beckoner struct {
	Store  *store.Store
	Dialer transport.Dialer
	// Address is the leader's own.
	Address string
	// MemberAddresses returns where the members take calls.
	MemberAddresses func() []string
	// OnResult is given the outcome of each call. It may be called concurrently.
	OnResult func(node string, err error)
}

// Run calls the nodes again and again, until leadership ends.
func (b *Beckoner) Run() error {
	ctx := b.Store.Context()
	pause := firstBeckonPause
	for loop.Sleep(ctx, pause) {
		b.beckonAll(ctx)
		pause = min(2*pause, longestBeckonPause)
	}
	return context.Cause(ctx)
}

func (b *Beckoner) beckonAll(ctx context.Context) {
	view := &pb.LeaderView{Leader: b.Address, Members: b.MemberAddresses()}
	absent := map[string]*pb.NodeRecord{}
	b.Store.View(func(state *store.State) {
		view.Epoch = state.Cluster.Epoch
		for _, node := range state.Nodes() {
			if !node.Online && node.Record.Info.GetAddress() != "" {
				absent[node.Name] = node.Record
			}
		}
	})

	var calls errgroup.Group
	calls.SetLimit(maxConcurrentBeckons)
	for name, record := range absent {
		calls.Go(func() error {
			err := b.beckon(ctx, record, view)
			b.OnResult(name, err)
			return err
		})
	}
	_ = calls.Wait() // Most nodes that have no session are simply down.
}

func (b *Beckoner) beckon(ctx context.Context, node *pb.NodeRecord, view *pb.LeaderView) error {
	conn, err := b.Dialer.ForRole(node.Role).Dial(node.Info.Address)
	if err != nil {
		return err
	}
	defer conn.Close()

	ctx, cancel := context.WithTimeout(ctx, beckonTimeout)
	defer cancel()
	_, err = pb.NewDirectoryClient(conn).Beckon(ctx, view)
	return err
}
