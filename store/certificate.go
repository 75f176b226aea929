package store

import (
	"context"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file holds what ACME authorities have issued. The store cannot read the keys.

// AccountsID is the id of the CertificateRecord that has the accounts with those authorities. No host has such a name.
const AccountsID = "_accounts"

// CertificateSecret returns the name under which a record's key is sealed. No variable has it, since no namespace is empty.
func CertificateSecret(id string) VariableKey { return VariableKey{Path: "certificates/" + id} }

// Certificate returns the record of a host, or nil.
func (s *State) Certificate(id string) *pb.CertificateRecord { return s.certificates[id] }

// CertificateIDs returns those of all the records, in order.
func (s *State) CertificateIDs() []string { return slices.Sorted(maps.Keys(s.certificates)) }

// SettingsRevision returns when the cluster's settings were last written.
func (s *State) SettingsRevision() int64 { return s.settingsRevision }

func (s *State) setCertificate(key *keyParts, record *pb.CertificateRecord, _ int64, _ *Delta) {
	setOrDelete(s.certificates, key.id, record)
}

// EditCertificate replaces a record by what edit makes of a copy of it, which is empty if there is none. An empty result
// deletes it. edit is called in a view and while no rotation reseals the record, so it must do its sealing itself.
func (s *Store) EditCertificate(ctx context.Context, id string, edit func(*pb.CertificateRecord) error) error {
	return s.update(ctx, func(state *State, t *txn) error {
		key, old := certificateKind.key(keyParts{id: id}), state.Certificate(id)
		record := &pb.CertificateRecord{}
		proto.Merge(record, old)
		if err := edit(record); err != nil {
			return err
		}
		t.lock(certificateKind.prefix())
		switch {
		case proto.Equal(record, old):
		case proto.Size(record) == 0:
			t.delete(key)
		default:
			t.put(key, record)
		}
		return nil
	})
}

func (reseal Resealer) certificate(id string, record *pb.CertificateRecord) {
	if len(record.Sealed) == 0 {
		return
	}
	if sealed := reseal(CertificateSecret(id), record.Sealed); sealed != nil {
		record.Sealed = sealed
	}
}

// resealCertificates is ResealVariables for these records.
func (s *Store) resealCertificates(reseal Resealer) error {
	// This waits for the write that is under way, so that the state has the record that it adds.
	ticket := s.locks.enqueue(nil, certificateKind.prefix())
	err := s.awaitLocks(s.ctx, ticket)
	ticket.release()

	var ids []string
	s.View(func(state *State) { ids = state.CertificateIDs() })
	for _, id := range ids {
		if err != nil {
			break
		}
		err = s.EditCertificate(s.ctx, id, func(record *pb.CertificateRecord) error {
			reseal.certificate(id, record)
			return nil
		})
	}
	return err
}
