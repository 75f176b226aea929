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

// This file holds what the dispatcher writes in a node's record.

type nodeEdit struct {
	node string
	edit func(*pb.NodeRecord) (event string)
}

// oneTransaction returns as many of the first edits as can commit together, and the rest.
func oneTransaction(all []nodeEdit) (map[string]store.NodeEdit, []nodeEdit) {
	const most = 500
	edits := map[string]store.NodeEdit{}
	for ; len(all) > 0 && len(edits) < most && edits[all[0].node] == nil; all = all[1:] {
		e := all[0]
		edits[e.node] = func(record *pb.NodeRecord) (string, error) {
			if record.Id == "" { // it has been removed
				return "", nil
			}
			return e.edit(record), nil
		}
	}
	return edits, all
}

// admit makes the node ready. That comes after its opening reports, so what
// is decided about its allocs on its return is decided on fresh word of them.
func admit(node string, hello *pb.Hello, now time.Time) nodeEdit {
	return nodeEdit{node, func(record *pb.NodeRecord) string {
		event := setCondition(record, hello.Condition)
		if record.State != pb.NodeRecord_ready || record.AwayUntil != nil {
			event = "ready"
		}
		if record.SilentSince != nil {
			record.BackSince = pb.Time(now)
		}
		record.State, record.Cause, record.Info = pb.NodeRecord_ready, "", hello.Info
		record.AwayUntil, record.SilentSince, record.DownAt = nil, nil, nil
		return event
	}}
}

func setCondition(record *pb.NodeRecord, c *pb.Condition) (event string) {
	before := record.Orphans
	record.Orphans = nil
	for _, o := range c.GetOrphans() {
		o = proto.CloneOf(o)
		o.Stop = slices.ContainsFunc(before, func(known *pb.Orphan) bool { return known.Alloc == o.Alloc && known.Stop })
		record.Orphans = append(record.Orphans, o)
	}
	if len(before) == 0 && len(record.Orphans) > 0 {
		event = "runs " + textfmt.Count(len(record.Orphans), "orphan") + ", which the restored state does not know"
	}
	if pressure := c.GetDiskPressure(); pressure != record.DiskPressure {
		record.DiskPressure = pressure
		return cmp.Or(pressure, "its disk has room again")
	}
	return event
}

func grantLeave(node string, now time.Time) nodeEdit {
	return nodeEdit{node, func(record *pb.NodeRecord) string {
		record.AwayUntil, record.Cause = pb.Time(now.Add(awayGrace)), "shut down cleanly, and expected back"
		return record.Cause
	}}
}

func markDown(record *pb.NodeRecord) (event string) {
	if record.DownAt == nil {
		return "" // back just in time
	}
	record.State, record.DownAt = pb.NodeRecord_down, nil
	return "down: " + record.Cause
}

// redate is for a node whose silence was dated by a clock that was ahead. It counts from now instead.
func redate(node string, now time.Time) nodeEdit {
	return nodeEdit{node, func(record *pb.NodeRecord) string {
		if ahead := pb.AsTime(record.SilentSince).Sub(now); ahead > 0 {
			record.SilentSince = pb.Time(now)
			if record.DownAt != nil {
				record.DownAt = pb.Time(record.DownAt.AsTime().Add(-ahead))
			}
		}
		return ""
	}}
}
