package sandbox

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"muster/internal/job/capability"
	"muster/pb"
)

// Capabilities returns the numbers of what is left of base after drop, and of add. As
// in Docker, a name counts for more than ALL.
func Capabilities(base, add, drop []string) (numbers []uint32, err error) {
	for _, name := range slices.Concat(add, drop) {
		if name != capability.All && !slices.Contains(capability.Names, name) {
			return nil, fmt.Errorf("there is no capability %s", name)
		}
	}
	for number, name := range capability.Names {
		held, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, uintptr(number), 0, 0, 0)
		implied := held == 1 && (slices.Contains(add, capability.All) || slices.Contains(base, name) && !slices.Contains(drop, capability.All))
		if slices.Contains(add, name) || implied && !slices.Contains(drop, name) {
			numbers = append(numbers, uint32(number))
		}
	}
	return numbers, nil
}

func pin(cores []uint32) error {
	if len(cores) == 0 {
		return nil
	}
	var set unix.CPUSet
	for _, core := range cores {
		set.Set(int(core))
	}
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return fmt.Errorf("cannot pin the task to the cores %v: %w", cores, err)
	}
	return nil
}

// assume takes on the sandbox's user, and in isolation gives up all other rights for good.
func assume(box *pb.Sandbox) error {
	user := box.User
	if user == nil {
		return nil
	}
	// Programs open /dev/stdout anew, which the pipe's or the terminal's owner must allow.
	for fd := range 3 {
		var stat unix.Stat_t
		if _, notTerminal := unix.IoctlGetTermios(fd, unix.TCGETS); notTerminal == nil || unix.Fstat(fd, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFIFO {
			_ = unix.Fchown(fd, int(user.Uid), int(user.Gid))
		}
	}
	if box.Isolation == nil {
		return setUser(user)
	}
	kept := box.Isolation.Capabilities
	for number := range uint32(64) {
		if slices.Contains(kept, number) {
			continue
		}
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(number), 0, 0, 0); err != nil && !errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("cannot drop capabilities: %w", err)
		}
	}
	if err := errors.Join(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0), setUser(user)); err != nil {
		return err
	}
	var sets [2]unix.CapUserData
	for _, number := range kept {
		set := &sets[number/32]
		set.Permitted |= 1 << (number % 32)
		set.Effective, set.Inheritable = set.Permitted, set.Permitted
	}
	err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	for _, number := range kept {
		err = errors.Join(err, unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, uintptr(number), 0, 0))
	}
	if err != nil {
		return fmt.Errorf("cannot give the task its capabilities, which the agent must have itself: %w", err)
	}
	return nil
}

func setUser(user *pb.User) error {
	var groups []int
	for _, g := range user.Groups {
		groups = append(groups, int(g))
	}
	if err := errors.Join(syscall.Setgroups(groups), syscall.Setgid(int(user.Gid)), syscall.Setuid(int(user.Uid))); err != nil {
		return fmt.Errorf("cannot become user %d: %w", user.Uid, err)
	}
	return nil
}
