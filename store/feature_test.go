package store

import (
	"errors"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"muster/internal/testing/expect"
	"muster/pb"
)

// reportFeatures makes a node's record say that it has a role and some features.
func reportFeatures(t *testing.T, st *Store, name string, role pb.NodeRecord_Role, features ...string) {
	t.Helper()
	expect.NoError(t, st.EditNodes(time.Now(), map[string]NodeEdit{name: func(r *pb.NodeRecord) (string, error) {
		r.Id = name
		r.Role = role
		r.Info = &pb.NodeInfo{Features: features}
		return "", nil
	}}))
}

// useScaleInRollout writes a field that belongs to the feature scale-in-rollout.
func useScaleInRollout(st *Store) error {
	return st.ChangeJob(func(s *State) (*Change, error) {
		c := s.Change(web, time.Now(), "tester")
		c.editRecord().ScaledGroups = []string{"app"}
		return c, nil
	})
}

func wantFormat(t *testing.T, client *clientv3.Client, want string) {
	t.Helper()
	response, err := client.Get(t.Context(), formatKey)
	expect.NoError(t, err)
	if got := string(response.Kvs[0].Value); got != want {
		t.Errorf("the format is %s, want %s", got, want)
	}
}

func featuresInUse(m *Mirror) (names []string) {
	m.View(func(s *State) { names = s.FeaturesInUse() })
	return names
}

func TestAFeatureIsRefusedUntilEveryMemberHasIt(t *testing.T) {
	t.Parallel()
	client := startEtcd(t)
	st := lead(t, client, "a")
	reportFeatures(t, st, "b", pb.NodeRecord_voter)
	reportFeatures(t, st, "a", pb.NodeRecord_voter, pb.FeatureNames()...)
	reportFeatures(t, st, "c", pb.NodeRecord_standby, "abandon-data")
	reportFeatures(t, st, "d", pb.NodeRecord_worker)
	_, err := submit(st, web, 1)
	expect.NoError(t, err)

	before := revisionOf(t, client)
	refusal, refused := errors.AsType[Refusal](useScaleInRollout(st))
	if !refused || revisionOf(t, client) != before {
		t.Fatalf("refused: %v; the revision went from %d to %d", refused, before, revisionOf(t, client))
	}
	expect.Contains(t, refusal.Error(), "scaling a job during its rollout", "upgrade b, c first")

	reportFeatures(t, st, "b", pb.NodeRecord_voter, pb.FeatureNames()...)
	reportFeatures(t, st, "c", pb.NodeRecord_standby, pb.FeatureNames()...)
	wantFormat(t, client, "1")
	expect.NoError(t, useScaleInRollout(st))
	wantFormat(t, client, "2")

	t.Log("the next leader knows that it is in use, and an old standby no longer holds it up")
	st = lead(t, client, "b")
	if inUse := featuresInUse(st.Mirror); !slices.Equal(inUse, []string{"scale-in-rollout"}) {
		t.Errorf("the features in use are %v", inUse)
	}
	reportFeatures(t, st, "e", pb.NodeRecord_standby)
	expect.NoError(t, useScaleInRollout(st))
}

func TestWhatALeaderWritesUnaskedStaysInItsMemoryUntilEveryMemberHasIt(t *testing.T) {
	t.Parallel()
	client := startEtcd(t)
	st := lead(t, client, "a")
	reportFeatures(t, st, "b", pb.NodeRecord_voter)
	reportFeatures(t, st, "a", pb.NodeRecord_voter, pb.FeatureNames()...)
	edit := func(change func(*pb.NodeRecord)) {
		expect.NoError(t, st.EditNode(t.Context(), Attribution{Time: time.Now()}, "a", func(r *pb.NodeRecord) (string, error) {
			change(r)
			return "", nil
		}))
	}
	wantFlapping := func(inMemory, stored bool, toRewrite ...string) {
		t.Helper()
		st.View(func(s *State) {
			if r := s.Node("a").Record; r.Flapping != inMemory || !slices.Equal(s.NodesToRewrite(), toRewrite) {
				t.Errorf("the leader has {%v}, and is to rewrite %v", r, s.NodesToRewrite())
			}
		})
		other, err := Load(t.Context(), client)
		expect.NoError(t, err)
		other.View(func(s *State) {
			if r := s.Node("a").Record; r.Flapping != stored || r.Info.HasFeature("bookkeeping") != stored || r.Cause != "noise" {
				t.Errorf("etcd has {%v}", r)
			}
		})
	}

	edit(func(r *pb.NodeRecord) {
		r.Flapping = true
		r.Cause = "noise"
	})
	wantFlapping(true, false)
	before := revisionOf(t, client)
	edit(func(*pb.NodeRecord) {})
	if revisionOf(t, client) != before {
		t.Error("a record was written again although it would be stored as it is")
	}

	reportFeatures(t, st, "b", pb.NodeRecord_voter, pb.FeatureNames()...)
	st.Note(NoteOnline(true, "a"))
	edit(func(*pb.NodeRecord) {})
	wantFlapping(true, false) // While b is not connected, it may have been put back.

	st.Note(NoteOnline(true, "b"))
	wantFlapping(true, false, "a", "b")
	wantFormat(t, client, "1")
	edit(func(*pb.NodeRecord) {})
	wantFlapping(true, true, "b")
	wantFormat(t, client, "2")
}

func TestDataThatUsesAnUnknownFeatureIsRefused(t *testing.T) {
	t.Parallel()
	client := startEtcd(t)
	running, err := Load(t.Context(), client)
	expect.NoError(t, err)
	_, err = client.Put(t.Context(), Prefix+"features/time-travel", "{}")
	expect.NoError(t, err)

	_, loadErr := Load(t.Context(), client)
	_, restoreErr := Import(t.Context(), startEtcd(t), time.Now(), &Rekeying{}, func(receive func([]*pb.Entry) error) error {
		return Export(t.Context(), client, receive)
	})
	for what, err := range map[string]error{"a start": loadErr, "a watch": running.Run(t.Context()), "a restore": restoreErr} {
		if err == nil {
			t.Fatalf("%s accepted the data", what)
		}
		expect.Contains(t, err.Error(), "the feature time-travel", "install a newer muster")
	}
}

func TestAJobIsNotHeldToAFeatureThatItHasRunWithout(t *testing.T) {
	spec := specOf(web, 2)
	spec.Groups[0].Tasks = []*pb.Task{{Templates: []*pb.Template{{ChangeMode: pb.Template_restart}}}}
	jobWith := func(v *pb.Version) *Job { return &Job{Versions: map[uint32]*pb.Version{0: v}} }

	for _, c := range []struct {
		name     string
		job      *Job
		required int
	}{
		{"a new job", nil, 1},
		{"one that had no need of it", jobWith(&pb.Version{Spec: specOf(web, 2)}), 1},
		{"one that required it", jobWith(&pb.Version{Spec: spec, RequiredFeatures: spec.RequiredFeatures()}), 1},
		{"one that an older build accepted", jobWith(&pb.Version{Spec: spec}), 0},
	} {
		if got := requiredFeatures(c.job, spec); len(got) != c.required {
			t.Errorf("%s requires %v", c.name, got)
		}
	}
}
