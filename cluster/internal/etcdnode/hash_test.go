package etcdnode

import (
	"fmt"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"muster/internal/testing/expect"
)

func startLoneEtcd(t *testing.T) *Server {
	etcd, err := StartOffline("a", Dir(t.TempDir()), "cluster", discard)
	expect.NoError(t, err)
	t.Cleanup(etcd.Stop)
	etcd.CampaignIfAlone(t.Context())
	<-etcd.Ready()
	return etcd
}

// writeHistory writes several pages of keys three times, and deletes some. It gives the last key the value lastValue.
func writeHistory(t *testing.T, client *clientv3.Client, lastValue string) (revision int64) {
	const keys = 3 * hashPageSize
	for round := range 3 {
		var puts []clientv3.Op
		for i := range keys {
			puts = append(puts, clientv3.OpPut(fmt.Sprintf("/%04d", i), fmt.Sprint(round)))
		}
		_, err := client.Txn(t.Context()).Then(puts...).Commit()
		expect.NoError(t, err)
	}

	response, err := client.Txn(t.Context()).Then(
		clientv3.OpDelete("/001", clientv3.WithPrefix()),
		clientv3.OpPut("/last", lastValue),
	).Commit()
	expect.NoError(t, err)
	return response.Header.Revision
}

func TestTheHashDependsOnlyOnTheKeysAtItsRevision(t *testing.T) {
	hashOf := func(etcd *Server, revision int64) StateHash {
		response, err := maintenanceServer{etcd: etcd}.HashKV(t.Context(), &etcdserverpb.HashKVRequest{Revision: revision})
		expect.NoError(t, err)
		return StateHash{Revision: response.HashRevision, Sum: response.Hash}
	}
	untouched := startLoneEtcd(t)
	revision := writeHistory(t, untouched.Client(), "same")
	want := hashOf(untouched, revision)

	compacted := startLoneEtcd(t)
	writeHistory(t, compacted.Client(), "same")
	_, err := compacted.Client().Put(t.Context(), "/0000", "later")
	expect.NoError(t, err)
	_, err = compacted.Client().Compact(t.Context(), revision, clientv3.WithCompactPhysical())
	expect.NoError(t, err)
	expect.NoError(t, compacted.Defragment())
	if got := hashOf(compacted, revision); got != want {
		t.Errorf("after a later write, a compaction and a defragmentation, the hash is %v, want %v", got, want)
	}
	if _, err := compacted.Hash(t.Context(), revision-1); err == nil {
		t.Error("a revision that is compacted away has a hash")
	}
	if hashOf(untouched, revision+1) == hashOf(compacted, revision+1) {
		t.Error("the hash misses a write that was lost")
	}

	altered := startLoneEtcd(t)
	writeHistory(t, altered.Client(), "sane")
	if hashOf(altered, revision) == want {
		t.Error("the hash misses a changed value on the last page")
	}
}
