package docker

import (
	"bytes"
	"math"
	"os"
	"time"

	"github.com/moby/moby/api/types/container"

	"muster/nodeagent/internal/keeper"
)

// An engine can lose output and leave no trace of that in its log. It does when it is stopped with output in
// its buffers, and when its disk fills exactly between two records. This file says when that may have happened.

const (
	gapEngineStopped = "output may have been dropped here, because the Docker engine or its host stopped"
	gapEngineFull    = "output may have been dropped here, because the Docker engine's disk was full"
)

const (
	// smallestBlock divides the size of a block on every file system. A full disk refuses
	// a whole record only if that begins a block, and otherwise takes the start of it.
	smallestBlock = 512
	// shortestOutage is the least pause in a container's output that is looked into.
	shortestOutage = 20 * time.Millisecond
	// endOfOutput stands for the time of the message after the last.
	endOfOutput = math.MaxInt64
)

// outages is what is known of the times at which a container's engine could not log. Each is in Unix nanoseconds.
type outages struct {
	stops    []int64
	lastFull int64
}

// between returns the reason why output from after one time and before another may be missing, or "".
// atBlockStart says whether the later output may have begun a block of the engine's file.
func (o outages) between(after, before int64, atBlockStart bool) string {
	for _, stop := range o.stops {
		if after < stop && stop < before {
			return gapEngineStopped
		}
	}
	if atBlockStart && after < o.lastFull && o.lastFull < before {
		return gapEngineFull
	}
	return ""
}

// outages returns those of a container's life so far.
func (a *attempt) outages(c container.InspectResponse) outages {
	transcript, _ := os.ReadFile(a.transcriptPath())
	found := outages{stops: engineStops(transcript)}

	boot := time.Now().Add(-keeper.Uptime())
	endedWithHost := !c.State.Running && startedAt(c).Before(boot) && !hasDied(a.transcript())
	if endedWithHost {
		found.stops = append(found.stops, boot.UnixNano())
	}
	if full := a.lastFull.Load(); full > startedAt(c).UnixNano() {
		found.lastFull = full
	}
	return found
}

// engineStops returns the times at which the engine hung up on a transcript's request that it had accepted.
func engineStops(transcript []byte) []int64 {
	var stops []int64
	accepted := false
	for line := range bytes.Lines(transcript) {
		if bytes.HasPrefix(line, []byte("HTTP/")) {
			accepted = bytes.Contains(line, []byte(" 200 "))
		}
		if at, ok := keeper.ParseHangup(line); ok && accepted {
			stops = append(stops, at.UnixNano())
			accepted = false
		}
	}
	return stops
}

// NoteLayerDiskFull implements driver.LayerKeeper.
func (d *Driver) NoteLayerDiskFull() { d.lastFull.Store(time.Now().UnixNano()) }

// outageBefore is called with the time of each message in turn. It returns
// the reason for a gap before that message which has yet to be marked, or "".
func (o *output) outageBefore(next int64, atBlockStart bool) string {
	last, marked := o.lastRead, o.gapMarked
	o.lastRead = next
	o.gapMarked = false

	alreadyWritten := o.streams[0].skip > 0 || o.streams[1].skip > 0
	if marked || alreadyWritten || next-last < int64(shortestOutage) {
		return ""
	}
	return o.outages().between(last, next, atBlockStart)
}
