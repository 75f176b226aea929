package store

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"muster/pb"
)

// This file keeps a cluster of mixed builds from losing what only the newer ones
// understand. See pb.Feature.
//
// A transaction notes the features that its records use. One that no record has
// used before needs every member to have it, since any member may come to lead.
// Its first use is stored in the same transaction. From then on it needs no check,
// because a build that lacks it is given no copy of the state and opens none.
// Until then a write that uses it is refused, or is stored in part (withheld.go).

// maxNamedNodes is how many nodes a refusal names.
const maxNamedNodes = 5

// FeaturesInUse returns the names of the features that stored records have used, in order.
func (s *State) FeaturesInUse() []string { return slices.Sorted(maps.Keys(s.features)) }

// FeaturesMissingFrom returns the features in use that are not among those which a node reports.
func (s *State) FeaturesMissingFrom(reported []string) []string {
	return slices.DeleteFunc(s.FeaturesInUse(), func(name string) bool { return slices.Contains(reported, name) })
}

// writesFor returns what etcd is to be sent for a transaction. The caller calls done once the mirror shows it.
func (s *Store) writesFor(t *txn) (writes []write, done func(), err error) {
	var lacked []*pb.Feature
	if len(t.features) > 0 {
		s.View(func(state *State) { lacked, err = state.checkAndRecordFeatures(t) })
	}
	if err != nil || len(lacked) == 0 {
		return t.writes, func() {}, err
	}
	return s.withheld.withhold(t.writes, lacked)
}

// checkAndRecordFeatures adds to a transaction the record of each feature that it is the first to use. If a member
// lacks one, it refuses the transaction, or returns the feature if that is one which a leader uses unasked.
func (s *State) checkAndRecordFeatures(t *txn) (lacked []*pb.Feature, err error) {
	before := len(t.writes)
	for _, f := range t.features {
		if s.features[f.Name] != nil {
			continue
		}
		if s.withholds(f) {
			lacked = append(lacked, f)
			continue
		}
		if lacking := s.membersWithout(f.Name); len(lacking) > 0 {
			return nil, refuseFeature(f, lacking)
		}
		t.put(featureKind.key(keyParts{id: f.Name}), &pb.FeatureRecord{})
	}
	for _, f := range pb.Features {
		isDue := f.Early && s.features[f.Name] == nil && !slices.ContainsFunc(t.features, func(used *pb.Feature) bool { return used.Name == f.Name })
		if isDue && !s.anyMemberMayLack(f.Name) {
			t.put(featureKind.key(keyParts{id: f.Name}), &pb.FeatureRecord{})
		}
	}
	if len(t.writes) > before {
		t.putText(formatKey, strconv.Itoa(Format))
	}
	return lacked, nil
}

// MayUse reports whether a write that uses a feature would be accepted.
func (s *State) MayUse(feature string) bool {
	return s.features[feature] != nil || len(s.membersWithout(feature)) == 0
}

// membersWithout returns the names of the members that have not reported a feature.
func (s *State) membersWithout(feature string) []string {
	var names []string
	for _, n := range s.Nodes() {
		if n.Record.Role != pb.NodeRecord_worker && !n.Record.Info.HasFeature(feature) {
			names = append(names, n.Name)
		}
	}
	return names
}

// nameNodes names the first few, and counts the rest.
func nameNodes(nodes []string) string {
	named := strings.Join(nodes[:min(len(nodes), maxNamedNodes)], ", ")
	if len(nodes) > maxNamedNodes {
		named += fmt.Sprintf(" and %d more", len(nodes)-maxNamedNodes)
	}
	return named
}

func refuseFeature(f *pb.Feature, nodes []string) error {
	return refusef("%s needs a newer muster on every member, since an older one would drop what it stores; "+
		"upgrade %s first, or remove a member that is gone with `muster node remove NODE`", f.Use, nameNodes(nodes))
}

// checkFeature refuses a store in which a feature is in use that this build lacks.
func checkFeature(key *keyParts, _ []byte) error {
	if pb.FindFeature(key.id) == nil {
		return fmt.Errorf("the cluster's data uses the feature %s, which this muster lacks; install a newer muster", key.id)
	}
	return nil
}

func (s *State) setFeature(key *keyParts, record *pb.FeatureRecord, _ int64, _ *Delta) {
	setOrDelete(s.features, key.id, record)
}

// requiredFeatures returns what a new version with that spec requires of its nodes. job is nil if it is new.
//
// A feature is left out where a version that an older build accepted has done without
// it. So a job that ran on the old nodes before an upgrade can still be changed during it.
func requiredFeatures(job *Job, spec *pb.JobSpec) []*pb.RequiredFeature {
	required := spec.RequiredFeatures()
	if job == nil {
		return required
	}
	return slices.DeleteFunc(required, func(r *pb.RequiredFeature) bool {
		for _, v := range job.Versions {
			group := v.Spec.Group(r.Group)
			needed := group != nil && pb.FindFeature(r.Feature).NeededBy(v.Spec, group)
			if needed && !slices.Contains(v.FeaturesOf(r.Group), r.Feature) {
				return true
			}
		}
		return false
	})
}
