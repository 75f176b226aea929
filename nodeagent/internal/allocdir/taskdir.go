package allocdir

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"muster/pb"
)

// TaskDir is the pair of directories that one task can write to. Only the agent
// can replace Shared or Own, but anything inside them may be a planted link.
type TaskDir struct {
	Shared string // the group's, which tasks know as alloc
	Own    string // holds local, secrets and tmp
}

// Logs returns the directory that holds the output of all the alloc's tasks.
func (d TaskDir) Logs() string { return filepath.Join(d.Shared, "logs") }

// ResolvConf returns the path of the task's own resolv.conf, which is out of its reach.
func (d TaskDir) ResolvConf() string { return d.Own + ".resolv.conf" }

// Hosts returns the path of the task's own hosts file, which is beside that.
func (d TaskDir) Hosts() string { return d.Own + ".hosts" }

// Split takes a path as a job file gives it, and returns the directory that it is
// in and the rest of it. The rest may lead out, so it is only for use with an os.Root.
func (d TaskDir) Split(path string) (root, rest string) {
	path = filepath.Clean(path)
	for _, shared := range []string{Shared, "../" + Shared} {
		if rest, ok := strings.CutPrefix(path+"/", shared+"/"); ok {
			return d.Shared, filepath.Clean("./" + rest)
		}
	}
	return d.Own, path
}

// RemoveSecrets removes the task's secrets directory, and the mounts that the agent has made for it.
func (d TaskDir) RemoveSecrets() error {
	d.unmountAll()
	return os.RemoveAll(d.SecretsPath())
}

// Access says who must be able to use a task's directories, besides the agent's user.
type Access struct {
	// OpenShared opens the shared directory to all users, for a group whose tasks may have several.
	OpenShared bool
	// OpenOwn opens the task's own directories to all users, for a user that only an image knows.
	OpenOwn bool
	// Owner, unless it is nil or OpenOwn is set, is given the task's own directories.
	Owner *pb.User
}

// permissions are the mode and owner of one directory. The zero value leaves it as it was created.
type permissions struct {
	mode  fs.FileMode
	owner *pb.User
}

// Build makes the task's directories, and the alloc's if that is missing. It can
// be repeated, and then replaces whatever a task has put in the place of one.
func (d TaskDir) Build(access Access) error {
	if err := Dir(filepath.Dir(d.Own)).Create(); err != nil {
		return err
	}

	everyone := permissions{mode: 0o777}
	var shared, own, secret permissions
	if access.OpenShared {
		shared = everyone
	}
	switch {
	case access.OpenOwn:
		own, secret = everyone, everyone
	case access.Owner != nil:
		own = permissions{mode: 0o755, owner: access.Owner}
		secret = permissions{mode: 0o700, owner: access.Owner}
	}

	return errors.Join(
		buildTree(d.Shared, shared, map[string]permissions{"data": shared, "logs": shared, "tmp": shared}),
		buildTree(d.Own, own, map[string]permissions{Local: own, Secrets: secret, "tmp": own}),
	)
}

// buildTree makes a directory and its children.
func buildTree(dir string, top permissions, children map[string]permissions) error {
	if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()

	for name, child := range children {
		mode := fs.FileMode(0o755)
		if name == Secrets {
			mode = 0o700
		}
		if err := ensureDir(root, name, mode); err != nil {
			return err
		}
		if err := child.apply(root, name); err != nil {
			return err
		}
	}
	return top.apply(root, ".")
}

// ensureDir makes a directory, in the place of any link or file that an earlier attempt has left.
func ensureDir(root *os.Root, name string, mode fs.FileMode) error {
	if err := root.Mkdir(name, mode); !errors.Is(err, fs.ErrExist) {
		return err
	}
	if info, err := root.Lstat(name); err == nil && info.IsDir() {
		return nil
	}
	if err := root.Remove(name); err != nil {
		return err
	}
	return root.Mkdir(name, mode)
}

// apply works on an open descriptor, so that a task cannot swap the directory for a link meanwhile.
func (p permissions) apply(root *os.Root, name string) error {
	if p.mode == 0 {
		return nil
	}
	dir, err := root.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close()

	if p.owner != nil {
		err = dir.Chown(int(p.owner.Uid), int(p.owner.Gid))
	}
	return errors.Join(err, dir.Chmod(p.mode))
}
