package store

import (
	"sync/atomic"

	"muster/pb"
)

// State is the decoded, indexed content of the store at one revision.
//
// A State and the structs that it points to change as keys do, so they may be
// read only inside Mirror.View. The pb messages in them never change, and may be
// kept. Nor do Job.Key, Node.Name, Alloc.ID and Alloc.Job.
//
// A method that is said to return a snapshot returns the items that the State
// has at that moment, in constant time. The sequence may be ranged over after
// the view has ended, as Scan does.
//
// Keys arrive in any order. So the entry of a job, an alloc or a node is made
// with its first key, hidden until its main record is there, and dropped with its last key.
type State struct {
	Revision int64
	// Edits counts the changes that this mirror has seen, notes included.
	Edits    uint64
	Cluster  *pb.ClusterRecord
	Settings *pb.Settings
	Leader   *pb.LeaderRecord
	Rotation Rotation
	// Events is the cluster's own history: the events of no one job or node.
	Events []Event
	// Notices holds the undelivered webhooks about nodes and the cluster, by id.
	Notices map[string]*pb.Notice

	health           *pb.HealthRecord
	leaderRevision   int64
	settingsRevision int64

	features map[string]*pb.FeatureRecord // those in use, by name
	// partialNodes names the nodes from whose stored records something has been withheld.
	partialNodes Set[string]

	namespaces           map[string]*pb.NamespaceRecord
	namespaceUse         map[string]NamespaceUse
	variablesInNamespace map[string]int
	tokensInNamespace    map[string]int

	jobs            map[JobKey]*Job
	jobsByKey       *index[*Job]
	jobsByName      *index[*Job]
	jobsInNamespace map[string]int
	followers       map[JobKey]Set[string] // the names of the jobs that come after each
	generation      uint64                 // the last one that a job was given

	allocs       map[string]*Alloc
	allocsByID   *index[allocEntry]
	allocsByNode map[string]*index[allocEntry] // by id, ended ones included
	ports        map[uint32]int                // how many wanted allocs hold each port, on any node
	priorities   priorityCounts

	nodes       map[string]*Node
	nodesByName []*Node
	nodesByID   *index[nodeID]
	removals    map[string]*pb.Removal // by node id
	orphans     map[jobSlot]int

	runs     map[string]*Run
	runsByID *index[*Run]
	liveRuns int

	homes        map[JobKey]jobHomes
	homesByNode  map[string]Set[jobSlot]
	remnants     map[string]*Remnant // by alloc id
	remnantsByID *index[*Remnant]
	slotRemnants map[jobSlot][]*Remnant

	pulls     pullIndex
	addresses addressPlan
	// clusterPortJobs holds the jobs of which some version has a cluster port.
	clusterPortJobs Set[JobKey]

	hosts        hostIndex
	certificates map[string]*pb.CertificateRecord
	ingressNodes Set[string]

	histories           map[historyKey]*History
	historiesByTime     *index[*History]
	historiesByRevision *index[*History]
	eventCounts         map[string]int // by namespace, and under "" of the whole cluster
	trails              map[trailKey]*index[trailEntry]
	auditLosses         map[trailKey]Loss
	lastAuditID         atomic.Int64

	variables      map[VariableKey]*Variable
	pastVersions   map[VariableKey][]VariableVersion // in order, without the current one
	variablesByKey *index[*Variable]

	tokens       map[string]*pb.TokenRecord
	tokensByID   *index[Token]
	tokensByName *index[Token]
	tokensByAge  *index[Token]
}

// newState returns the state of an empty store.
func newState() *State {
	return &State{
		partialNodes: Set[string]{},
		features:     map[string]*pb.FeatureRecord{},

		namespaces:           map[string]*pb.NamespaceRecord{},
		namespaceUse:         map[string]NamespaceUse{},
		variablesInNamespace: map[string]int{},
		tokensInNamespace:    map[string]int{},

		jobs:            map[JobKey]*Job{},
		jobsByKey:       newIndex(compareJobKeys),
		jobsByName:      newIndex(compareJobNames),
		jobsInNamespace: map[string]int{},
		followers:       map[JobKey]Set[string]{},

		allocs:       map[string]*Alloc{},
		allocsByID:   newIndex(compareAllocEntries),
		allocsByNode: map[string]*index[allocEntry]{},
		ports:        map[uint32]int{},
		priorities:   priorityCounts{},

		addresses:       newAddressPlan(),
		clusterPortJobs: Set[JobKey]{},
		hosts:           newHostIndex(),
		certificates:    map[string]*pb.CertificateRecord{},
		ingressNodes:    Set[string]{},
		nodes:           map[string]*Node{},
		nodesByID:       newIndex(compareNodeIDs),
		removals:        map[string]*pb.Removal{},
		orphans:         map[jobSlot]int{},

		runs:     map[string]*Run{},
		runsByID: newIndex(compareRunIDs),

		homes:        map[JobKey]jobHomes{},
		homesByNode:  map[string]Set[jobSlot]{},
		remnants:     map[string]*Remnant{},
		remnantsByID: newIndex(compareRemnantIDs),
		slotRemnants: map[jobSlot][]*Remnant{},

		pulls: newPullIndex(),

		histories:           map[historyKey]*History{},
		historiesByTime:     newIndex(compareHistoryTimes),
		historiesByRevision: newIndex(compareHistoryRevisions),
		eventCounts:         map[string]int{},
		trails:              map[trailKey]*index[trailEntry]{},
		auditLosses:         map[trailKey]Loss{},
		pastVersions:        map[VariableKey][]VariableVersion{},

		variables:      map[VariableKey]*Variable{},
		variablesByKey: newIndex(compareVariableKeys),

		tokens:       map[string]*pb.TokenRecord{},
		tokensByID:   newIndex(compareTokenIDs),
		tokensByName: newIndex(compareTokenNames),
		tokensByAge:  newIndex(compareTokenAges),
	}
}

func (s *State) setCluster(_ *keyParts, record *pb.ClusterRecord, _ int64, _ *Delta) {
	s.Cluster = record
}

func (s *State) setLeader(_ *keyParts, record *pb.LeaderRecord, revision int64, _ *Delta) {
	s.Leader = record
	s.leaderRevision = revision
	s.forgetNotes()
}
