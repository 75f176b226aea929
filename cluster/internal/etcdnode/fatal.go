package etcdnode

import (
	"fmt"
	"strings"
	"syscall"

	"go.etcd.io/etcd/server/v3/storage/backend"
	"golang.org/x/sys/unix"
)

// fatalError tells a person why etcd cannot run on this directory, and what to do.
func (d Dir) fatalError(cause string) error {
	return fmt.Errorf("etcd cannot go on: %s. %s", cause, d.diagnose(cause))
}

// diagnose goes by the text of the cause, since etcd and bbolt turn most errors into text.
func (d Dir) diagnose(cause string) string {
	is := func(errno syscall.Errno) bool { return strings.Contains(cause, errno.Error()) }
	const intact = "Its data is intact, and tasks keep running. "
	switch {
	case is(unix.ENOMEM):
		return intact + explainAddressSpace()
	case is(unix.ENODEV):
		return intact + fmt.Sprintf("The file system of %s cannot map files into memory; choose another with --data-dir", d)
	case is(unix.EMFILE), is(unix.ENFILE):
		return intact + "Raise the limit on open files (`ulimit -n`, or LimitNOFILE in a systemd unit), and start again"
	case is(unix.EACCES), is(unix.EPERM):
		return intact + fmt.Sprintf("Give %s and all that is in it to the agent's user, and start again", d)
	case is(unix.ENOSPC), is(unix.EDQUOT):
		return fmt.Sprintf("The disk of %s is full. Tasks keep running. Free some space and start again", d)
	}
	return fmt.Sprintf("Its disk is full or failing, or its data in %s is damaged. Tasks keep running. "+
		"Free some space and start again; or move that directory away, and if other members are up start again, "+
		"or else use `muster cluster restore`", d)
}

// explainAddressSpace says why the kernel has refused to map the database, and what to do.
func explainAddressSpace() string {
	need := fmt.Sprintf("It cannot map its database, which takes at least %d GiB of address space, though not of memory",
		backend.InitialMmapSize>>30)

	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_AS, &limit); err != nil || limit.Cur == unix.RLIM_INFINITY {
		return need + ". See that the host has memory free and that vm.max_map_count is not used up, and start again"
	}
	return fmt.Sprintf("%s, and this process is limited to %d MiB. Lift that limit (`ulimit -v unlimited`, "+
		"or LimitAS=infinity in a systemd unit), and start again; to bound memory, use a cgroup's limit, such as MemoryMax",
		need, limit.Cur>>20)
}
