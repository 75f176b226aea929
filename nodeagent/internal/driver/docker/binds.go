package docker

import (
	"path/filepath"

	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// BoundPaths returns the sources of the task's bind mounts, and of its local volumes that are bind mounts by another name.
func (d *Driver) BoundPaths(t *driver.Task) []string {
	var paths []string
	for _, m := range t.Spec.GetDocker().GetMounts() {
		path := m.DriverOptions["device"]
		if m.Type == pb.Mount_host {
			path = m.Source
		}
		if filepath.IsAbs(path) {
			paths = append(paths, path)
		}
	}
	return paths
}
