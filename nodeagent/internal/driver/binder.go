package driver

// HostBinder is a Driver whose tasks can name paths of the host to be mounted, besides their volumes.
type HostBinder interface {
	// BoundPaths returns those paths. The task does not start while the file system of one is absent.
	BoundPaths(*Task) []string
}
