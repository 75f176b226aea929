package dispatcher

import (
	"time"

	"muster/pb"
)

// A node that keeps falling silent is marked as flapping. The reconciler moves
// work off such a node for good.
const (
	// flappingWindow is how soon after its return a node must fall silent again to be flapping.
	flappingWindow = time.Minute
	// stableAfter is how long a flapping node must stay connected to lose the mark.
	stableAfter = 5 * time.Minute
)

// startsFlapping reports whether falling silent now makes a node a flapping one.
func startsFlapping(record *pb.NodeRecord, now time.Time) bool {
	return !record.Flapping && now.Sub(pb.AsTime(record.BackSince)) < flappingWindow
}

// hasStoppedFlapping reports whether a ready node has been back for long enough
// to lose the mark. A return far in the future counts too, because it was dated
// by a clock that was ahead.
func hasStoppedFlapping(record *pb.NodeRecord, now time.Time) bool {
	return record.Flapping && now.Sub(pb.AsTime(record.BackSince)).Abs() > stableAfter
}

// clearFlapping returns the edit that takes the mark away.
func clearFlapping(node string, now time.Time) nodeEdit {
	return nodeEdit{node: node, apply: func(record *pb.NodeRecord) string {
		if record.State != pb.NodeRecord_ready || !hasStoppedFlapping(record, now) {
			return ""
		}
		record.Flapping = false
		record.BackSince = nil
		return "no longer flapping"
	}}
}
