package mountpoint

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// tables are the files that say what is mounted, and what should be.
type tables struct {
	mountinfo, fstab string
	units            string // a pattern
}

// hostTables leave out the units in /usr, which a host may have and never use.
var hostTables = tables{mountinfo: "/proc/self/mountinfo", fstab: "/etc/fstab", units: "/etc/systemd/system/*.mount"}

// unescaper undoes the escapes in the paths of fstab and mountinfo.
var unescaper = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// These are the types of an automount. The second is a directory such as /net, whose entries are the mount points.
const (
	automount    = "autofs"
	automountMap = "autofs map"
)

// mounted returns the type of the file system on each mount point. An automount counts only while it has nothing on it.
func (t tables) mounted() (map[string]string, error) {
	content, err := os.ReadFile(t.mountinfo)
	if err != nil {
		return nil, err
	}
	types := map[string]string{}
	// A line is "ID PARENT DEVICE ROOT MOUNTPOINT ... - TYPE SOURCE OPTIONS".
	for line := range strings.Lines(string(content)) {
		before, after, _ := strings.Cut(line, " - ")
		fields := strings.Split(before, " ")
		fsType, _, _ := strings.Cut(after, " ")
		if len(fields) < 5 {
			continue
		}
		point := unescaper.Replace(fields[4])
		if fsType == automount && types[point] != "" {
			continue
		}
		if fsType == automount && strings.Contains(after, ",indirect") {
			fsType = automountMap
		}
		types[point] = fsType
	}
	return types, nil
}

// declaration is a mount point that the host's configuration has.
type declaration struct{ point, file string }

// declared takes a file that cannot be read to declare nothing.
func (t tables) declared() []declaration {
	var all []declaration
	fstab, _ := os.ReadFile(t.fstab)
	for line := range strings.Lines(string(fstab)) {
		fields := strings.Fields(line)
		if len(fields) >= 2 && !strings.HasPrefix(fields[0], "#") && !slices.Contains(fields[2:], "swap") {
			all = append(all, declaration{point: filepath.Clean(unescaper.Replace(fields[1])), file: t.fstab})
		}
	}

	units, _ := filepath.Glob(t.units) // the pattern is valid
	for _, file := range units {
		unit, _ := os.ReadFile(file)
		for line := range strings.Lines(string(unit)) {
			key, value, _ := strings.Cut(line, "=")
			if strings.TrimSpace(key) == "Where" {
				all = append(all, declaration{point: filepath.Clean(strings.TrimSpace(value)), file: file})
			}
		}
	}
	return slices.DeleteFunc(all, func(d declaration) bool { return !filepath.IsAbs(d.point) })
}
