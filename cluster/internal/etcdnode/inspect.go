package etcdnode

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
)

// LogSummary describes a raft log on disk.
type LogSummary struct {
	// Snapshot is the index of the last snapshot.
	Snapshot uint64
	// Committed is the index of the last entry that is known to be committed.
	Committed uint64

	last  uint64   // the index of the last entry
	owner types.ID // the member whose log it is
}

// databaseSummary says how far a member has applied its log, and who the voters were by then.
type databaseSummary struct {
	applied uint64
	voters  []types.ID
}

// Inspect looks for the damage that etcd would crash on, or would not notice. It writes nothing.
func (d Dir) Inspect() (LogSummary, error) {
	log, err := inspectLog(d.walPath())
	if err != nil {
		return LogSummary{}, fmt.Errorf("its log cannot be read: %w", err)
	}
	db, err := inspectDatabase(d.databasePath())
	if err != nil {
		return LogSummary{}, err
	}

	// With other voters, an entry that they have committed is applied while it is being
	// logged. A crash can then leave the database ahead of the log, and they send the rest
	// again. A lone voter logs each entry first, so its log must hold all that it has applied.
	logged := d.logMark().read()
	hasOtherVoters := slices.ContainsFunc(db.voters, func(id types.ID) bool { return id != log.owner })
	if !hasOtherVoters {
		logged = max(logged, db.applied)
	}
	if log.last < logged {
		return LogSummary{}, fmt.Errorf("its log is cut short, at entry %d of at least %d", log.last, logged)
	}
	return log, nil
}

func inspectLog(dir string) (LogSummary, error) {
	snapshots, err := wal.ValidSnapshotEntries(zap.NewNop(), dir)
	if err != nil || len(snapshots) == 0 {
		return LogSummary{}, errors.Join(errors.New("it has no beginning"), err)
	}
	snapshot := snapshots[len(snapshots)-1]

	reader, err := wal.OpenForRead(zap.NewNop(), dir, snapshot)
	if err != nil {
		return LogSummary{}, err
	}
	defer reader.Close()
	header, state, entries, err := reader.ReadAll() // This passes over a last write that was torn.
	if err != nil {
		return LogSummary{}, err
	}
	var metadata etcdserverpb.Metadata
	if err := proto.Unmarshal(header, &metadata); err != nil {
		return LogSummary{}, err
	}

	summary := LogSummary{
		Snapshot:  snapshot.GetIndex(),
		Committed: state.GetCommit(),
		last:      snapshot.GetIndex(),
		owner:     types.ID(metadata.GetNodeID()),
	}
	if len(entries) > 0 {
		summary.last = entries[len(entries)-1].GetIndex()
	}
	return summary, nil
}

func inspectDatabase(path string) (summary databaseSummary, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return summary, err
	}
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true, Timeout: time.Second})
	if err != nil {
		return summary, fmt.Errorf("its database cannot be read: %w", err)
	}
	defer db.Close()

	// bbolt panics at a page that is not what it should be.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("its database cannot be read: %v", cause)
		}
	}()
	err = db.View(func(tx *bolt.Tx) (err error) {
		if tx.Size() > info.Size() {
			return errors.New("its database is cut short")
		}
		summary.applied = readAppliedIndex(tx)
		summary.voters, err = readVoters(tx)
		return err
	})
	return summary, err
}

// readAppliedIndex returns 0 if the database records none.
func readAppliedIndex(tx *bolt.Tx) uint64 {
	meta := tx.Bucket(schema.Meta.Name())
	if meta == nil {
		return 0
	}
	value := meta.Get(schema.MetaConsistentIndexKeyName)
	if len(value) != 8 {
		return 0
	}
	return binary.BigEndian.Uint64(value)
}

func readVoters(tx *bolt.Tx) ([]types.ID, error) {
	members := tx.Bucket(schema.Members.Name())
	if members == nil {
		return nil, nil
	}

	var voters []types.ID
	err := members.ForEach(func(_, record []byte) error {
		var m membership.Member
		if err := json.Unmarshal(record, &m); err != nil {
			return fmt.Errorf("its list of members cannot be read: %w", err)
		}
		if !m.IsLearner {
			voters = append(voters, m.ID)
		}
		return nil
	})
	return voters, err
}
