package diskuse

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Owners says how to tell which alloc a process belongs to.
type Owners struct {
	// ByPID has the alloc of each task's main process.
	ByPID map[int]string
	// Allocs holds the ids of the allocs. A process that has left its parent is known by the id in its cgroup or its environment.
	Allocs map[string]bool
}

// maxAncestors bounds the search for a process's task, since a pid that is reused meanwhile could close a circle.
const maxAncestors = 256

// Deleted returns, by alloc, the files on the disk of dir that have no name left, and that its processes hold open or mapped.
func Deleted(dir string, owners Owners) map[string]Usage {
	type heldFile struct {
		alloc         string
		device, inode uint64
	}
	counted := map[heldFile]bool{}
	usage := map[string]Usage{}

	processes, _ := os.ReadDir("/proc")
	for _, process := range processes {
		pid, err := strconv.Atoi(process.Name())
		if err != nil {
			continue
		}
		alloc := owners.of(pid)
		if alloc == "" {
			continue
		}
		for _, path := range append(deletedIn(procPath(pid, "fd")), deletedIn(procPath(pid, "map_files"))...) {
			var stat unix.Stat_t
			if unix.Stat(path, &stat) != nil || stat.Nlink > 0 || !SameDisk(path, dir) {
				continue
			}
			file := heldFile{alloc: alloc, device: stat.Dev, inode: stat.Ino}
			if !counted[file] {
				counted[file] = true
				usage[alloc] = usage[alloc].Plus(Usage{Bytes: stat.Blocks * blockSize, Inodes: 1})
			}
		}
	}
	return usage
}

// deletedIn returns those of the links in a directory of /proc that say their file is deleted.
func deletedIn(dir string) (paths []string) {
	links, _ := os.ReadDir(dir)
	for _, link := range links {
		path := filepath.Join(dir, link.Name())
		if target, _ := os.Readlink(path); strings.HasSuffix(target, " (deleted)") {
			paths = append(paths, path)
		}
	}
	return paths
}

// of returns the alloc of a process, or "".
func (o Owners) of(pid int) string {
	ancestor := pid
	for i := 0; i < maxAncestors && ancestor > 1; i++ {
		if alloc := o.ByPID[ancestor]; alloc != "" {
			return alloc
		}
		ancestor = parentOf(ancestor)
	}

	cgroups, _ := os.ReadFile(procPath(pid, "cgroup"))
	for name := range strings.SplitSeq(string(cgroups), "/") {
		if alloc, _, _ := strings.Cut(name, "."); o.Allocs[alloc] {
			return alloc
		}
	}

	environment, _ := os.ReadFile(procPath(pid, "environ"))
	for variable := range strings.SplitSeq(string(environment), "\x00") {
		if alloc, ok := strings.CutPrefix(variable, "MUSTER_ALLOC_ID="); ok && o.Allocs[alloc] {
			return alloc
		}
	}
	return ""
}

// parentOf returns zero if the process is gone.
func parentOf(pid int) int {
	line, _ := os.ReadFile(procPath(pid, "stat"))
	// The program's name is in parentheses, and is followed by the state and then the parent.
	fields := bytes.Fields(line[bytes.LastIndexByte(line, ')')+1:])
	if len(fields) < 2 {
		return 0
	}
	parent, _ := strconv.Atoi(string(fields[1]))
	return parent
}

func procPath(pid int, name string) string { return filepath.Join("/proc", strconv.Itoa(pid), name) }
