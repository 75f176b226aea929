package nodeagent

import (
	"fmt"
	"path/filepath"
	"time"

	"muster/internal/base/recordfile"
	"muster/pb"
)

// The keys in agent.db.
const (
	stampKey       = "stamp"     // the pb.SetStamp of the last update that was applied
	heldPrefix     = "held/"     // with an alloc's id: its pb.HeldAlloc
	progressPrefix = "progress/" // with an alloc's id: its pb.AllocProgress, if it has saved any
	specPrefix     = "spec/"     // with a job's id and version: the pb.AssignedVersion
)

// versionKey names one version of a job.
type versionKey struct {
	jobID   string
	version uint32
}

func versionOf(a *pb.Assignment) versionKey {
	return versionKey{jobID: a.GetPlaced().GetJobId(), version: a.Version}
}

func (k versionKey) recordKey() string { return fmt.Sprintf("%s%s/%d", specPrefix, k.jobID, k.version) }

// records is the file in which an agent keeps what the next one needs.
type records struct{ file *recordfile.File }

func recordsPath(dataDir string) string { return filepath.Join(dataDir, "agent.db") }

func openRecords(dataDir string) (records, error) {
	file, err := recordfile.Open(recordsPath(dataDir), time.Second)
	return records{file: file}, err
}

func (r records) close() { r.file.Close() }

// savedState is the content of the records.
type savedState struct {
	stamp    *pb.SetStamp
	specs    map[versionKey]*pb.JobSpec
	held     map[string]*pb.HeldAlloc
	progress map[string]*pb.AllocProgress
}

func (r records) load() (*savedState, error) {
	stamps, err := recordfile.Load[pb.SetStamp](r.file, stampKey)
	if err != nil {
		return nil, err
	}
	versions, err := recordfile.Load[pb.AssignedVersion](r.file, specPrefix)
	if err != nil {
		return nil, err
	}
	held, err := recordfile.Load[pb.HeldAlloc](r.file, heldPrefix)
	if err != nil {
		return nil, err
	}
	progress, err := recordfile.Load[pb.AllocProgress](r.file, progressPrefix)
	if err != nil {
		return nil, err
	}

	specs := map[versionKey]*pb.JobSpec{}
	for _, v := range versions {
		specs[versionKey{jobID: v.JobId, version: v.Version}] = v.Spec
	}
	return &savedState{stamp: stamps[""], specs: specs, held: held, progress: progress}, nil
}

// saveChange writes all that an update changes, in one transaction.
func (r records) saveChange(update *pb.SetUpdate, change *setChange) error {
	writes := []recordfile.Write{recordfile.Put(stampKey, update.Stamp)}
	for _, v := range update.Versions {
		writes = append(writes, recordfile.Put(versionKey{jobID: v.JobId, version: v.Version}.recordKey(), v))
	}
	for id, held := range change.allocs {
		writes = append(writes, recordfile.Put(heldPrefix+id, held))
	}
	for _, key := range change.unusedSpecs {
		writes = append(writes, recordfile.Delete(key.recordKey()))
	}
	return r.file.Write(writes...)
}

func (r records) saveProgress(allocID string, progress *pb.AllocProgress) error {
	return r.file.Write(recordfile.Put(progressPrefix+allocID, progress))
}

func (r records) deleteAllocs(ids []string) error {
	var writes []recordfile.Write
	for _, id := range ids {
		writes = append(writes, recordfile.Delete(heldPrefix+id), recordfile.Delete(progressPrefix+id))
	}
	return r.file.Write(writes...)
}
