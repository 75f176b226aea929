package store

import (
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// keyValue is a key's new content. A nil value means that it was deleted.
type keyValue struct {
	key      string
	value    []byte
	revision int64
}

// An edit brings a State up to date with one key. Making it does the decoding,
// so that readers are locked out only while it is applied.
type edit func(*State, *Delta)

// parsed returns the edit that hands kv's record, or nil if it was deleted, to set.
func parsed[T any, M interface {
	*T
	proto.Message
}](kv keyValue, set func(*State, *Delta, M)) (edit, error) {
	var record M
	if kv.value != nil {
		record = new(T)
		if err := parse(kv.value, record); err != nil {
			return nil, err
		}
	}
	return func(s *State, d *Delta) { set(s, d, record) }, nil
}

func decode(kv keyValue) (edit, error) {
	path := strings.Split(strings.TrimPrefix(kv.key, Prefix), "/")
	for i, escaped := range path {
		var err error
		if path[i], err = url.PathUnescape(escaped); err != nil {
			return nil, fmt.Errorf("key %s: %w", kv.key, err)
		}
	}
	e, err := decodePath(path, kv)
	if err != nil {
		return nil, fmt.Errorf("key %s: %w", kv.key, err)
	}
	return e, nil
}

func decodePath(path []string, kv keyValue) (edit, error) {
	is := func(family string, segments int) bool { return path[0] == family && len(path) == 1+segments }
	job := func() JobKey { return JobKey{path[1], path[2]} }
	switch {
	case is(allocsFamily, 4):
		return decodeAlloc(job(), path[3], path[4], kv)
	case is("jobs", 2):
		return parsed(kv, func(s *State, d *Delta, r *pb.JobRecord) {
			s.editJob(job(), d, func(j *Job) { j.Record, j.revision = r, kv.revision })
		})
	case is("deployments", 2):
		return parsed(kv, func(s *State, d *Delta, r *pb.Deployment) {
			s.editJob(job(), d, func(j *Job) { j.Deployment = r })
		})
	case is(versionsFamily, 3):
		n, err := unpadded(path[3])
		if err != nil {
			return nil, err
		}
		return parsed(kv, func(s *State, d *Delta, r *pb.Version) {
			s.editJob(job(), d, func(j *Job) { setOrDelete(j.Versions, n, r) })
		})
	case is("schedules", 2):
		return parsed(kv, func(s *State, d *Delta, r *pb.ScheduleRecord) {
			s.editJob(job(), d, func(j *Job) { j.Schedule, j.scheduleRevision = r, kv.revision })
		})
	case is(runsFamily, 3):
		return parsed(kv, func(s *State, d *Delta, r *pb.Run) {
			s.editJob(job(), d, func(j *Job) { s.setRun(j, path[3], r, kv.revision, d) })
		})
	case is(noticesFamily, 3):
		return parsed(kv, func(s *State, d *Delta, r *pb.Notice) {
			s.editJob(job(), d, func(j *Job) { j.Notices = withEntry(j.Notices, path[3], r) })
		})
	case is(slotsFamily, 5), is(slotsFamily, 6):
		return decodeSlot(job(), path[3:], kv)
	case is(homesFamily, 4):
		index, err := unpadded(path[4])
		if err != nil {
			return nil, err
		}
		return parsed(kv, func(s *State, d *Delta, r *pb.Home) { s.setHome(job(), SlotID{Group: path[3], Index: index}, r, d) })
	case is(remnantsFamily, 3):
		return parsed(kv, func(s *State, d *Delta, r *pb.Remnant) { s.setRemnant(job(), path[3], r, d) })
	case is("nodes", 1):
		return parsed(kv, func(s *State, d *Delta, r *pb.NodeRecord) { s.setNode(path[1], r, kv.revision, d) })
	case is("events", 2), is("events", 3), is("events", 4):
		return decodeEvent(path[1:], kv)
	case is("tokens", 1):
		return parsed(kv, func(s *State, _ *Delta, r *pb.TokenRecord) { setOrDelete(s.tokens, path[1], r) })
	case is("removed", 1):
		return parsed(kv, func(s *State, _ *Delta, r *pb.Removal) { setOrDelete(s.removals, path[1], r) })
	case is("vars", 2):
		return parsed(kv, func(s *State, d *Delta, r *pb.VariableRecord) {
			s.setVariable(VariableKey{path[1], path[2]}, r, kv.revision, d)
		})
	case kv.key == leaderKey:
		return parsed(kv, func(s *State, _ *Delta, r *pb.LeaderRecord) { s.setLeader(r, kv.revision) })
	case kv.key == clusterKey:
		return parsed(kv, func(s *State, _ *Delta, r *pb.ClusterRecord) { s.Cluster = r })
	case kv.key == settingsKey:
		return parsed(kv, func(s *State, d *Delta, r *pb.Settings) {
			s.Settings, s.settingsRevision, d.Settings = r, kv.revision, true
		})
	case kv.key == formatKey:
		return ignore, checkFormat(string(kv.value))
	}
	return ignore, nil
}

func ignore(*State, *Delta) {}

func decodeAlloc(job JobKey, id, part string, kv keyValue) (edit, error) {
	switch part {
	case "placed":
		id = strings.Clone(id) // which is kept, and would keep the whole key
		return parsed(kv, func(s *State, d *Delta, r *pb.Placed) { s.editAlloc(job, id, d, func(a *Alloc) { a.Placed = r }) })
	case "intent":
		return parsed(kv, func(s *State, d *Delta, r *pb.Intent) {
			s.editAlloc(job, id, d, func(a *Alloc) { a.Intent, a.intentRevision = r, kv.revision })
		})
	case "status":
		return parsed(kv, func(s *State, d *Delta, r *pb.Status) {
			s.editAlloc(job, id, d, func(a *Alloc) { a.Status, a.statusRevision = r, kv.revision })
		})
	}
	return ignore, nil
}

func decodeSlot(job JobKey, path []string, kv keyValue) (edit, error) {
	id := SlotID{Group: path[0]}
	if len(path) == 4 {
		id.Run, path = path[1], path[1:]
	}
	if path[1] == "node" {
		id.Node = path[2]
	} else {
		var err error
		if id.Index, err = unpadded(path[2]); err != nil {
			return nil, err
		}
	}
	return parsed(kv, func(s *State, d *Delta, r *pb.SlotRecord) {
		s.editJob(job, d, func(j *Job) { j.editSlot(id, d, func(slot *Slot) { slot.Record = r }) })
	})
}

func decodeEvent(path []string, kv keyValue) (edit, error) {
	id, err := strconv.ParseInt(path[len(path)-1], 10, 64)
	if err != nil {
		return nil, err
	}
	return parsed(kv, func(s *State, d *Delta, r *pb.Event) {
		event := Event{r, id, kv.revision}
		switch len(path) {
		case 4:
			s.editJob(JobKey{path[1], path[2]}, d, func(j *Job) { j.Events = withEvent(j.Events, event) })
		case 3:
			n := s.nodeEntry(path[1])
			n.Events = withEvent(n.Events, event)
			s.dropIfEmpty(n)
		default:
			s.Events = withEvent(s.Events, event)
		}
	})
}

// formatError says that the store was written by a newer Muster.
type formatError struct{ found string }

func (e *formatError) Error() string {
	return fmt.Sprintf("the cluster's data has storage format %s and this muster reads format %d; install a newer muster",
		e.found, Format)
}

func checkFormat(value string) error {
	if value != strconv.Itoa(Format) {
		return &formatError{value}
	}
	return nil
}

// withEntry is setOrDelete for a map that most of its owners never need.
func withEntry[K comparable, T any](m map[K]*T, key K, value *T) map[K]*T {
	if m == nil {
		m = map[K]*T{}
	}
	setOrDelete(m, key, value)
	return m
}

func setOrDelete[K comparable, T any](m map[K]*T, key K, value *T) {
	if value == nil {
		delete(m, key)
	} else {
		m[key] = value
	}
}
