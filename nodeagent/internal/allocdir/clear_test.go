package allocdir

import (
	"os"
	"path/filepath"
	"testing"

	"muster/internal/testing/expect"
)

func TestClearRecordsThatItRemovedTheLogs(t *testing.T) {
	for size, want := range map[int]bool{100: false, 2 * keptLogBytes: true} {
		d := For(t.TempDir(), "aa")
		expect.NoError(t, os.MkdirAll(d.Logs(), 0o755))
		expect.NoError(t, os.WriteFile(filepath.Join(d.Logs(), "main.stdout.0"), make([]byte, size), 0o644))
		for _, part := range []Part{AllButData, Everything} {
			expect.NoError(t, d.Clear(t.Context(), part))
			if got := d.LogsCleared(); got != want {
				t.Errorf("with a log of %d bytes, LogsCleared is %t", size, got)
			}
		}
	}
}
