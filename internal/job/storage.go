package job

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// This file holds where a group keeps files: its disk, its volumes, and the paths in its tasks' directories.

// directoryVariable matches the variable for one of a task's directories at the start of a path.
var directoryVariable = regexp.MustCompile(`^/*\$\{(?:NOMAD|MUSTER)_(TASK|SECRETS|ALLOC)_DIR\}`)

// StartsInTaskDir reports whether a path starts with the variable for one of a
// task's own directories, such as ${NOMAD_TASK_DIR}.
func StartsInTaskDir(path string) bool { return directoryVariable.MatchString(path) }

// taskPath returns a path in the stored form that spec.proto describes. An
// absolute path starts at the task's directory too.
func (s scope) taskPath(field, typed string) string {
	text := typed
	if m := directoryVariable.FindStringSubmatch(text); m != nil {
		directories := map[string]string{"TASK": "local", "SECRETS": "secrets", "ALLOC": "../alloc"}
		text = directories[m[1]] + text[len(m[0]):]
	}

	text = path.Clean(strings.TrimLeft(text, "/"))
	switch {
	case text == "../alloc" || strings.HasPrefix(text, "../alloc/"):
		return strings.TrimPrefix(text, "../")
	case text == ".." || strings.HasPrefix(text, "../"):
		s.errorf(field, `%q leaves the task's directory; use a path such as "local/NAME", `+
			`or "${NOMAD_ALLOC_DIR}/NAME" for what the group shares`, typed)
	}
	return text
}

// filePath is taskPath for what must be a file.
func (s scope) filePath(field, typed string) string {
	text := s.taskPath(field, typed)
	if slices.Contains([]string{".", "local", "secrets", "alloc", "tmp"}, text) {
		s.errorf(field, `%s must name a file, such as "local/app.conf", and %q is a directory`, s.name(field), typed)
	}
	return text
}

// isAbsolute reports whether a path is absolute, or may be once the node has resolved it.
func isAbsolute(text string) bool { return path.IsAbs(text) || strings.HasPrefix(text, "${") }

func (s scope) completeStorage(g *pb.Group) {
	if disk := g.EphemeralDisk; !disk.GetSticky() && disk.GetSize() == 0 {
		g.EphemeralDisk = nil
	}

	names := NameSet{}
	for i, v := range g.Volumes {
		volume := s.element("volumes", i, v)
		volume.checkName("volume", v.Name, names)
		if !volume.setting(self).Incomplete && volume.require("source") {
			volume.checkResolved("source", v.Source)
		}
	}
}

func (s scope) completeVolumeMount(g *pb.Group, t *pb.Task, m *pb.VolumeMount) {
	if s.require("volume") {
		volume := s.requireVolume(g, m.Volume)
		m.ReadOnly = m.ReadOnly || volume.GetReadOnly()
	}

	if s.require("destination") {
		inTask := s.taskPath("destination", m.Destination)
		switch {
		case inTask == ".":
			s.errorf("destination", `destination must be a directory such as "/data"`)
		case StartsInTaskDir(m.Destination) || !IsUnresolved(m.Destination):
			m.Destination = "/" + inTask
		}
	}

	if t.Driver != nil && !driverOf(t).ownFiles {
		s.errorf(self, "%s cannot mount a volume; use exec or docker, or the volume's path on the host", t.DriverName())
	}
}

// requireVolume returns the group's volume of that name, or reports that there is none.
func (s scope) requireVolume(g *pb.Group, name string) *pb.Volume {
	var names []string
	for _, v := range g.Volumes {
		if v.Name == name {
			return v
		}
		names = append(names, v.Name)
	}
	hint := textfmt.Suggest(name, names, `; add it to the group: volume "NAME" { source = "..." }`)
	s.errorf("volume", "the group has no volume %q%s", name, hint)
	return nil
}
