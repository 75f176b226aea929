package store

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/store/internal/recordjson"
)

// The kinds of record, as docs/keys.md lists them. A new kind needs an entry
// here, and a function that puts its records in the State.
//
// A purge deletes a job's kinds in this order, so that its allocs leave the
// State before the versions and runs that they refer to.
var (
	formatKind     = define(kind{pattern: "format", check: func(_ *keyParts, value []byte) error { return checkFormat(value) }})
	featureKind    = define(kind{pattern: "features/ID", record: mirrored((*State).setFeature), check: checkFeature})
	clusterKind    = define(kind{pattern: "cluster", record: mirrored((*State).setCluster), notRestored: true})
	settingsKind   = define(kind{pattern: "settings", record: mirrored((*State).setSettings)})
	namespaceKind  = define(kind{pattern: "namespaces/NS", record: mirrored((*State).setNamespace)})
	keyRequestKind = define(kind{pattern: "keys/request", record: mirrored((*State).setKeyRequest)})
	keyStateKind   = define(kind{pattern: "keys/state", record: mirrored((*State).setKeyState), notRestored: true})
	leaderKind     = define(kind{pattern: "leader", record: mirrored((*State).setLeader), notRestored: true})

	nodeKind      = define(kind{pattern: "nodes/NODE", record: mirrored((*State).setNode), owner: ownedByNode, locked: true})
	nodeEventKind = define(kind{pattern: "events/nodes/NODE/SEQ", record: mirrored((*State).setNodeEvent), owner: ownedByNode})
	removalKind   = define(kind{pattern: "removed/ID", record: mirrored((*State).setRemoval)})

	subnetKind         = define(kind{pattern: "subnets/NODE", record: mirrored((*State).setSubnet), owner: ownedByNode})
	serviceAddressKind = define(kind{pattern: "service-addresses/NS/ID", record: mirrored((*State).setServiceAddress)})

	placedKind = define(kind{
		pattern: "allocs/NS/JOB/ID/placed", record: mirrored((*State).setPlaced), owner: ownedByJob, quota: limitEveryone,
	})
	intentKind = define(kind{pattern: "allocs/NS/JOB/ID/intent", record: mirrored((*State).setIntent), owner: ownedByJob})
	statusKind = define(kind{pattern: "allocs/NS/JOB/ID/status", record: mirrored((*State).setStatus), owner: ownedByJob})

	indexSlotKind    = define(slotKind("slots/NS/JOB/GROUP/index/INDEX"))
	nodeSlotKind     = define(slotKind("slots/NS/JOB/GROUP/node/NODE"))
	runIndexSlotKind = define(slotKind("slots/NS/JOB/GROUP/RUN/index/INDEX"))
	runNodeSlotKind  = define(slotKind("slots/NS/JOB/GROUP/RUN/node/NODE"))

	versionKind = define(kind{
		pattern: "versions/NS/JOB/VERSION", record: mirrored((*State).setVersion), owner: ownedByJob, quota: limitPeople,
	})
	runKind = define(kind{
		pattern: "runs/NS/JOB/ID", record: mirrored((*State).setRun), owner: ownedByJob, quota: limitEveryone,
	})
	noticeKind     = define(kind{pattern: "notices/NS/JOB/ID", record: mirrored((*State).setNotice), owner: ownedByJob})
	jobEventKind   = define(kind{pattern: "events/jobs/NS/JOB/SEQ", record: mirrored((*State).setJobEvent), owner: ownedByJob})
	jobHealthKind  = define(kind{pattern: "health/jobs/NS/JOB", record: mirrored((*State).setJobHealth), owner: ownedByJob})
	deploymentKind = define(kind{pattern: "deployments/NS/JOB", record: mirrored((*State).setDeployment), owner: ownedByJob})
	scheduleKind   = define(kind{
		pattern: "schedules/NS/JOB", record: mirrored((*State).setSchedule), owner: ownedByJob,
		revision: func(j *Job) int64 { return j.scheduleRevision },
	})
	jobKind = define(kind{
		pattern: "jobs/NS/JOB", record: mirrored((*State).setJobRecord), owner: ownedByJob, locked: true,
		revision: func(j *Job) int64 { return j.revision },
	})

	// These two are named after a job, and outlive it.
	homeKind    = define(kind{pattern: "homes/NS/JOB/GROUP/INDEX", record: mirrored((*State).setHome)})
	remnantKind = define(kind{pattern: "remnants/NS/JOB/ID", record: mirrored((*State).setRemnant)})

	// Audit events outlive their job or node too.
	jobAuditKind       = define(kind{pattern: "audit/jobs/NS/JOB/ID/SEQ", record: mirrored((*State).setJobAudit)})
	nodeAuditKind      = define(kind{pattern: "audit/nodes/NODE/ID/SEQ", record: mirrored((*State).setNodeAudit)})
	namespaceAuditKind = define(kind{pattern: "audit/namespaces/NS/ID/SEQ", record: mirrored((*State).setNamespaceAudit)})
	clusterAuditKind   = define(kind{pattern: "audit/cluster/ID/SEQ", record: mirrored((*State).setNamespaceAudit)})
	auditLossKind      = define(kind{pattern: "audit/losses/ID", record: mirrored((*State).setAuditLoss)})

	certificateKind = define(kind{pattern: "certificates/ID", record: mirrored((*State).setCertificate)})

	variableKind        = define(kind{pattern: "vars/NS/ID", record: mirrored((*State).setVariable), quota: limitPeople})
	variableVersionKind = define(kind{pattern: "var-versions/NS/ID/VERSION", record: mirrored((*State).setVariableVersion)})

	clusterEventKind  = define(kind{pattern: "events/cluster/SEQ", record: mirrored((*State).setClusterEvent)})
	clusterHealthKind = define(kind{pattern: "health/cluster", record: mirrored((*State).setClusterHealth)})
	clusterNoticeKind = define(kind{pattern: "cluster-notices/ID", record: mirrored((*State).setClusterNotice)})
	tokenKind         = define(kind{pattern: "tokens/ID", record: mirrored((*State).setToken)})
	// Only the leader needs the requests, so they are in its requestLog and not in the mirror.
	requestKind = define(kind{pattern: "requests/SEQ/ID"})
)

func slotKind(pattern string) kind {
	return kind{pattern: pattern, record: mirrored((*State).setSlotRecord), owner: ownedByJob}
}

// kind describes one kind of record.
type kind struct {
	// pattern is the key after Prefix. Its upper-case segments are placeholders for the fields of a keyParts.
	pattern string
	// record says how the mirror holds the kind. It is nil for a kind that the mirror does not hold.
	record *recordType
	// check, if it is set, refuses a record that this build cannot work with.
	check func(key *keyParts, value []byte) error
	// owner says whose purge or removal deletes these records.
	owner owner
	// quota says how full the database may be when a record is created. The zero value is no limit.
	quota quotaShares
	// locked says that a writer must hold the key lock of any record of this kind that it guards.
	locked bool
	// revision, if it is set, returns when a job's record of this kind was last
	// written, so that a stale plan can be refused without asking etcd.
	revision func(*Job) int64
	// notRestored says that a restore does not copy the record, as the new cluster writes its own.
	notRestored bool

	segments []segment // the pattern, parsed
}

// owner is what a record belongs to, and is deleted with.
type owner int

const (
	ownedByCluster owner = iota
	ownedByJob
	ownedByNode
)

// kinds holds every kind, in the order of the table.
var kinds []*kind

// define adds a kind to kinds.
func define(k kind) *kind {
	k.segments = parsePattern(k.pattern)
	kinds = append(kinds, &k)
	return &k
}

// recordType is the message of a kind, with the function that applies one to a State.
type recordType struct {
	newMessage func() proto.Message
	apply      func(*State, *edit, *Delta)
}

// mirrored returns the recordType of a function that sets one record in a
// State. The function is given a nil record when the key has been deleted.
func mirrored[T any, M interface {
	*T
	proto.Message
}](set func(s *State, key *keyParts, record M, revision int64, d *Delta)) *recordType {
	return &recordType{
		newMessage: func() proto.Message { return M(new(T)) },
		apply: func(s *State, e *edit, d *Delta) {
			record, _ := e.record.(M)
			set(s, &e.key, record, e.revision, d)
		},
	}
}

// The codec of the values. These are variables only so that a benchmark can compare another.
var (
	marshal   = recordjson.Marshal
	unmarshal = recordjson.Unmarshal
)

// keyValue is a key's new content. A nil value means that the key was deleted.
type keyValue struct {
	key      string
	value    []byte
	revision int64
	withheld bool // the value has fields that etcd lacks
}

// edit is a decoded keyValue. Decoding is apart from applying so that it needs no lock.
type edit struct {
	kind     *kind // nil if this build does not know the key
	key      keyParts
	record   proto.Message // nil if the key was deleted
	revision int64
	withheld bool
}

func decode(kv keyValue) (edit, error) {
	k, parts, err := parseKey(kv.key)
	if err != nil || k == nil {
		return edit{}, err
	}

	e := edit{kind: k, key: parts, revision: kv.revision, withheld: kv.withheld}
	if k.check != nil {
		err = k.check(&e.key, kv.value)
	}
	if err == nil && k.record != nil && kv.value != nil {
		e.record = k.record.newMessage()
		err = unmarshal(kv.value, e.record)
	}
	if err != nil {
		return edit{}, fmt.Errorf("key %s: %w", kv.key, err)
	}
	return e, nil
}

// apply brings the state up to date with one key, and marks in d what that changes.
func (s *State) apply(e *edit, d *Delta) {
	if e.kind != nil && e.kind.record != nil {
		e.kind.record.apply(s, e, d)
	}
	if e.kind == nodeKind {
		delete(s.partialNodes, e.key.node())
		if e.withheld {
			s.partialNodes.Add(e.key.node())
		}
	}
}

// deleteOwned deletes every record of the job or the node that the parts name.
func (t *txn) deleteOwned(by owner, parts keyParts) {
	last := placeholderJob
	if by == ownedByNode {
		last = placeholderNode
	}
	var deleted []string // several kinds may share a prefix
	for _, k := range kinds {
		if k.owner != by {
			continue
		}
		key := k.keyThrough(last, parts)
		if slices.Contains(deleted, key) {
			continue
		}
		deleted = append(deleted, key)
		if strings.HasSuffix(key, "/") {
			t.deletePrefix(key)
		} else {
			t.delete(key)
		}
	}
}

// Format is the number of the newest storage format that this build reads and writes.
//
// Format 2 is format 1 with features in use (feature.go). A store begins at
// firstFormat, and moves on with its first use of a feature. That locks out the
// builds from before there were features, which check nothing but this number.
const (
	firstFormat = 1
	Format      = 2
)

func checkFormat(value []byte) error {
	if n, _ := strconv.Atoi(string(value)); n < firstFormat || n > Format {
		return fmt.Errorf("the cluster's data has storage format %s and this muster reads format %d; install a newer muster",
			value, Format)
	}
	return nil
}
