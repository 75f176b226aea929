package dispatcher

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

const maxNodeEditsPerTxn = 500

// nodeEdit is a change to one node's record.
type nodeEdit struct {
	node string
	// apply changes the record, and returns an event for the node's history, or
	// "". It runs when the edit is committed, by which time the record may
	// differ from the one that prompted the edit.
	apply func(*pb.NodeRecord) (event string)
}

// splitNodeEdits returns as many of the first edits as can commit together, and
// the rest. A transaction can edit each node only once.
func splitNodeEdits(edits []nodeEdit) (txn map[string]store.NodeEdit, rest []nodeEdit) {
	txn = map[string]store.NodeEdit{}
	for i, edit := range edits {
		if len(txn) == maxNodeEditsPerTxn || txn[edit.node] != nil {
			return txn, edits[i:]
		}
		txn[edit.node] = func(record *pb.NodeRecord) (string, error) {
			if record.Id == "" {
				return "", nil // The node has been removed, and must not come back.
			}
			return edit.apply(record), nil
		}
	}
	return txn, nil
}

// markReady returns the edit that makes a node ready. It is committed after the
// node's opening reports, so that what is decided about a returning node's
// allocs is decided on fresh statuses.
func markReady(node string, hello *pb.Hello, now time.Time) nodeEdit {
	return nodeEdit{node: node, apply: func(record *pb.NodeRecord) string {
		event := setCondition(record, hello.Condition)
		if record.State != pb.NodeRecord_ready || record.AwayUntil != nil {
			event = "ready"
		}
		if record.SilentSince != nil {
			record.BackSince = pb.Time(now)
		}
		record.State = pb.NodeRecord_ready
		record.Cause = ""
		record.Info = hello.Info
		record.AwayUntil = nil
		record.SilentSince = nil
		record.DownAt = nil
		return event
	}}
}

// updateCondition returns the edit that records what a node says is wrong with it.
func updateCondition(node string, condition *pb.Condition) nodeEdit {
	return nodeEdit{node: node, apply: func(record *pb.NodeRecord) string {
		return setCondition(record, condition)
	}}
}

func setCondition(record *pb.NodeRecord, condition *pb.Condition) (event string) {
	record.RenewalFailure = condition.GetRenewalFailure()
	record.NetworkTrouble = condition.GetNetworkTrouble()

	// The node says which orphans it has, and the record says which are to stop.
	known := record.Orphans
	record.Orphans = nil
	for _, reported := range condition.GetOrphans() {
		orphan := proto.CloneOf(reported)
		orphan.Stop = slices.ContainsFunc(known, func(o *pb.Orphan) bool { return o.Alloc == orphan.Alloc && o.Stop })
		record.Orphans = append(record.Orphans, orphan)
	}

	if pressure := condition.GetDiskPressure(); pressure != record.DiskPressure {
		relief := "its disk has room again"
		if record.DiskPressure == pb.DiskStalled {
			relief = "its disk answers again"
		}
		record.DiskPressure = pressure
		return cmp.Or(pressure, relief)
	}
	if len(known) == 0 && len(record.Orphans) > 0 {
		return "runs " + textfmt.Count(len(record.Orphans), "orphan") + ", which the restored state does not know"
	}
	return ""
}

// markAway returns the edit for a node that has said goodbye. It stays ready for awayTimeout.
func markAway(node string, now time.Time) nodeEdit {
	return nodeEdit{node: node, apply: func(record *pb.NodeRecord) string {
		record.AwayUntil = pb.Time(now.Add(awayTimeout))
		record.Cause = "shut down cleanly, and expected back"
		return record.Cause
	}}
}

// setDisconnected records that a node has timed out, and will count as down at downAt.
func setDisconnected(record *pb.NodeRecord, cause string, now, downAt time.Time) (event string) {
	record.State = pb.NodeRecord_disconnected
	record.Cause = cause
	record.AwayUntil = nil
	record.SilentSince = pb.Time(now)
	record.DownAt = pb.Time(downAt)
	if startsFlapping(record, now) {
		record.Flapping = true
		return "disconnected again, so its work moves to other nodes for good: " + cause
	}
	return "disconnected: " + cause
}

// markDown returns the edit for a node that has been disconnected until its DownAt.
func markDown(node string) nodeEdit {
	return nodeEdit{node: node, apply: func(record *pb.NodeRecord) string {
		if record.DownAt == nil {
			return "" // The node has come back meanwhile.
		}
		record.State = pb.NodeRecord_down
		record.DownAt = nil
		return "down: " + record.Cause
	}}
}

// resetSilentSince returns the edit for a node whose silence was dated by a
// clock that was ahead. The silence counts from now instead.
func resetSilentSince(node string, now time.Time) nodeEdit {
	return nodeEdit{node: node, apply: func(record *pb.NodeRecord) string {
		ahead := pb.AsTime(record.SilentSince).Sub(now)
		if ahead <= 0 {
			return ""
		}
		record.SilentSince = pb.Time(now)
		if record.DownAt != nil {
			record.DownAt = pb.Time(record.DownAt.AsTime().Add(-ahead))
		}
		return ""
	}}
}
