package keeper

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"muster/pb"
)

// maxSpareFIFOs is how many pairs of FIFOs are kept for reuse. Making a file costs more
// than all else that the keeper does for a start, so an ended task's pair goes to the next.
const maxSpareFIFOs = 1000

// fifoDir holds the pairs of FIFOs, as NAME.stdout and NAME.stderr.
func fifoDir(dataDir string) string { return filepath.Join(dataDir, "fifo") }

func (p *process) fifoPath(stream pb.LogCursor_Stream) string {
	return filepath.Join(fifoDir(p.keeper.dataDir), p.record.Load().Fifos+"."+stream.String())
}

// takeFIFOs returns the name of a spare pair, or a new name.
func (k *keeper) takeFIFOs() string {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.spareFIFOs) == 0 {
		return rand.Text()
	}
	last := len(k.spareFIFOs) - 1
	name := k.spareFIFOs[last]
	k.spareFIFOs = k.spareFIFOs[:last]
	return name
}

// makeFIFOs makes the attempt's pair, unless it has a spare one or needs none.
func (p *process) makeFIFOs() error {
	if p.record.Load().Logs.GetDisabled() {
		return nil
	}
	for _, stream := range outputStreams {
		path := p.fifoPath(stream)
		if err := unix.Mkfifo(path, 0o600); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("making %s: %w", path, err)
		}
	}
	return nil
}

// releaseFIFOs makes the attempt's FIFOs spare, or removes them. They are reused only
// if the attempt had a cgroup, as nothing else proves that no process is left to write to them.
func (p *process) releaseFIFOs() {
	k := p.keeper
	k.mu.Lock()
	reuse := p.tree.group != "" && len(k.spareFIFOs) < maxSpareFIFOs
	if reuse {
		k.spareFIFOs = append(k.spareFIFOs, p.record.Load().Fifos)
	}
	k.mu.Unlock()
	if reuse {
		return
	}

	for _, stream := range outputStreams {
		_ = os.Remove(p.fifoPath(stream)) // There are none if the task's logs are off.
	}
}

// removeUnusedFIFOs removes all FIFOs but those of the inherited attempts that have not ended.
func (k *keeper) removeUnusedFIFOs(inherited map[string]*pb.Process) {
	inUse := map[string]bool{}
	for _, record := range inherited {
		if record.Exit == nil {
			inUse[record.Fifos] = true
		}
	}

	dir := fifoDir(k.dataDir)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if name, _, _ := strings.Cut(entry.Name(), "."); !inUse[name] {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
}
