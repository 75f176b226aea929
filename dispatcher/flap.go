package dispatcher

import (
	"time"

	"muster/pb"
)

// This file marks the nodes that keep falling silent. The reconciler moves work off them for good.

const (
	// flapWindow is how soon after its return a node must fall silent again to be flapping.
	flapWindow = time.Minute
	// steadyAfter is how long it must then stay in touch to be so no longer.
	steadyAfter = 5 * time.Minute
)

// noteSilence reports whether this silence makes the node a flapping one.
func noteSilence(record *pb.NodeRecord, now time.Time) bool {
	begins := !record.Flapping && now.Sub(pb.AsTime(record.BackSince)) < flapWindow
	record.Flapping = record.Flapping || begins
	return begins
}

// hasSteadied is for a node that is ready. A return that is still to come was dated by a clock that was ahead.
func hasSteadied(record *pb.NodeRecord, now time.Time) bool {
	return record.Flapping && now.Sub(pb.AsTime(record.BackSince)).Abs() > steadyAfter
}

func markSteady(node string, now time.Time) nodeEdit {
	return nodeEdit{node, func(record *pb.NodeRecord) string {
		if record.State != pb.NodeRecord_ready || !hasSteadied(record, now) {
			return ""
		}
		record.Flapping, record.BackSince = false, nil
		return "no longer flapping"
	}}
}
