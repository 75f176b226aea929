package authz

import (
	"errors"
	"testing"
	"time"

	"muster/internal/auth/pki"
	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

func TestARestoredClusterTakesBackOnlyWhatItsPresentAuthorityHasSigned(t *testing.T) {
	present, retired := []byte("present"), []byte("retired")
	for name, c := range map[string]struct {
		rotation  store.Rotation
		authority []byte
		takenBack bool
	}{
		"never rotated":     {store.Rotation{}, retired, true},
		"a rotation is due": {store.Rotation{Request: &pb.KeyRequest{}}, retired, false},
		"the present one":   {store.Rotation{Keys: &pb.KeyState{CaHash: present}}, present, true},
		"a retired one":     {store.Rotation{Keys: &pb.KeyState{CaHash: present}}, retired, false},
	} {
		state := store.NewMemory().State
		state.Cluster = &pb.ClusterRecord{RestoredAt: pb.Time(time.Now())}
		state.Rotation = c.rotation
		call, err := Precheck(pb.Membership_CheckIn_FullMethodName, Credentials{Node: pki.Subject{Name: "n", Authorities: [][]byte{c.authority}}})
		expect.NoError(t, err)
		if _, err := call.Authorize(state, time.Now()); err == nil || errors.Is(err, ErrJoinedSinceBackup) != c.takenBack {
			t.Errorf("%s: %v", name, err)
		}
	}
}
