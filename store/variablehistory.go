package store

import (
	"cmp"
	"slices"

	"muster/pb"
)

// VariableVersionsKept is how many versions of a variable are kept beside its current one.
const VariableVersionsKept = 10

// VariableVersion is a variable as one write left it. The first is number 0.
type VariableVersion struct {
	*pb.VariableRecord
	Number uint32
}

func (k VariableKey) versionKey(number uint32) string {
	return variableVersionKind.key(keyParts{job: JobKey{Namespace: k.Namespace}, id: k.Path, version: number})
}

// VariableVersions returns a variable's versions from the oldest that is kept to the current one, or none if it does not exist.
func (s *State) VariableVersions(key VariableKey) []VariableVersion {
	v := s.variables[key]
	if v == nil {
		return nil
	}
	return withNextVersion(s.pastVersions[key], v.VariableRecord)
}

// withNextVersion returns a copy of versions with one more.
func withNextVersion(versions []VariableVersion, record *pb.VariableRecord) []VariableVersion {
	next := VariableVersion{VariableRecord: record}
	if len(versions) > 0 {
		next.Number = versions[len(versions)-1].Number + 1
	}
	return append(slices.Clip(versions), next)
}

func (s *State) setVariableVersion(parts *keyParts, record *pb.VariableRecord, _ int64, _ *Delta) {
	key := VariableKey{Namespace: parts.job.Namespace, Path: parts.id}
	versions := slices.DeleteFunc(slices.Clone(s.pastVersions[key]), func(v VariableVersion) bool { return v.Number == parts.version })
	if record != nil {
		versions = append(versions, VariableVersion{VariableRecord: record, Number: parts.version})
		slices.SortFunc(versions, func(a, b VariableVersion) int { return cmp.Compare(a.Number, b.Number) })
	}
	s.pastVersions[key] = versions
	if len(versions) == 0 {
		delete(s.pastVersions, key)
	}
}

// versions is State.VariableVersions as the batch has left them so far.
func (b *clusterBatch) versions(key VariableKey) []VariableVersion {
	if versions, changed := b.variables[key]; changed {
		return versions
	}
	return b.state.VariableVersions(key)
}

// writeVariables writes each variable once, as the last request left it.
func (b *clusterBatch) writeVariables() {
	for key, versions := range b.variables {
		b.state.writeVariable(&b.txn, key, versions)
	}
}

// writeVariable makes those all the versions that a variable has. With none, it is deleted.
func (s *State) writeVariable(t *txn, key VariableKey, versions []VariableVersion) {
	var revision int64
	if old := s.variables[key]; old != nil {
		revision = old.Revision
	}
	t.require(key.key(), revision)

	var past []VariableVersion
	if len(versions) == 0 {
		t.delete(key.key())
	} else {
		past = versions[:len(versions)-1]
		t.put(key.key(), versions[len(past)].VariableRecord)
	}

	stored := s.pastVersions[key]
	for _, v := range stored {
		if !slices.ContainsFunc(past, func(kept VariableVersion) bool { return kept.Number == v.Number }) {
			t.delete(key.versionKey(v.Number))
		}
	}
	for _, v := range past {
		if !slices.Contains(stored, v) {
			t.put(key.versionKey(v.Number), v.VariableRecord)
		}
	}
}
