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

// maxCapabilities is how many capabilities the kernel's interface has room for.
const maxCapabilities = 64

// Capabilities returns the numbers of the capabilities in base, less those in
// drop, plus those in add. As in Docker, one that is named takes precedence over ALL.
func Capabilities(base, add, drop []string) (numbers []uint32, err error) {
	for _, name := range slices.Concat(add, drop) {
		if name != capability.All && !slices.Contains(capability.Names, name) {
			return nil, fmt.Errorf("there is no capability %s", name)
		}
	}

	addAll := slices.Contains(add, capability.All)
	dropAll := slices.Contains(drop, capability.All)
	for number, name := range capability.Names {
		keptFromBase := slices.Contains(base, name) && !dropAll
		// What is not asked for by name is left out if this process cannot give it.
		implied := (addAll || keptFromBase) && !slices.Contains(drop, name) && inBoundingSet(number)
		if implied || slices.Contains(add, name) {
			numbers = append(numbers, uint32(number))
		}
	}
	return numbers, nil
}

func inBoundingSet(number int) bool {
	held, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, uintptr(number), 0, 0, 0)
	return held == 1
}

// dropPrivileges changes to the sandbox's user, if it has one. An isolated task
// keeps only the capabilities that it is granted, and can never gain another.
func dropPrivileges(box *pb.Sandbox) error {
	if box.User == nil {
		return nil
	}
	chownStdio(box.User)
	if box.Isolation == nil {
		return setUser(box.User)
	}

	granted := box.Isolation.Capabilities
	if err := limitBoundingSet(granted); err != nil {
		return err
	}
	err := errors.Join(
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
		unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0), // Without this, the change of user clears them all.
		setUser(box.User),
	)
	if err != nil {
		return err
	}
	return setCapabilities(granted)
}

// chownStdio gives the user the standard streams that are pipes or terminals.
// Programs open /dev/stdout anew, which only the owner of such a file may do.
func chownStdio(user *pb.User) {
	for fd := range 3 {
		if isTerminal(fd) || isPipe(fd) {
			_ = unix.Fchown(fd, int(user.Uid), int(user.Gid))
		}
	}
}

func isTerminal(fd int) bool {
	_, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	return err == nil
}

func isPipe(fd int) bool {
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	return err == nil && stat.Mode&unix.S_IFMT == unix.S_IFIFO
}

// limitBoundingSet drops every capability but the granted ones from the bounding set.
func limitBoundingSet(granted []uint32) error {
	for number := range uint32(maxCapabilities) {
		if slices.Contains(granted, number) {
			continue
		}
		// EINVAL means that this kernel has no capability of that number.
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(number), 0, 0, 0); err != nil && !errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("cannot drop capabilities: %w", err)
		}
	}
	return nil
}

// setCapabilities leaves this thread exactly the granted capabilities, and makes them ambient so that they survive the exec.
func setCapabilities(granted []uint32) error {
	var sets [maxCapabilities / 32]unix.CapUserData
	for _, number := range granted {
		set := &sets[number/32]
		set.Permitted |= 1 << (number % 32)
		set.Effective = set.Permitted
		set.Inheritable = set.Permitted
	}

	err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	for _, number := range granted {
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
	err := errors.Join(syscall.Setgroups(groups), syscall.Setgid(int(user.Gid)), syscall.Setuid(int(user.Uid)))
	if err != nil {
		return fmt.Errorf("cannot become user %d: %w", user.Uid, err)
	}
	return nil
}
