package allocdir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// This file has the mounts that a root agent makes in an alloc's directory. They outlast the agent, and not the host.

// maxSecretFiles bounds the files in a task's secrets directory, each of which takes memory.
const maxSecretFiles = 10_000

// pinNote is the kind of note on which a mount's source is pinned.
const pinNote = "pin"

// SecretsPath returns the task's secrets directory.
func (d TaskDir) SecretsPath() string { return filepath.Join(d.Own, Secrets) }

// CanMountSecrets reports whether the secrets directory is on disk, and has nothing in it that a mount would cover.
func (d TaskDir) CanMountSecrets() bool {
	var own, secrets unix.Stat_t
	if unix.Lstat(d.Own, &own) != nil || unix.Lstat(d.SecretsPath(), &secrets) != nil || own.Dev != secrets.Dev {
		return false
	}
	root, err := os.OpenRoot(d.Own)
	if err != nil {
		return false
	}
	defer root.Close()
	return isEmpty(root, Secrets)
}

// MountSecrets puts the secrets directory in memory, with the owner and the mode that it has.
func (d TaskDir) MountSecrets(mebibytes uint32) error {
	dir, err := os.OpenFile(d.SecretsPath(), os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(dir.Fd()), &stat); err != nil {
		return err
	}

	options := fmt.Sprintf("size=%dm,nr_inodes=%d,mode=%o,uid=%d,gid=%d", max(1, mebibytes), maxSecretFiles, stat.Mode&0o777, stat.Uid, stat.Gid)
	mount := func(options string) error {
		return unix.Mount("muster-secrets", pathOf(dir), "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options)
	}
	err = mount(options + ",noswap")
	if errors.Is(err, unix.EINVAL) { // That option came with Linux 6.4.
		err = mount(options)
	}
	return os.NewSyscallError("mount", err)
}

// UnmountSecrets drops what the task has in memory.
func (d TaskDir) UnmountSecrets() { unmount(d.SecretsPath()) }

// pathOf returns a path that leads to an open file, whatever has become of its name.
func pathOf(file *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(file.Fd())) }

// unmount detaches what is mounted at a path. There may be nothing, and it cannot be busy.
func unmount(path string) { _ = unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) }

func (d TaskDir) notes() Notes { return Dir(filepath.Dir(d.Own)).Notes(filepath.Base(d.Own)) }

// Pin mounts what is now at a name in the shared directory where no task can reach it, and returns that path.
// So a task that swaps the name for a link changes nothing. index tells the task's pins apart.
func (d TaskDir) Pin(name string, index int) (string, error) {
	root, err := os.OpenRoot(d.Shared)
	if err != nil {
		return "", err
	}
	defer root.Close()
	source, err := root.OpenFile(name, unix.O_PATH, 0)
	if err != nil {
		return "", err
	}
	defer source.Close()
	info, err := source.Stat()
	if err != nil {
		return "", err
	}
	if info.Mode().Type() == fs.ModeSymlink {
		return "", fmt.Errorf("%s has just become a link", name)
	}

	if err := d.notes().Create(); err != nil {
		return "", err
	}
	pin := d.notes().Path(pinNote, index)
	unmount(pin) // An earlier attempt's.
	_ = os.Remove(pin)
	if info.IsDir() {
		err = os.Mkdir(pin, 0o700)
	} else {
		err = os.WriteFile(pin, nil, 0o600)
	}
	if err != nil {
		return "", err
	}
	return pin, os.NewSyscallError("mount", unix.Mount(pathOf(source), pin, "", unix.MS_BIND|unix.MS_REC, ""))
}

// unmountAll detaches the task's secrets and its pins.
func (d TaskDir) unmountAll() {
	if os.Geteuid() != 0 {
		return
	}
	d.UnmountSecrets()
	notes, _ := os.ReadDir(string(d.notes())) // Most tasks have none.
	for _, note := range notes {
		if strings.HasPrefix(note.Name(), pinNote+"-") {
			unmount(filepath.Join(string(d.notes()), note.Name()))
		}
	}
}

// tasks returns the directories of the tasks that the alloc has had.
func (d Dir) tasks() []TaskDir {
	entries, _ := os.ReadDir(string(d)) // It may be gone.
	var tasks []TaskDir
	for _, entry := range entries {
		if entry.IsDir() && entry.Name() != Shared && entry.Name() != notesDir {
			tasks = append(tasks, d.Task(entry.Name()))
		}
	}
	return tasks
}

func allTasks(dataDir string) []TaskDir {
	entries, _ := os.ReadDir(string(For(dataDir, ""))) // A node may never have had an alloc.
	var tasks []TaskDir
	for _, entry := range entries {
		tasks = append(tasks, For(dataDir, entry.Name()).tasks()...)
	}
	return tasks
}

// UnmountAll detaches every mount of a node none of whose tasks runs, as a reboot would.
func UnmountAll(dataDir string) {
	for _, task := range allTasks(dataDir) {
		task.unmountAll()
	}
}

// RemoveAllSecrets removes the secrets of every task of a node none of whose tasks runs.
func RemoveAllSecrets(dataDir string) error {
	var errs []error
	for _, task := range allTasks(dataDir) {
		errs = append(errs, task.RemoveSecrets())
	}
	return errors.Join(errs...)
}
