package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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

// VariableEdit makes a variable's next version from those that it has, of which the current one is last.
// It may be called more than once, and from another goroutine.
type VariableEdit func(state *State, versions []VariableVersion) (VariableWrite, error)

// VariableWrite is what a VariableEdit has made.
type VariableWrite struct {
	// Record is nil if the variable is as it should be already. That makes no version, which would push an older one out.
	Record *pb.VariableRecord
	// Verb, such as "written", and Detail are for the audit.
	Verb, Detail string
}

// PutVariable adds the version that edit makes, and returns it without its items. A request that has
// already taken effect changes nothing, and gets the same answer, but with the present readers.
func (s *Store) PutVariable(
	ctx context.Context, key VariableKey, act Attribution, request RequestID, edit VariableEdit,
) (*pb.Variable, error) {
	noRoom := s.makeRoom(variableKind.quota.people)
	var answer *pb.Variable
	err := s.writeCluster(ctx, func(b *clusterBatch) error {
		versions := b.versions(key)
		answer = &pb.Variable{}
		repeated, err := b.lookup(request, answer)
		if repeated {
			if len(versions) > 0 {
				answer.Readers = versions[len(versions)-1].Readers
			}
			return err
		}
		if noRoom != nil {
			return noRoom
		}

		write, err := edit(b.state, versions)
		if err != nil {
			return err
		}
		if record := write.Record; record != nil {
			record.Time = pb.Time(act.Time)
			record.By = act.By
			versions = lastN(withNextVersion(versions, record), VariableVersionsKept+1)
			b.variables[key] = versions
			b.size += 2 * proto.Size(record) // The one before it is written too, as a past version.
		}
		current := versions[len(versions)-1]
		answer = &pb.Variable{Version: current.Number, Time: current.Time, By: current.By}
		b.remember(request, answer)
		answer.Readers = current.Readers
		b.state.auditChange(&b.txn, key.Namespace, act, fmt.Sprintf("variable %s %s", key, write.Verb), write.Detail)
		return nil
	})
	if err != nil {
		return nil, err
	}
	answer.Namespace = key.Namespace
	answer.Path = key.Path
	return answer, nil
}

// DeleteVariable deletes a variable with all its versions, unless the request has already taken effect.
func (s *Store) DeleteVariable(ctx context.Context, key VariableKey, act Attribution, request RequestID) error {
	return s.writeCluster(ctx, func(b *clusterBatch) error {
		if repeated, err := b.lookup(request, &pb.VariableRecord{}); repeated {
			return err
		}
		if len(b.versions(key)) == 0 {
			return ErrNoVariable
		}
		b.variables[key] = nil
		b.remember(request, &pb.VariableRecord{Time: pb.Time(act.Time), By: act.By})
		b.state.auditChange(&b.txn, key.Namespace, act, fmt.Sprintf("variable %s deleted", key), "")
		return nil
	})
}
