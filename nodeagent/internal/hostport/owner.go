package hostport

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
)

// Ownership says whether some processes have a socket open.
type Ownership int

const (
	// NotOwned means that none of them has.
	NotOwned Ownership = iota
	// Unknown means that one which the agent may not look into could have.
	Unknown
	// Owned means that one of them has.
	Owned
)

// OwnedBy says whether any of the processes has any of the sockets open.
func OwnedBy(pids []int, sockets []Socket) Ownership {
	links := map[string]bool{}
	for _, s := range sockets {
		links[fmt.Sprintf("socket:[%d]", s.Inode)] = true
	}

	result := NotOwned
	for _, pid := range pids {
		found, err := hasOpen(pid, links)
		if found {
			return Owned
		}
		if errors.Is(err, fs.ErrPermission) && couldHaveMade(pid, sockets) {
			result = Unknown
		}
	}
	return result
}

// hasOpen reports whether one of a process's descriptors links to any of those targets.
func hasOpen(pid int, links map[string]bool) (bool, error) {
	path := procPath(pid, "fd/")
	dir, err := os.Open(path)
	if err != nil {
		return false, err
	}
	defer dir.Close()

	// A listener is mostly among the first of what may be very many descriptors.
	for {
		names, _ := dir.Readdirnames(64)
		if len(names) == 0 {
			return false, nil
		}
		for _, name := range names {
			target, err := os.Readlink(path + name)
			if links[target] || errors.Is(err, fs.ErrPermission) {
				return err == nil, err
			}
		}
	}
}

// couldHaveMade judges by users alone whether a process could have made one of the sockets.
// One of another user than the agent's may have been root at the time.
func couldHaveMade(pid int, sockets []Socket) bool {
	status, err := os.ReadFile(procPath(pid, "status"))
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	// The descriptors of a process that has exited are closed to all but root, and there are none.
	if !strings.Contains(string(status), "\nVmSize:") {
		return false
	}
	_, rest, _ := strings.Cut(string(status), "\nUid:")
	line, _, _ := strings.Cut(rest, "\n")
	users := strings.Fields(line)

	otherUser := !slices.Contains(users, strconv.Itoa(os.Geteuid()))
	return slices.ContainsFunc(sockets, func(s Socket) bool {
		madeAsRoot := s.UID == 0 && otherUser
		return madeAsRoot || slices.Contains(users, strconv.Itoa(int(s.UID)))
	})
}

// Family returns a process and its descendants, or nil if the agent cannot see it.
func Family(pid int) []int {
	var family []int
	for queue := []int{pid}; len(queue) > 0; queue = queue[1:] {
		threads, err := os.ReadDir(procPath(queue[0], "task"))
		if err != nil {
			continue
		}
		family = append(family, queue[0])
		for _, thread := range threads {
			children, _ := os.ReadFile(procPath(queue[0], "task/"+thread.Name()+"/children"))
			queue = append(queue, parsePids(strings.Fields(string(children)))...)
		}
	}
	return family
}

// AllProcesses returns the processes that the agent can see.
func AllProcesses() []int {
	dir, err := os.Open("/proc")
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(0)
	return parsePids(names)
}

func parsePids(words []string) []int {
	var pids []int
	for _, word := range words {
		if pid, err := strconv.Atoi(word); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

func procPath(pid int, file string) string { return "/proc/" + strconv.Itoa(pid) + "/" + file }
