package filewatch

import (
	"os"
	"path/filepath"
	"testing"

	"muster/internal/testing/expect"
)

func TestAllWhoStillWaitForADirectoryAreWoken(t *testing.T) {
	var w Watcher
	defer w.Close()
	dir := t.TempDir()
	first, _ := w.Changed(dir)
	stopped, stop := w.Changed(dir)
	last, _ := w.Changed(dir)
	stop()

	expect.NoError(t, os.WriteFile(filepath.Join(dir, "log"), []byte("x"), 0o600))
	<-first
	<-last
	select {
	case <-stopped:
		t.Error("a watch has fired after its stop")
	default:
	}
}

func TestAPathThatIsMissingOrRemovedWakesItsWatcher(t *testing.T) {
	var w Watcher
	defer w.Close()
	dir := t.TempDir()
	removed, _ := w.Changed(dir)
	expect.NoError(t, os.Remove(dir))
	missing, _ := w.Changed(dir)
	<-removed
	<-missing
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.waiting) > 0 {
		t.Errorf("%d watches are left", len(w.waiting))
	}
}
