package allocrunner

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/taskenv"
	"muster/pb"
)

// These are the settings that mean the same in the config of any driver that has them.
type (
	commandConfig    interface{ GetCommand() string }
	entrypointConfig interface{ GetEntrypoint() []string }
	workDirConfig    interface{ GetWorkDir() string }
	mountsConfig     interface{ GetMounts() []*pb.Mount }
)

// commandsOf returns the programs that a task's resolved config names.
func commandsOf(spec *pb.Task) []string {
	var commands []string
	if c, ok := spec.DriverConfig().(entrypointConfig); ok && len(c.GetEntrypoint()) > 0 {
		commands = append(commands, c.GetEntrypoint()[0])
	}
	if c, ok := spec.DriverConfig().(commandConfig); ok && c.GetCommand() != "" {
		commands = append(commands, c.GetCommand())
	}
	return commands
}

// makeExecutable lets a task run a command that is a file in its own directories. Archives,
// templates and payloads often come without that permission. spec is resolved in env.
func (s *taskSnapshot) makeExecutable(spec *pb.Task, env *taskenv.Env, command string) {
	hasInputs := func(t *pb.Task) bool { return len(t.Artifacts) > 0 || len(t.Templates) > 0 || t.PayloadFile != "" }
	if !slices.ContainsFunc(s.alloc.Group.Tasks, hasInputs) {
		return
	}

	// A program that can be run as it is keeps its place: local/nginx may well be the config of /usr/sbin/nginx.
	var found string
	for _, seen := range s.commandPaths(spec, env, command) {
		path, own := s.ownPath(spec, seen)
		var info os.FileInfo
		if own {
			info = s.dir.Stat(path)
		}
		if info == nil && s.driver.Filesystem != driver.ImageFilesystem {
			own = false
			info, _ = os.Stat(seen)
		}
		switch {
		case info == nil || !info.Mode().IsRegular():
		case info.Mode()&0o111 != 0:
			return
		case own:
			found = cmp.Or(found, path)
		}
	}
	if found != "" {
		_ = s.dir.MakeExecutable(found) // If this fails, the start says that the file is not executable.
	}
}

// commandPaths returns where a command is looked for, in order, as the task sees those paths.
func (s *taskSnapshot) commandPaths(spec *pb.Task, env *taskenv.Env, command string) []string {
	if filepath.IsAbs(command) {
		return []string{filepath.Clean(command)}
	}
	home := "/"
	if s.driver.Filesystem == driver.HostFilesystem {
		home = s.dir.Own
	}
	workDir := home
	if c, ok := spec.DriverConfig().(workDirConfig); ok {
		workDir = cmp.Or(c.GetWorkDir(), home)
	}

	var dirs []string
	bare := !strings.Contains(command, "/")
	if s.driver.Filesystem != driver.ImageFilesystem {
		dirs = []string{filepath.Join(home, allocdir.Local), home, workDir}
	} else if !bare {
		dirs = []string{workDir}
	}
	if path, _ := env.Lookup("PATH"); bare {
		dirs = append(dirs, filepath.SplitList(path)...)
	}

	var paths []string
	for _, dir := range dirs {
		if filepath.IsAbs(dir) {
			paths = append(paths, filepath.Join(dir, command))
		}
	}
	return paths
}

// ownPath turns a path as the task sees it into one in its directories, as a job file would
// give that. It returns false for a path that is the host's or the image's.
func (s *taskSnapshot) ownPath(spec *pb.Task, seen string) (string, bool) {
	// These map what the task sees to its directories. The longest that matches holds.
	var sources map[string]string
	switch s.driver.Filesystem {
	case driver.HostFilesystem:
		sources = map[string]string{s.dir.Own: ".", s.dir.Shared: allocdir.Shared}
	case driver.OverlayFilesystem:
		sources = map[string]string{"/": "."}
	case driver.ImageFilesystem:
		sources = map[string]string{}
		for _, name := range []string{allocdir.Local, allocdir.Secrets, allocdir.Shared} {
			sources["/"+name] = name
		}
	}
	if c, ok := spec.DriverConfig().(mountsConfig); ok {
		for _, mount := range c.GetMounts() {
			if mount.Type == pb.Mount_task {
				sources[filepath.Join("/", mount.Target)] = mount.Source
			}
		}
	}

	for dir := seen; ; dir = filepath.Dir(dir) {
		if source, ok := sources[dir]; ok {
			return filepath.Join(source, strings.TrimPrefix(seen, dir)), true
		}
		if dir == "/" {
			return "", false
		}
	}
}
