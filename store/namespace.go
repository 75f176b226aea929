package store

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file holds the namespaces' settings and what their allocs reserve. A
// namespace needs no record: it is there for as long as anything is in it.

// NamespaceUse is what a quota counts: the wanted allocs of a namespace. Those on silent
// nodes are left out, so that a full quota does not keep them from being replaced.
type NamespaceUse struct {
	Usage
	Allocs int64
}

// PlusAlloc returns u with one alloc added (sign = +1) or taken out (sign = -1).
func (u NamespaceUse) PlusAlloc(sign int, usage Usage) NamespaceUse {
	return NamespaceUse{Usage: u.Plus(int64(sign), usage), Allocs: u.Allocs + int64(sign)}
}

// CountsAgainstQuota reports whether the alloc is part of its NamespaceUse.
func (a *Alloc) CountsAgainstQuota() bool {
	return a.exists() && a.Wanted() && a.Intent.GetUnknownUntil() == nil
}

// Namespace returns a namespace's record, or nil if all of its settings are the defaults.
func (s *State) Namespace(name string) *pb.NamespaceRecord { return s.namespaces[name] }

// NamespaceUse returns what a namespace's allocs reserve.
func (s *State) NamespaceUse(name string) NamespaceUse { return s.namespaceUse[name] }

// VariableCount returns how many variables a namespace has.
func (s *State) VariableCount(namespace string) int { return s.variablesInNamespace[namespace] }

// TokenCount returns how many tokens are kept to a namespace.
func (s *State) TokenCount(namespace string) int { return s.tokensInNamespace[namespace] }

// NamespaceNames returns, in order, the namespaces that have settings, jobs, variables or tokens.
func (s *State) NamespaceNames() []string {
	names := slices.Collect(maps.Keys(s.namespaces))
	for _, counts := range []map[string]int{s.jobsInNamespace, s.variablesInNamespace, s.tokensInNamespace} {
		names = slices.AppendSeq(names, maps.Keys(counts))
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (s *State) setNamespace(key *keyParts, record *pb.NamespaceRecord, _ int64, d *Delta) {
	setOrDelete(s.namespaces, key.job.Namespace, record)
	d.markSettings()
}

func (s *State) countInNamespace(a *Alloc, sign int) {
	name := a.Job.Key.Namespace
	s.namespaceUse[name] = s.namespaceUse[name].PlusAlloc(sign, a.Usage())
	if s.namespaceUse[name].Allocs == 0 {
		delete(s.namespaceUse, name)
	}
}

func namespaceKey(name string) string {
	return namespaceKind.key(keyParts{job: JobKey{Namespace: name}})
}

// UpdateNamespace has edit change a copy of a namespace's record. edit returns what it
// has set, for the event. It may be called more than once.
func (s *Store) UpdateNamespace(ctx context.Context, name string, act Attribution, edit func(*pb.NamespaceRecord) string) error {
	return s.update(ctx, func(state *State, t *txn) error {
		state.updateNamespace(t, name, act, edit)
		return nil
	})
}

func (s *State) updateNamespace(t *txn, name string, act Attribution, edit func(*pb.NamespaceRecord) string) {
	record := &pb.NamespaceRecord{}
	proto.Merge(record, s.namespaces[name])
	changes := edit(record)
	if proto.Equal(record, s.namespaces[name]) {
		return
	}
	t.lock(namespaceKey(name))
	t.put(namespaceKey(name), record)
	s.auditChange(t, name, act, fmt.Sprintf("namespace %s set: %s", name, changes), "")
}

// DeleteNamespace deletes the settings of a namespace that is empty. It does nothing if there are none.
func (s *Store) DeleteNamespace(ctx context.Context, name string, act Attribution) error {
	return s.update(ctx, func(state *State, t *txn) error {
		switch {
		case state.JobCount(name) > 0:
			return refusef("namespace %s still has jobs; remove each with `muster stop JOB --purge --namespace %[1]s`", name)
		case state.VariableCount(name) > 0:
			return refusef("namespace %s still has variables; remove each with `muster var delete PATH --namespace %[1]s`", name)
		case state.TokenCount(name) > 0:
			return refusef("namespace %s still has tokens; find them in `muster token list`, and revoke each", name)
		case state.namespaces[name] == nil:
			return nil
		}
		t.lock(namespaceKey(name))
		t.delete(namespaceKey(name))
		state.auditChange(t, name, act, "namespace "+name+" deleted", "")
		return nil
	})
}
