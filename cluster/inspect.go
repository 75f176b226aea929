package cluster

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/types"
	etcdmembership "go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
)

// raftLog says whose a log is, and holds indexes into it.
type raftLog struct {
	owner                     types.ID
	snapshot, committed, last uint64
}

// database says how far a member has applied its log, and who voted by then.
type database struct {
	applied uint64
	voters  []types.ID
}

// inspectEtcd finds, without writing, the damage that etcd would crash on or paper over.
func inspectEtcd(dir string) (raftLog, error) {
	log, err := inspectLog(filepath.Join(dir, "member", "wal"))
	if err != nil {
		return log, fmt.Errorf("its log cannot be read: %w", err)
	}
	db, err := inspectDatabase(filepath.Join(dir, "member", "snap", "db"))
	if err != nil {
		return log, err
	}
	// What others have committed is applied while it is being logged, so a crash can leave
	// the database ahead, and they send the rest again. A lone voter logs each entry first.
	logged := markIn(dir).read()
	if !slices.ContainsFunc(db.voters, func(id types.ID) bool { return id != log.owner }) {
		logged = max(logged, db.applied)
	}
	if log.last < logged {
		return log, fmt.Errorf("its log is cut short, at entry %d of at least %d", log.last, logged)
	}
	return log, nil
}

func inspectLog(dir string) (log raftLog, err error) {
	snapshots, err := wal.ValidSnapshotEntries(zap.NewNop(), dir)
	if err != nil || len(snapshots) == 0 {
		return log, errors.Join(errors.New("it has no beginning"), err)
	}
	snapshot := snapshots[len(snapshots)-1]
	w, err := wal.OpenForRead(zap.NewNop(), dir, snapshot)
	if err != nil {
		return log, err
	}
	defer w.Close()
	header, state, entries, err := w.ReadAll() // which passes over a last write that was torn
	if err != nil {
		return log, err
	}
	var metadata etcdserverpb.Metadata
	err = proto.Unmarshal(header, &metadata)
	log = raftLog{owner: types.ID(metadata.GetNodeID()), snapshot: snapshot.GetIndex(), committed: state.GetCommit(), last: snapshot.GetIndex()}
	if len(entries) > 0 {
		log.last = entries[len(entries)-1].GetIndex()
	}
	return log, err
}

func inspectDatabase(path string) (found database, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return found, err
	}
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true, Timeout: time.Second})
	if err != nil {
		return found, fmt.Errorf("its database cannot be read: %w", err)
	}
	defer db.Close()
	defer func() { // bbolt panics at a page that is not what it should be
		if damage := recover(); damage != nil {
			err = fmt.Errorf("its database cannot be read: %v", damage)
		}
	}()
	err = db.View(func(tx *bolt.Tx) error {
		if tx.Size() > info.Size() {
			return errors.New("its database is cut short")
		}
		if meta := tx.Bucket(schema.Meta.Name()); meta != nil && len(meta.Get(schema.MetaConsistentIndexKeyName)) == 8 {
			found.applied = binary.BigEndian.Uint64(meta.Get(schema.MetaConsistentIndexKeyName))
		}
		members := tx.Bucket(schema.Members.Name())
		if members == nil {
			return nil
		}
		return members.ForEach(func(_, record []byte) error {
			var m etcdmembership.Member
			if err := json.Unmarshal(record, &m); err != nil {
				return fmt.Errorf("its list of members cannot be read: %w", err)
			}
			if !m.IsLearner {
				found.voters = append(found.voters, m.ID)
			}
			return nil
		})
	})
	return found, err
}
