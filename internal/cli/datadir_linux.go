package cli

import (
	"fmt"
	"os"
	"path/filepath"

	"muster/internal/base/mountpoint"
	"muster/nodeagent"
)

// checkDataDirMounted keeps a node from starting afresh on the bare mount point of its data directory. The
// error is no mistake in the config, so a service manager tries again until the file system has come.
func checkDataDirMounted(dataDir string) error {
	path, err := filepath.Abs(dataDir)
	if err != nil {
		return err
	}
	// Where the directory was mounted can only be remembered outside of it, in a place that systemd provides.
	memory := ""
	if dirs := filepath.SplitList(os.Getenv("STATE_DIRECTORY")); len(dirs) > 0 {
		memory = filepath.Join(dirs[0], "mounts")
	}

	err = mountpoint.NewGuard(memory).Check(path)
	if err != nil && !nodeagent.HasRun(path) {
		return fmt.Errorf("cannot use the data directory %s yet: %w", path, err)
	}
	return nil
}
