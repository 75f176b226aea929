package verify

import (
	"testing"

	"muster/cluster/internal/etcdnode"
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
		c := comparison{
			copies: len(hashes),
			own:    etcdnode.StateHash{Sum: uint32(hashes[0])},
			others: map[uint64]etcdnode.StateHash{},
		}
		for id, letter := range hashes[1:] {
			if letter != '-' {
				c.others[uint64(id)] = etcdnode.StateHash{Sum: uint32(letter)}
			}
		}

		verdicts := map[string]bool{"confirmed": c.confirmed(), "outvoted": c.outvoted(), "disputed": c.disputed()}
		got := ""
		for verdict, holds := range verdicts {
			if holds {
				got += verdict
			}
		}
		if got != want {
			t.Errorf("%s is %q, want %q", hashes, got, want)
		}
	}
}
