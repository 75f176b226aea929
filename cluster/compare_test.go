package cluster

import (
	"fmt"
	"log/slog"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"

	"muster/internal/testing/expect"
)

func TestOnlyAMajorityOfAllCopiesDecides(t *testing.T) {
	// Each letter is a member's hash, and a dash is a member that gave none. The first is the one that compares.
	for hashes, want := range map[string]string{
		"a":     "confirmed",
		"aa-":   "confirmed",
		"aab":   "confirmed",
		"aaabb": "confirmed",
		"baa":   "outvoted",
		"baaa-": "outvoted",
		"ab":    "disputed",
		"ab-":   "disputed",
		"abc":   "disputed",
		"aabb":  "disputed",
		"baa--": "disputed",
		"a--":   "",
		"aa---": "",
	} {
		c := comparison{copies: len(hashes), own: stateHash{sum: uint32(hashes[0])}, others: map[uint64]stateHash{}}
		for id, letter := range hashes[1:] {
			if letter != '-' {
				c.others[uint64(id)] = stateHash{sum: uint32(letter)}
			}
		}
		got := ""
		for verdict, holds := range map[string]bool{"confirmed": c.confirmed(), "outvoted": c.outvoted(), "disputed": c.disputed()} {
			if holds {
				got += verdict
			}
		}
		if got != want {
			t.Errorf("%s is %q, want %q", hashes, got, want)
		}
	}
}

func startLoneEtcd(t *testing.T) (*etcdserver.EtcdServer, *clientv3.Client) {
	e, err := launchEtcd(etcdConfig("a", t.TempDir(), "cluster", nowhere), slog.New(slog.DiscardHandler))
	expect.NoError(t, err)
	t.Cleanup(func() { stopEtcd(e) })
	hasten(t.Context(), e.Server)
	<-e.Server.ReadyNotify()
	client := v3client.New(e.Server)
	t.Cleanup(func() { client.Close() })
	return e.Server, client
}

// writeHistory writes several pages of keys three times, and deletes some. The last key ends with the value last.
func writeHistory(t *testing.T, client *clientv3.Client, last string) (revision int64) {
	const keys = 3 * hashPageSize
	for round := range 3 {
		var puts []clientv3.Op
		for i := range keys {
			puts = append(puts, clientv3.OpPut(fmt.Sprintf("/%04d", i), fmt.Sprint(round)))
		}
		_, err := client.Txn(t.Context()).Then(puts...).Commit()
		expect.NoError(t, err)
	}
	response, err := client.Txn(t.Context()).Then(clientv3.OpDelete("/001", clientv3.WithPrefix()), clientv3.OpPut("/last", last)).Commit()
	expect.NoError(t, err)
	return response.Header.Revision
}

func TestTheHashDependsOnlyOnTheKeysAtItsRevision(t *testing.T) {
	hashOf := func(server *etcdserver.EtcdServer, revision int64) stateHash {
		response, err := maintenanceServer{server: server}.HashKV(t.Context(), &etcdserverpb.HashKVRequest{Revision: revision})
		expect.NoError(t, err)
		return stateHash{revision: response.HashRevision, sum: response.Hash}
	}
	untouched, client := startLoneEtcd(t)
	revision := writeHistory(t, client, "same")
	want := hashOf(untouched, revision)

	compacted, client := startLoneEtcd(t)
	writeHistory(t, client, "same")
	_, err := client.Put(t.Context(), "/0000", "later")
	expect.NoError(t, err)
	_, err = client.Compact(t.Context(), revision, clientv3.WithCompactPhysical())
	expect.NoError(t, err)
	expect.NoError(t, compacted.Defragment())
	if got := hashOf(compacted, revision); got != want {
		t.Errorf("after a later write, a compaction and a defragmentation, the hash is %v, want %v", got, want)
	}
	if _, err := hashState(t.Context(), compacted, revision-1); err == nil {
		t.Error("a revision that is compacted away has a hash")
	}
	if hashOf(untouched, revision+1) == hashOf(compacted, revision+1) {
		t.Error("the hash misses a write that was lost")
	}

	altered, client := startLoneEtcd(t)
	writeHistory(t, client, "sane")
	if hashOf(altered, revision) == want {
		t.Error("the hash misses a changed value on the last page")
	}
}
