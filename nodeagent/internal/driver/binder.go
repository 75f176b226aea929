package driver

// HostBinder is a Driver whose tasks can name paths of the host to be mounted, besides their volumes.
type HostBinder interface {
	// BoundPaths returns those paths. The task does not start while the file system of one is absent.
	BoundPaths(*Task) []string
}

// MountViewer is a Driver whose tasks are started by a program that may have mounts of its own.
type MountViewer interface {
	// SeesMount reports whether that program finds at a path what the agent has mounted there.
	SeesMount(path string) bool
}
