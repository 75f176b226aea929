package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/pki"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// checkInInterval is how often a member with a seat tells the leader how its etcd is.
const checkInInterval = time.Second

// admissionPatience is how long the other members may refuse a node its seat before it says so.
const admissionPatience = 5 * time.Second

// beMember holds a seat in etcd, or stands by until there is one, until ctx ends. A worker only stands by.
func (n *node) beMember(ctx context.Context, d *door) error {
	f := &finder{node: n, life: ctx}
	defer f.stop()
	elsewhere := func(address string) bool { return address != n.addresses.advertised }
	var asked time.Time // for a seat that this node has yet to hold
	for ctx.Err() == nil {
		var initialCluster string
		switch {
		case hasEtcdData(n.DataDir) || n.identity.record.Load().Founder:
		case !slices.ContainsFunc(n.identity.members(), elsewhere):
			return fmt.Errorf("%s has no data, and this node knows of no other member; put that directory back, "+
				"or use `muster cluster restore`, or if the cluster is up give --join a token of it", etcdDir(n.DataDir))
		case n.identity.worker():
			f.start()
			<-ctx.Done()
			continue
		default:
			f.start()
			if initialCluster = n.awaitSeat(ctx); initialCluster == "" {
				continue
			}
			asked = cmp.Or(asked, time.Now())
		}
		switch err := n.sit(ctx, d, f, initialCluster); {
		case errors.Is(err, errUnseated):
			n.Log.Info("the cluster has given this member's seat in etcd up; standing by")
			asked = time.Time{}
			if err := retire(etcdDir(n.DataDir)); err != nil {
				return err
			}
		case ctx.Err() != nil || hasEtcdData(n.DataDir) || initialCluster == "":
			return err
		case errors.Is(err, errNotAdmitted) && time.Since(asked) < admissionPatience:
			loop.Sleep(ctx, 100*time.Millisecond)
		default:
			n.Log.Warn("cannot take a seat in etcd yet; tasks run meanwhile", "error", err)
			loop.Sleep(ctx, time.Second)
		}
	}
	return nil
}

// A lost seat's directory gets one of these suffixes. Damaged data has its own,
// so that an ordinary change of seats does not replace it.
const (
	retiredSuffix = ".retired"
	damagedSuffix = ".damaged"
)

// retire sets a lost seat's data aside, in place of that of the seat before.
func retire(dir string) error {
	aside := dir + retiredSuffix
	if markedDamaged(dir) {
		aside = dir + damagedSuffix
	}
	if err := os.RemoveAll(aside); err != nil {
		return err
	}
	return os.Rename(dir, aside)
}

// awaitSeat returns "" if ctx has ended first.
func (n *node) awaitSeat(ctx context.Context) (initialCluster string) {
	for {
		order, err := n.report(ctx, &pb.MemberReport{})
		if err == nil || !loop.Sleep(ctx, 100*time.Millisecond+rand.N(400*time.Millisecond)) {
			return order.GetInitialCluster()
		}
	}
}

func (n *node) report(ctx context.Context, report *pb.MemberReport) (*pb.MemberOrder, error) {
	leader, err := n.route.leader(ctx)
	if err != nil {
		return nil, err
	}
	report.PeerUrl = n.addresses.peerURL.String()
	order, err := pb.NewMembershipClient(leader).CheckIn(ctx, report)
	if n.heed(err); status.Code(err) == codes.FailedPrecondition {
		n.unreachable.Do(func() { n.Log.Warn("this node cannot vote", "cause", status.Convert(err).Message()) })
	}
	return order, err
}

// checkIn reports to the leader, and does as it is told. It is quick at first,
// and after each election, while the leader may be waiting to promote it.
func (s *seat) checkIn(ctx context.Context) error {
	const firstPause = 10 * time.Millisecond
	for pause := firstPause; ; pause = min(2*pause, checkInInterval) {
		if _, err := s.route.leader(ctx); err != nil {
			return nil
		}
		_, rerouted := s.route.get()
		attempt, cancel := context.WithTimeout(ctx, aliveFor)
		order, _ := s.report(attempt, s.condition()) // with no answer, there is nothing to do
		cancel()
		if order.GetLeave() {
			return errUnseated
		}
		if order.GetDefragment() {
			s.defragment()
		}
		if order.GetCompare() {
			loop.Poke(s.verifier.requested)
		}
		select {
		case <-time.After(loop.Beat(pause)):
		case <-rerouted:
			pause = firstPause
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *seat) condition() *pb.MemberReport {
	_, expires := pki.Validity(s.identity.credentials().Certificate)
	db := s.server.Backend()
	report := &pb.MemberReport{
		EtcdId: uint64(s.server.MemberID()), LeaderId: s.server.Lead(), AppliedIndex: s.server.AppliedIndex(),
		Size: db.Size(), InUse: db.SizeInUse(), Quota: s.Quota, CertificateExpires: pb.Time(expires), Time: pb.Time(time.Now()),
	}
	s.verifier.describe(report)
	if s.mirror != nil {
		s.mirror.View(func(state *store.State) { report.Epoch = state.Cluster.GetEpoch() })
	}
	return report
}

func (s *seat) defragment() {
	before, began := s.server.Backend().Size(), time.Now()
	if err := s.server.Defragment(); err != nil {
		s.Log.Warn("cannot defragment the database", "error", err)
		return
	}
	s.Log.Debug("defragmented the database", "from", before, "to", s.server.Backend().Size(), "took", time.Since(began))
}
