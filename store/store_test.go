package store

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"

	"muster/internal/base/freeport"
	"muster/internal/testing/expect"
	"muster/pb"
)

var web = JobKey{Namespace: "default", Name: "web"}

func startEtcd(t testing.TB) *clientv3.Client {
	t.Helper()
	address, err := freeport.Pair()
	expect.NoError(t, err)
	c := embed.NewConfig()
	c.Dir = t.TempDir()
	c.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	c.ListenPeerUrls = []url.URL{{Scheme: "http", Host: address}}
	c.AdvertisePeerUrls = c.ListenPeerUrls
	c.ListenClientUrls = nil
	c.AdvertiseClientUrls = nil
	c.InitialCluster = c.InitialClusterFromName(c.Name)
	c.MaxTxnOps = MaxTxnOps
	c.MaxRequestBytes = MaxTxnBytes

	e, err := embed.StartEtcd(c)
	expect.NoError(t, err)
	t.Cleanup(e.Close)
	<-e.Server.ReadyNotify()
	client := v3client.New(e.Server)
	t.Cleanup(func() { client.Close() })
	return client
}

// lead begins a leadership with a mirror of its own, as another node would.
func lead(t testing.TB, client *clientv3.Client, node string) *Store {
	t.Helper()
	m, err := Load(t.Context(), client)
	expect.NoError(t, err)
	var following sync.WaitGroup
	following.Go(func() { _ = m.Run(t.Context()) })
	t.Cleanup(following.Wait)
	st, err := Lead(t.Context(), m, &pb.LeaderRecord{Node: node}, "cluster", expect.Timeout)
	expect.NoError(t, err)
	return st
}

func specOf(key JobKey, count uint32) *pb.JobSpec {
	groups := []*pb.Group{{Name: "app", Count: count}}
	return &pb.JobSpec{Name: key.Name, Namespace: key.Namespace, Type: pb.JobSpec_service, Groups: groups}
}

func submit(st *Store, key JobKey, count uint32) (receipt *pb.Receipt, err error) {
	err = st.ChangeJob(func(s *State) (c *Change, err error) {
		c = s.Change(key, time.Now(), "tester")
		receipt, err = c.ApplyOnce("", func() (pb.Receipt_Effect, error) { return c.Submit("id", specOf(key, count), nil) })
		return c, err
	})
	return receipt, err
}

// draft returns a change that is built now, to be committed later.
func draft(st *Store, key JobKey, build func(*State, *Change)) (c *Change) {
	st.View(func(s *State) {
		c = s.Change(key, time.Now(), "")
		build(s, c)
	})
	return c
}

func place(st *Store, ids ...string) error {
	return st.Commit(draft(st, web, func(_ *State, c *Change) {
		for _, id := range ids {
			c.Place = append(c.Place, Placement{Alloc: id, Placed: &pb.Placed{Group: "app", Node: "a", Claim: true}})
		}
	}))
}

// claimOf returns the report in which node a asks to start an alloc.
func claimOf(alloc string) []StatusReport {
	return []StatusReport{{Node: "a", Alloc: alloc, Status: &pb.Status{Claimed: true}}}
}

func revisionOf(t *testing.T, client *clientv3.Client) int64 {
	t.Helper()
	response, err := client.Get(context.Background(), formatKey)
	expect.NoError(t, err)
	return response.Header.Revision
}

func TestADeposedLeadersWriteIsRejected(t *testing.T) {
	t.Parallel()
	client := startEtcd(t)
	for name, write := range map[string]func(*Store) error{
		"a placement": func(st *Store) error { return place(st, "late") },
		"a status":    func(st *Store) error { return st.PutStatuses(claimOf("1")) },
		"a setting":   func(st *Store) error { return st.UpdateSettings(t.Context(), Attribution{}, &pb.Settings{KeepRuns: 1}) },
		"a submit": func(st *Store) error {
			_, err := submit(st, web, 2)
			return err
		},
		"a read": func(st *Store) error { return st.ConfirmLeadership(t.Context()) },
	} {
		old := lead(t, client, "old")
		_, err := submit(old, web, 1)
		expect.NoError(t, errors.Join(err, place(old, "1")))
		lead(t, client, "new")

		before := revisionOf(t, client)
		if err := write(old); !errors.Is(err, ErrDeposed) || old.Context().Err() == nil {
			t.Errorf("%s gave %v, and the leadership has ended with %v", name, err, old.Context().Err())
		}
		if revisionOf(t, client) != before {
			t.Errorf("%s was applied", name)
		}
	}
}

func TestRacingSubmitsNeverShareANumber(t *testing.T) {
	t.Parallel()
	st := lead(t, startEtcd(t), "a")
	numbers := make([]uint32, 30)
	var racers sync.WaitGroup
	for i := range numbers {
		racers.Go(func() {
			receipt, err := submit(st, web, uint32(i))
			numbers[i] = receipt.GetVersion()
			if err != nil {
				t.Error(err)
			}
		})
	}
	racers.Wait()
	st.View(func(s *State) {
		for i, n := range numbers {
			if count := s.Job(web).Versions[n].Spec.Slots(); int(count) != i {
				t.Errorf("submit %d was told version %d, which holds submit %d", i, n, count)
			}
		}
	})
}

func TestAPlanThatNamesACollectedAllocAppliesNothing(t *testing.T) {
	t.Parallel()
	client := startEtcd(t)
	st := lead(t, client, "a")
	_, err := submit(st, web, 2)
	expect.NoError(t, errors.Join(err, place(st, "1", "2")))
	plan := draft(st, web, func(s *State, c *Change) {
		c.Stop = []Stop{{Alloc: AllocRefOf(s.Alloc("1")), Why: pb.Intent_replaced}, {Alloc: AllocRefOf(s.Alloc("2")), Why: pb.Intent_replaced}}
		c.Place = []Placement{{Alloc: "3", Placed: &pb.Placed{Group: "app", Node: "a"}}}
	})
	expect.NoError(t, st.Commit(draft(st, web, func(_ *State, c *Change) { c.Collect = []string{"2"} })))

	before := revisionOf(t, client)
	if err := st.Commit(plan); !errors.Is(err, ErrConflict) || revisionOf(t, client) != before {
		t.Errorf("got %v, and the revision went from %d to %d", err, before, revisionOf(t, client))
	}
}

func TestOfAClaimAndATakeBackOnlyTheFirstCommits(t *testing.T) {
	t.Parallel()
	st := lead(t, startEtcd(t), "a")
	_, err := submit(st, web, 2)
	expect.NoError(t, errors.Join(err, place(st, "claim", "take-back")))
	for _, first := range []string{"claim", "take-back"} {
		var claim, takeBack txn
		draft(st, web, func(s *State, c *Change) {
			s.putStatuses(&claim, claimOf(first))
			c.Stop = []Stop{{Alloc: AllocRefOf(s.Alloc(first)), Why: pb.Intent_unacknowledged}}
			c.addTo(&takeBack)
		})
		order := []*txn{&claim, &takeBack}
		if first == "take-back" {
			slices.Reverse(order)
		}
		won := st.commitPrepared(order[0])
		lost := st.commitPrepared(order[1])
		if won != nil || !errors.Is(lost, ErrConflict) {
			t.Errorf("with the %s first: %v, then %v", first, won, lost)
		}

		expect.NoError(t, st.PutStatuses(claimOf(first)))
		st.View(func(s *State) {
			if granted := s.Alloc(first).Claimed(); granted != (first == "claim") {
				t.Errorf("with the %s first, a repeated claim is granted: %t", first, granted)
			}
		})
	}
}

func TestANewerFormatIsRefused(t *testing.T) {
	t.Parallel()
	client := startEtcd(t)
	_, err := client.Put(t.Context(), formatKey, "3")
	expect.NoError(t, err)
	_, err = Load(t.Context(), client)
	if err == nil {
		t.Fatal("it was loaded")
	}
	expect.Contains(t, err.Error(), "storage format 3", "install a newer muster")
}
