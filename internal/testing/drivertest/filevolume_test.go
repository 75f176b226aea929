package drivertest

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// A run's volumes are put on disk before it succeeds, and a volume may be one file, such as a daemon's socket.
func TestARunSucceedsWithAVolumeThatIsNoDirectory(t *testing.T) {
	t.Parallel()
	needRoot(t)
	kinds := map[string]uint32{"file": unix.S_IFREG, "socket": unix.S_IFSOCK, "pipe": unix.S_IFIFO}
	dir := rig.TempDir(t)
	var flags []string
	for name, kind := range kinds {
		path := filepath.Join(dir, name)
		expect.NoError(t, unix.Mknod(path, kind, 0))
		expect.NoError(t, os.Chmod(path, 0o666))
		flags = append(flags, "--host-volume", name+"="+path)
	}
	c := rig.StartWithEngine(t, 1, flags...)

	for _, driver := range []string{docker, exec} {
		for name := range kinds {
			parallel(t, driver+"/"+name, func(t *testing.T) {
				volume := `volume "v" {` + "\ntype = \"host\"\nsource = \"" + name + "\"\n}"
				mount := "volume_mount {\nvolume = \"v\"\ndestination = \"/mounted\"\n}"
				runBatch(t, c, volume, task{driver: driver, script: "test -w /mounted", settings: mount}).Exits(0)
			})
		}
	}
}
