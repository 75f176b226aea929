package cluster

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"muster/internal/auth/pki"
	"muster/internal/base/loop"
	"muster/pb"
)

// lockoutRounds is how often the members refuse a certificate before the node
// says so. The first few are usual for one that is being renewed as the node starts.
const lockoutRounds = 10

// finder keeps the route up to date from whichever member knows a leader, while
// the node has no etcd that does. One goroutine at a time starts and stops it.
type finder struct {
	*node
	life   context.Context
	cancel context.CancelFunc // nil while it is stopped
	asker  sync.WaitGroup
}

func (f *finder) running() bool { return f.cancel != nil }

func (f *finder) start() {
	if !f.running() {
		var ctx context.Context
		ctx, f.cancel = context.WithCancel(f.life)
		f.asker.Go(func() { f.askMembers(ctx) })
	}
}

func (f *finder) stop() {
	if f.running() {
		f.cancel()
		f.asker.Wait()
		f.cancel = nil
		f.noteLockout(false)
	}
}

func (f *finder) askMembers(ctx context.Context) {
	refusals := 0 // rounds in a row that reached no member, and in which a certificate was refused for its dates
	for {
		members := slices.DeleteFunc(slices.Clone(f.identity.members()), func(address string) bool { return address == f.addresses.advertised })
		rand.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
		var answered, connected, misdated bool
		for _, address := range members {
			led, err := f.listenTo(ctx, address)
			f.heed(err)
			answered = answered || led
			connected = connected || led || err == nil
			misdated = misdated || pki.IsDateError(err)
		}
		if misdated && !connected {
			refusals++
		} else {
			refusals = 0
		}
		f.noteLockout(refusals >= lockoutRounds)
		if !answered && ctx.Err() == nil {
			f.route.close()
		}
		if !loop.Sleep(ctx, 100*time.Millisecond) {
			return
		}
	}
}

// listenTo follows one member for as long as it knows a leader, and reports whether it did.
func (f *finder) listenTo(ctx context.Context, address string) (answered bool, err error) {
	err = f.watchLeader(ctx, address, func(view *pb.LeaderView) bool {
		if f.learn(view); view.Epoch < f.epoch.Load() {
			return false
		}
		answered = true
		f.noteLockout(false)
		f.route.set(heading{view: view, hearsay: true}, view.Leader)
		f.remember(view.Members)
		return true
	})
	return answered, err
}

// watchLeader calls take with each view of a member, for as long as those have a leader and take wants more.
func (n *node) watchLeader(ctx context.Context, address string, take func(*pb.LeaderView) bool) error {
	conn, err := dial(address, n.tls)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	silence := time.AfterFunc(2*viewInterval, cancel)
	defer silence.Stop()

	stream, err := pb.NewDirectoryClient(conn).WatchLeader(ctx, &pb.WatchLeaderRequest{})
	for err == nil {
		var view *pb.LeaderView
		if view, err = stream.Recv(); view.GetLeader() == "" || !take(view) {
			break
		}
		silence.Reset(2 * viewInterval)
	}
	return err
}

// ask returns a node's view, and the id of the node that gave it.
func (n *node) ask(ctx context.Context, address string, worker bool) (*pb.LeaderView, string, error) {
	conn, err := n.dialNode(address, worker)
	if err != nil {
		return nil, "", err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, 2*viewInterval)
	defer cancel()
	stream, err := pb.NewDirectoryClient(conn).WatchLeader(ctx, &pb.WatchLeaderRequest{})
	if err != nil {
		return nil, "", err
	}
	view, err := stream.Recv()
	if err != nil {
		return nil, "", err
	}
	return view, pki.ID(farEnd(stream.Context()).PublicKey), nil
}

// learn takes note of a view of a later epoch, which overrules whatever this node follows.
func (n *node) learn(view *pb.LeaderView) {
	if known := n.epoch.Load(); view.GetEpoch() > known && n.epoch.CompareAndSwap(known, view.Epoch) {
		n.hint(view.Members)
	}
}

// remember records where the members are, for the next start.
func (n *node) remember(members []string) {
	if len(members) == 0 || slices.Equal(members, n.identity.members()) {
		return
	}
	// With members to remember the cluster exists, and must never be founded again.
	if err := n.identity.update(func(r *pb.Identity) { r.Members, r.Founder = members, false }); err != nil {
		n.Log.Warn("cannot record the members' addresses", "error", err)
	}
}

// hint adds addresses at which members may be, until one of them says where they are.
func (n *node) hint(addresses []string) {
	n.remember(slices.Compact(slices.Sorted(slices.Values(slices.Concat(n.identity.members(), addresses)))))
}
