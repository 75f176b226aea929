package allocrunner

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
)

// secretsHook puts a task's secrets directory in memory, if the agent is root. It has room for as
// much as the task's memory. taskDirHook makes the directory before it, and removes it at the end.
type secretsHook struct {
	noHook
	config *Config
}

func (h secretsHook) prepareTask(_ context.Context, a *attempt) error {
	if os.Geteuid() != 0 || !a.dir.CanMountSecrets() {
		return nil
	}
	if err := h.forgetArtifacts(a); err != nil {
		return err
	}

	err := a.dir.MountSecrets(a.spec.Resources.GetMemory())
	if viewer, ok := a.driver.Driver.(driver.MountViewer); ok && err == nil && !viewer.SeesMount(a.dir.SecretsPath()) {
		a.dir.UnmountSecrets()
		err = errors.New("the container engine does not see the agent's mounts")
	}
	if err != nil {
		h.config.warnOfSecretsOnDisk.Do(func() { h.config.Log.Warn("tasks' secrets directories are on disk", "cause", err) })
	}
	return nil
}

// forgetArtifacts has those fetched again that were in the directory, and have gone with a reboot.
func (h secretsHook) forgetArtifacts(a *attempt) error {
	for i, artifact := range a.spec.Artifacts {
		root, name := a.dir.Split(a.env.Expand(artifact.Destination))
		if root != a.dir.Own || !strings.HasPrefix(name+"/", allocdir.Secrets+"/") {
			continue
		}
		err := os.Remove(h.config.dir(a.alloc.ID()).Notes(a.spec.Name).Path(fetchedNote, i))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
