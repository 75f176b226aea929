package store

import (
	"cmp"
	"fmt"
	"net/url"
	"strconv"
	"strings"
)

// Prefix is what every key begins with.
const Prefix = "/muster/"

// JobKey names a job. A job that is purged and submitted again has the same
// key and another id.
type JobKey struct {
	Namespace string
	Name      string
}

func (k JobKey) String() string { return k.Namespace + "/" + k.Name }

// Compare orders keys by namespace, and then by name.
func (k JobKey) Compare(other JobKey) int {
	return cmp.Or(strings.Compare(k.Namespace, other.Namespace), strings.Compare(k.Name, other.Name))
}

// keyParts holds what a key says. A kind uses the fields that its pattern names.
type keyParts struct {
	job     JobKey // NS and JOB
	slot    SlotID // RUN, GROUP, INDEX and NODE
	id      string // ID: whatever tells the record from the others of its kind and owner
	seq     int64  // SEQ
	version uint32 // VERSION
}

func nodeParts(name string) keyParts { return keyParts{slot: SlotID{Node: name}} }

// node returns the NODE of a key that is about a node.
func (p *keyParts) node() string { return p.slot.Node }

// placeholder says which field of a keyParts a segment of a key holds.
type placeholder int

const (
	noPlaceholder placeholder = iota
	placeholderNamespace
	placeholderJob
	placeholderRun
	placeholderGroup
	placeholderIndex
	placeholderNode
	placeholderID
	placeholderSeq
	placeholderVersion
)

var placeholders = map[string]placeholder{
	"NS":      placeholderNamespace,
	"JOB":     placeholderJob,
	"RUN":     placeholderRun,
	"GROUP":   placeholderGroup,
	"INDEX":   placeholderIndex,
	"NODE":    placeholderNode,
	"ID":      placeholderID,
	"SEQ":     placeholderSeq,
	"VERSION": placeholderVersion,
}

// format returns one field as a segment. Names are escaped, so that none
// contains the delimiter. Numbers are padded, so that keys sort as they do.
func (p *keyParts) format(field placeholder) string {
	switch field {
	case placeholderNamespace:
		return url.PathEscape(p.job.Namespace)
	case placeholderJob:
		return url.PathEscape(p.job.Name)
	case placeholderRun:
		return url.PathEscape(p.slot.Run)
	case placeholderGroup:
		return url.PathEscape(p.slot.Group)
	case placeholderIndex:
		return padded(p.slot.Index)
	case placeholderNode:
		return url.PathEscape(p.slot.Node)
	case placeholderSeq:
		return fmt.Sprintf("%019d", p.seq)
	case placeholderVersion:
		return padded(p.version)
	default:
		return url.PathEscape(p.id)
	}
}

// parse is the inverse of format.
func (p *keyParts) parse(field placeholder, text string) (err error) {
	switch field {
	case placeholderNamespace:
		p.job.Namespace, err = url.PathUnescape(text)
	case placeholderJob:
		p.job.Name, err = url.PathUnescape(text)
	case placeholderRun:
		p.slot.Run, err = url.PathUnescape(text)
	case placeholderGroup:
		p.slot.Group, err = url.PathUnescape(text)
	case placeholderIndex:
		p.slot.Index, err = parseUint32(text)
	case placeholderNode:
		p.slot.Node, err = url.PathUnescape(text)
	case placeholderID:
		p.id, err = url.PathUnescape(text)
	case placeholderSeq:
		p.seq, err = strconv.ParseInt(text, 10, 64)
	case placeholderVersion:
		p.version, err = parseUint32(text)
	}
	return err
}

// padded has room for any uint32.
func padded(n uint32) string { return fmt.Sprintf("%010d", n) }

func parseUint32(text string) (uint32, error) {
	n, err := strconv.ParseUint(text, 10, 32)
	return uint32(n), err
}

// segment is the part of a pattern between two slashes: a placeholder, or else literal text.
type segment struct {
	text  string
	field placeholder
}

func parsePattern(pattern string) []segment {
	var segments []segment
	for text := range strings.SplitSeq(pattern, "/") {
		segments = append(segments, segment{text: text, field: placeholders[text]})
	}
	return segments
}

// parseKey returns the kind of a key and what the key says. The kind is nil if no pattern matches.
func parseKey(key string) (*kind, keyParts, error) {
	var room [8]string // enough for every pattern, so that splitting allocates nothing
	path := room[:0]
	for text := range strings.SplitSeq(strings.TrimPrefix(key, Prefix), "/") {
		path = append(path, text)
	}

	for _, k := range kinds {
		if !k.matches(path) {
			continue
		}
		var parts keyParts
		for i, s := range k.segments {
			if err := parts.parse(s.field, path[i]); err != nil {
				return nil, keyParts{}, fmt.Errorf("key %s: %w", key, err)
			}
		}
		return k, parts, nil
	}
	return nil, keyParts{}, nil
}

func (k *kind) matches(path []string) bool {
	if len(path) != len(k.segments) {
		return false
	}
	for i, s := range k.segments {
		if s.field == noPlaceholder && s.text != path[i] {
			return false
		}
	}
	return true
}

// key returns the key of one record.
func (k *kind) key(parts keyParts) string { return k.join(len(k.segments), parts) }

// keyThrough returns a key as far as the placeholder last. If more would follow,
// it ends in the delimiter, so that web's prefix does not cover web2's keys.
func (k *kind) keyThrough(last placeholder, parts keyParts) string {
	n := 1
	for k.segments[n-1].field != last {
		n++
	}
	return k.join(n, parts)
}

// prefix returns what every key of the kind begins with.
func (k *kind) prefix() string {
	n := 0
	for n < len(k.segments) && k.segments[n].field == noPlaceholder {
		n++
	}
	return k.join(n, keyParts{})
}

// join returns the first n segments of a key, with a delimiter after them unless they are all of it.
func (k *kind) join(n int, parts keyParts) string {
	key := append(make([]byte, 0, 128), Prefix...)
	for i, s := range k.segments[:n] {
		if s.field == noPlaceholder {
			key = append(key, s.text...)
		} else {
			key = append(key, parts.format(s.field)...)
		}
		if i < len(k.segments)-1 {
			key = append(key, '/')
		}
	}
	return string(key)
}

// The keys that are used most have short names.
var (
	formatKey   = formatKind.key(keyParts{})
	clusterKey  = clusterKind.key(keyParts{})
	settingsKey = settingsKind.key(keyParts{})
	leaderKey   = leaderKind.key(keyParts{})
)

func nodeKey(name string) string { return nodeKind.key(nodeParts(name)) }

// key returns the key of the job's one record of a kind.
func (k JobKey) key(of *kind) string { return of.key(keyParts{job: k}) }

// item returns the key of the job's record of a kind that has that id.
func (k JobKey) item(of *kind, id string) string { return of.key(keyParts{job: k, id: id}) }

// prefix returns what the keys of all the job's records of a kind begin with.
func (k JobKey) prefix(of *kind) string { return of.keyThrough(placeholderJob, keyParts{job: k}) }

func (k JobKey) version(n uint32) string { return versionKind.key(keyParts{job: k, version: n}) }

func (k JobKey) home(id SlotID) string { return homeKind.key(keyParts{job: k, slot: id}) }

// allocPrefix covers the three keys of an alloc.
func (k JobKey) allocPrefix(id string) string {
	return placedKind.keyThrough(placeholderID, keyParts{job: k, id: id})
}

func (k JobKey) slot(id SlotID) string {
	parts := keyParts{job: k, slot: id}
	switch {
	case id.Run != "" && id.Node != "":
		return runNodeSlotKind.key(parts)
	case id.Run != "":
		return runIndexSlotKind.key(parts)
	case id.Node != "":
		return nodeSlotKind.key(parts)
	default:
		return indexSlotKind.key(parts)
	}
}
