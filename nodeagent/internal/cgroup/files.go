package cgroup

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// mkdir makes a directory unless it exists.
func mkdir(dir string) error {
	if err := os.Mkdir(dir, 0o755); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// writeFile writes to a control file. It avoids os.File, which takes five more system calls to be set up for polling.
func writeFile(path, value string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	defer unix.Close(fd)

	for {
		_, err := unix.Write(fd, []byte(value))
		if err == nil {
			return nil
		}
		// Setting a limit fails with EINTR if any signal arrives, as SIGCHLD does whenever another task ends.
		if !errors.Is(err, unix.EINTR) {
			return &fs.PathError{Op: "write", Path: path, Err: err}
		}
	}
}

// readFile returns the text of a control file, or as much as can be read. It avoids os.File as writeFile does.
func readFile(path string) string {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)

	var text strings.Builder
	var chunk [1024]byte
	for {
		n, err := unix.Read(fd, chunk[:])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if n <= 0 {
			return text.String()
		}
		text.Write(chunk[:n])
	}
}

func fileHasWord(path, word string) bool {
	return slices.Contains(strings.Fields(readFile(path)), word)
}
