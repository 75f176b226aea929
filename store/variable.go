package store

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"path"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// ErrNoVariable says that the variable to delete does not exist.
var ErrNoVariable = errors.New("there is no such variable")

// VariableKey names a variable.
type VariableKey struct {
	Namespace string
	Path      string
}

func (k VariableKey) String() string { return k.Namespace + "/" + k.Path }

func (k VariableKey) key() string {
	return variableKind.key(keyParts{job: JobKey{Namespace: k.Namespace}, id: k.Path})
}

// Variable is a set of secret items, which the store cannot read. It never
// changes: each write of its record makes a new Variable.
type Variable struct {
	*pb.VariableRecord
	Key      VariableKey
	Revision int64
}

// ReadableBy reports whether the variable is under the job's own path, or has been opened to it.
func (v *Variable) ReadableBy(job JobKey) bool {
	if v.Key.Namespace != job.Namespace {
		return false
	}
	if strings.HasPrefix(v.Key.Path+"/", "nomad/jobs/"+job.Name+"/") {
		return true
	}
	return slices.ContainsFunc(v.Readers, func(glob string) bool {
		matches, _ := path.Match(glob, job.Name)
		return matches
	})
}

// Variable returns the variable with that key, or nil.
func (s *State) Variable(key VariableKey) *Variable { return s.variables[key] }

// Variables returns a snapshot of every variable, by namespace and then by path.
func (s *State) Variables() iter.Seq[*Variable] { return s.variablesByKey.all() }

// VariablesFrom is Variables for those whose key is not before first.
func (s *State) VariablesFrom(first VariableKey) iter.Seq[*Variable] {
	return s.variablesByKey.from(&Variable{Key: first})
}

// Compare orders keys by namespace, and then by path.
func (k VariableKey) Compare(other VariableKey) int {
	return cmp.Or(strings.Compare(k.Namespace, other.Namespace), strings.Compare(k.Path, other.Path))
}

func compareVariableKeys(a, b *Variable) int { return a.Key.Compare(b.Key) }

func (s *State) setVariable(parts *keyParts, record *pb.VariableRecord, revision int64, d *Delta) {
	key := VariableKey{Namespace: parts.job.Namespace, Path: parts.id}
	v := &Variable{VariableRecord: record, Key: key, Revision: revision}
	if s.variables[key] != nil {
		delete(s.variables, key)
		addCount(s.variablesInNamespace, key.Namespace, -1)
	}
	if record != nil {
		s.variables[key] = v
		addCount(s.variablesInNamespace, key.Namespace, +1)
	}
	s.variablesByKey.set(v, record != nil)
	d.markVariable(key)
}

// VariableEdit makes a variable's new record from its old one, which is nil if
// there is none. It may be called more than once, and from another goroutine.
type VariableEdit func(state *State, old *pb.VariableRecord) (*pb.VariableRecord, error)

// PutVariable replaces a variable's record with what edit makes of it, and
// returns the new record. A request that has already taken effect changes
// nothing, and gets a record with its own time and author and the present readers.
func (s *Store) PutVariable(
	ctx context.Context, key VariableKey, act Attribution, request RequestID, edit VariableEdit,
) (*pb.VariableRecord, error) {
	noRoom := s.makeRoom(variableKind.quota.people)
	var record *pb.VariableRecord
	err := s.writeCluster(ctx, func(b *clusterBatch) error {
		old := b.variable(key)
		record = &pb.VariableRecord{}
		repeated, err := b.lookup(request, record)
		if repeated {
			record.Readers = old.GetReaders()
			return err
		}
		if noRoom != nil {
			return noRoom
		}

		record, err = edit(b.state, old)
		if err != nil {
			return err
		}
		record.Time = pb.Time(act.Time)
		record.By = act.By
		b.variables[key] = record
		b.size += proto.Size(record)
		b.remember(request, &pb.VariableRecord{Time: record.Time, By: record.By})
		b.state.logCluster(&b.txn, act, "variable %s written", key)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return record, nil
}

// DeleteVariable deletes a variable, unless the request has already taken effect.
func (s *Store) DeleteVariable(ctx context.Context, key VariableKey, act Attribution, request RequestID) error {
	return s.writeCluster(ctx, func(b *clusterBatch) error {
		if repeated, err := b.lookup(request, &pb.VariableRecord{}); repeated {
			return err
		}
		if b.variable(key) == nil {
			return ErrNoVariable
		}
		b.variables[key] = nil
		b.remember(request, &pb.VariableRecord{Time: pb.Time(act.Time), By: act.By})
		b.state.logCluster(&b.txn, act, "variable %s deleted", key)
		return nil
	})
}

// variable returns a variable's record as the batch has left it so far, or nil.
func (b *clusterBatch) variable(key VariableKey) *pb.VariableRecord {
	if record, changed := b.variables[key]; changed {
		return record
	}
	if v := b.state.variables[key]; v != nil {
		return v.VariableRecord
	}
	return nil
}

// writeVariables writes each variable once, as the last request left it.
func (b *clusterBatch) writeVariables() {
	for key, record := range b.variables {
		var revision int64
		if old := b.state.variables[key]; old != nil {
			revision = old.Revision
		}
		b.txn.require(key.key(), revision)
		b.txn.putOrDelete(key.key(), record)
	}
}
