package etcdnode

import (
	"os"
	"testing"

	"muster/internal/testing/expect"
)

func TestTheMarkOnlyRisesAndAGarbledOneReadsAsNone(t *testing.T) {
	mark := Dir(t.TempDir()).logMark()
	for _, garbled := range []string{"", "\x00\x00\x00\x00", "99999999999999999999\n"} {
		expect.NoError(t, os.WriteFile(string(mark), []byte(garbled), 0o600))
		if got := mark.read(); got != 0 {
			t.Errorf("%q reads as %d", garbled, got)
		}

		for _, index := range []uint64{9, 1000, 12} {
			expect.NoError(t, mark.raise(index))
		}
		if got := mark.read(); got != 1000 {
			t.Errorf("over %q the mark is %d, want 1000", garbled, got)
		}
	}
}
