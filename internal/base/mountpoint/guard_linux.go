package mountpoint

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/renameio/v2"
)

const (
	// maxRemembered bounds the mount points that a guard remembers. The oldest go first.
	maxRemembered = 1000
	// automountPause is how long an automount that has failed is left alone.
	// systemd gives a mount up for good if it fails five times in ten seconds.
	automountPause = 10 * time.Second
)

// Guard checks paths, and remembers the mount points that it has found them under.
type Guard struct {
	memory string // the file that lists those mount points, or empty for none
	tables tables

	mu          sync.Mutex           // guards pausedUntil, and the writing of the file
	pausedUntil map[string]time.Time // by the mount point of an automount
}

// NewGuard returns a guard that keeps what it has seen in the file memory, unless that is empty.
func NewGuard(memory string) *Guard {
	return &Guard{memory: memory, tables: hostTables, pausedUntil: map[string]time.Time{}}
}

// Check returns an error if path, which need not exist, is under a mount point whose file system
// is absent. It sets off an automount, and so may block for as long as a disk or a server does.
func (g *Guard) Check(path string) error {
	if point, paused := g.pausedOver(path); paused {
		return automountError(point)
	}
	path = resolve(path)
	mounted, err := g.tables.mounted()
	if err != nil {
		return err
	}

	current := "/"
	for point := range mounted {
		if contains(point, path) && len(point) > len(current) {
			current = point
		}
	}
	switch {
	case mounted[current] == automount:
		return g.pause(current)
	case mounted[current] == automountMap && path != current:
		entry, _, _ := strings.Cut(strings.TrimPrefix(path, current+"/"), "/")
		return g.pause(filepath.Join(current, entry))
	}

	missing := func(point string) bool { return contains(point, path) && len(point) > len(current) }
	for _, d := range g.tables.declared() {
		// One that is mounted is not looked at, since its server may hang.
		if mounted[d.point] == "" && missing(resolve(d.point)) {
			return fmt.Errorf("nothing is mounted on %s, which is listed in %s", d.point, d.file)
		}
	}
	remembered := g.remembered()
	if i := slices.IndexFunc(remembered, missing); i >= 0 {
		return fmt.Errorf("nothing is mounted on %s any more; mount it, or if it has gone for good, take its line out of %s",
			remembered[i], g.memory)
	}
	if current != "/" && !slices.Contains(remembered, current) {
		g.remember(current)
	}
	return nil
}

func automountError(point string) error { return fmt.Errorf("the automount on %s has failed", point) }

// pause leaves an automount that has failed alone for a while, and returns the error for it.
func (g *Guard) pause(point string) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.pausedUntil[point] = time.Now().Add(automountPause)
	return automountError(point)
}

// pausedOver returns the automount above path that is being left alone, if there is one.
func (g *Guard) pausedOver(path string) (point string, paused bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for point, until := range g.pausedUntil {
		if contains(point, path) && time.Now().Before(until) {
			return point, true
		}
	}
	return "", false
}

func (g *Guard) remembered() (points []string) {
	content, _ := os.ReadFile(g.memory) // without the file, nothing has been seen
	for line := range strings.Lines(string(content)) {
		points = append(points, strings.TrimSuffix(line, "\n"))
	}
	return points
}

// remember adds a line to the file. If the disk fails the path is still fit for use, and the next check tries again.
func (g *Guard) remember(point string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	points := g.remembered()
	if g.memory == "" || slices.Contains(points, point) {
		return
	}
	points = append(points[max(0, len(points)+1-maxRemembered):], point)
	content := strings.Join(points, "\n") + "\n"
	_ = renameio.WriteFile(g.memory, []byte(content), 0o600, renameio.WithTempDir(filepath.Dir(g.memory)))
}

// contains reports whether path is dir or is below it.
func contains(dir, path string) bool {
	return strings.HasPrefix(path+"/", strings.TrimSuffix(dir, "/")+"/")
}

// resolve follows the links in a path as far as that exists, also one that leads to
// nothing. It stops at the first error, so an automount that fails is set off only once.
func resolve(path string) string {
	const maxLinks = 40
	done, rest := "/", strings.Split(path, "/")
	for links := 0; len(rest) > 0 && links < maxLinks; {
		done, rest = filepath.Join(done, rest[0]), rest[1:]
		info, err := os.Lstat(done)
		if err != nil {
			return filepath.Join(done, filepath.Join(rest...))
		}
		if info.Mode().Type() != os.ModeSymlink {
			continue
		}

		links++
		target, _ := os.Readlink(done)
		done, rest = filepath.Dir(done), append(strings.Split(target, "/"), rest...)
		if filepath.IsAbs(target) {
			done = "/"
		}
	}
	_, _ = os.Stat(done + "/.") // looking inside sets off an automount
	return done
}
