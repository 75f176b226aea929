package cluster

import (
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/notify"
	"muster/dispatcher"
	"muster/internal/auth/caller"
	"muster/internal/base/loop"
	"muster/internal/metrics"
	"muster/internal/server/control"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

const (
	// claimPatience is short, because a write that an election overtakes hangs for seconds.
	claimPatience = 2 * time.Second
	// founderPatience is how long a new cluster's first commands wait for its first node.
	founderPatience = 10 * time.Second
)

// term is one spell of leadership. Its parts live and die together: if one
// fails the term is over, and a member that raft still has as leader begins
// another. So there is never a leader that cannot serve its agents.
type term struct {
	store  *store.Store
	api    services
	drain  func()
	census func() *metrics.Census
	open   chan struct{} // closed once people's calls are served
	parts  sync.WaitGroup
}

// beginTerm returns nil if the claim fails, and is then called again.
func (s *seat) beginTerm(ctx context.Context) *term {
	var predecessor string
	s.mirror.View(func(state *store.State) { predecessor = state.Leader.GetNode() })
	record := &pb.LeaderRecord{Node: s.Name, Address: s.addresses.advertised, EtcdId: uint64(s.server.MemberID())}
	st, err := store.Claim(ctx, s.mirror, record, s.identity.clusterID(), claimPatience)
	if err != nil {
		return nil
	}
	st.Committed = s.meter.Committed
	st.Limit(s.Quota, func() int64 { return s.server.Backend().SizeInUse() }, func() { s.server.Backend().ForceCommit() })
	if err = st.TakeStock(s.Name, s.identity.nodeID(), time.Now()); err == nil {
		// A founder never joined, so this is where it gets its record.
		err = enrol(st, s.identity.holder(), s.addresses.advertised)
	}
	if err != nil {
		if st.Resign(); !errors.Is(err, store.ErrDeposed) && !s.handOver(votersOf(s.server)) {
			s.Log.Error("cannot lead", "error", err)
			loop.Sleep(ctx, time.Second)
		}
		return nil
	}
	s.Log.Info("leading the cluster")

	d := dispatcher.New(st, s.Name, s.identity.credentials().SecretKey, s.meter, s.Log)
	m := newMembership(s, st)
	all := services{}
	pb.RegisterDispatcherServer(all, d)
	pb.RegisterMembershipServer(all, m)
	api := &control.Server{Store: st, Dispatcher: d, Members: m, Credentials: s.identity.credentials()}
	pb.RegisterControlServer(all, api)
	pb.RegisterConsoleServer(all, control.NewConsole(api))

	t := &term{store: st, census: api.Census, open: make(chan struct{})}
	t.parts.Go(func() { t.openOnceDescribed(s.Name) })
	t.api, t.drain = all.drainable()
	for _, part := range []func() error{
		st.AwaitSuccessor,
		st.Compact,
		m.run,
		func() error { return s.beckon(st, m.noteHandshake) },
		func() error { return notify.Run(st, s.Log) },
		func() error { return d.Run(predecessor) },
		func() error { return reconciler.Run(st, s.meter, s.Log) },
	} {
		t.parts.Go(func() {
			if err := part(); !errors.Is(err, store.ErrDeposed) && ctx.Err() == nil {
				s.Log.Error("a part of the leader failed; starting over", "error", err)
			}
			st.Resign()
		})
	}
	return t
}

// openOnceDescribed holds commands back until a founder has said what it offers.
// Until then the cluster has no node, and would say that none suits their work.
func (t *term) openOnceDescribed(self string) {
	defer close(t.open)
	ctx, cancel := context.WithTimeout(t.store.Term(), founderPatience)
	defer cancel()
	_ = t.store.Await(ctx, func(state *store.State) bool { // if it never does, commands can show why
		n := state.Node(self)
		return n == nil || n.Described()
	})
}

// serve is the last word on a caller, as only the leader's state is sure to be current.
func (t *term) serve(method string, r rule, v visitor, stream grpc.ServerStream) error {
	screened := caller.Of(stream.Context())
	who, err := t.vet(r, v, screened)
	if err != nil {
		return err
	}
	if r.audience == people {
		<-t.open
	}
	ctx, cancel := context.WithCancelCause(caller.With(stream.Context(), who))
	var vetting sync.WaitGroup
	defer vetting.Wait()
	defer cancel(nil)
	if v.token != nil { // a stream may outlast it
		vetting.Go(func() {
			for loop.Sleep(ctx, time.Second) {
				if _, err := t.vet(r, v, screened); err != nil {
					cancel(err)
				}
			}
		})
	}
	err = t.api.serve(method, withContext{stream, ctx})
	if cause := context.Cause(ctx); err != nil && status.Code(cause) == codes.Unauthenticated {
		return cause
	}
	return err
}

func (t *term) vet(r rule, v visitor, screened caller.Caller) (who caller.Caller, err error) {
	t.store.View(func(state *store.State) { who, err = v.vet(state, r, screened, time.Now()) })
	if errors.Is(err, errJoinedSinceBackup) {
		return who, control.Status(enrol(t.store, v.Holder, ""))
	}
	return who, err
}

func (t *term) over() bool { return t.store.Term().Err() != nil }

func (t *term) end() {
	t.store.Resign()
	t.drain()
	t.parts.Wait()
}
