package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"muster/pb"
)

// LookPath returns the path of the request's program as this process sees it. It
// looks in the task's own directories, and then along the task's PATH.
func LookPath(req *pb.StartRequest) (string, error) {
	if err := checkWorkDir(req.Dir); err != nil {
		return "", err
	}
	command := req.Argv[0]
	dirs, where := searchDirs(req)

	var unusable error // about the last file of that name that cannot be run
	for _, dir := range dirs {
		path := filepath.Join(dir, command)
		info, err := os.Stat(path)
		if errors.Is(err, fs.ErrPermission) && len(dirs) == 1 {
			return "", fmt.Errorf("cannot run %s: permission denied", path)
		}
		if err != nil || info.IsDir() || !filepath.IsAbs(path) {
			continue
		}
		if info.Mode()&0o111 != 0 {
			return path, nil
		}
		unusable = fmt.Errorf("cannot run %s: it is not executable", path)
	}
	if unusable != nil {
		return "", unusable
	}

	var hint string
	if strings.Contains(command, " ") {
		hint = "; give its arguments apart from it: in args in a job file, and outside the quotes on a command line"
	}
	return "", fmt.Errorf("the program %q was not found %s%s", command, where, hint)
}

func checkWorkDir(dir string) error {
	info, err := os.Stat(dir)
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("the task's user may not enter %s, or a directory above it", dir)
	}
	if err != nil || !info.IsDir() {
		return fmt.Errorf("the work_dir %s is not a directory on this node", dir)
	}
	return nil
}

// searchDirs returns the directories in which to look for the request's program, and how an error describes them.
func searchDirs(req *pb.StartRequest) (dirs []string, where string) {
	command := req.Argv[0]
	if filepath.IsAbs(command) {
		return []string{"/"}, "on this node"
	}
	dirs = req.Sandbox.Search
	if strings.Contains(command, "/") {
		return dirs, "in the task's directory"
	}
	for _, variable := range req.Env {
		if path, ok := strings.CutPrefix(variable, "PATH="); ok {
			dirs = slices.Concat(dirs, filepath.SplitList(path))
		}
	}
	return dirs, "in the PATH of this node"
}

// ExplainExecError turns the error from the exec of a program that LookPath has found into one that a person can act on.
func ExplainExecError(path string, err error) error {
	switch {
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("cannot run %s: the interpreter that it names is missing "+
			"(a #! line saved on Windows ends in a stray carriage return)", path)
	case errors.Is(err, unix.EAGAIN):
		return fmt.Errorf("cannot run %s: this node's tasks have as many processes as they may; stop the one that has too many", path)
	case errors.Is(err, unix.ENOEXEC):
		return fmt.Errorf("cannot run %s: it is not a program for this machine, or a script without a #! line", path)
	}
	return fmt.Errorf("cannot run %s: %w", path, err)
}
