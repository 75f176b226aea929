package cli

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/testing/expect"
	"muster/pb"
)

// interruptedBackups breaks off its first backup with the code failure, after
// much data. Its later backups are short and whole.
type interruptedBackups struct {
	pb.UnimplementedControlServer
	failure codes.Code
	calls   atomic.Int32
}

func (s *interruptedBackups) Backup(_ *pb.BackupRequest, stream grpc.ServerStreamingServer[pb.BackupChunk]) error {
	chunk := &pb.BackupChunk{Credentials: &pb.Credentials{}, Entries: []*pb.Entry{{}}}
	call := s.calls.Add(1)
	if call > 1 {
		return stream.Send(chunk)
	}

	incompressible := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(incompressible)
	chunk.Entries = append(chunk.Entries, &pb.Entry{Value: incompressible})
	if err := stream.Send(chunk); err != nil {
		return err
	}
	return status.Error(s.failure, "the backup broke off")
}

// backUpFrom runs a backup into an empty directory, and returns what is there afterwards.
func backUpFrom(t *testing.T, node pb.ControlServer) (output string, files []os.DirEntry) {
	t.Helper()
	t.Setenv("MUSTER_PASSPHRASE", "correct horse")
	dir := t.TempDir()
	_, output = runMain(t, "cluster", "backup", filepath.Join(dir, "backup"), "--data-dir", startFakeNode(t, node))
	files, err := os.ReadDir(dir)
	expect.NoError(t, err)
	return output, files
}

func TestABackupStartsOverUnderANewLeader(t *testing.T) {
	output, files := backUpFrom(t, &interruptedBackups{failure: codes.Unavailable})
	expect.Contains(t, output, "1 key backed up")
	if len(files) != 1 {
		t.Fatalf("the directory has %v", files)
	}

	info, err := files[0].Info()
	expect.NoError(t, err)
	if info.Name() != "backup" || info.Size() > 1<<10 || info.Mode() != 0o600 {
		t.Errorf("%s has %d bytes and the mode %s", info.Name(), info.Size(), info.Mode())
	}
}

func TestABackupThatFailsLeavesNoFile(t *testing.T) {
	output, files := backUpFrom(t, &interruptedBackups{failure: codes.DataLoss})
	expect.Contains(t, output, "the backup broke off")
	if len(files) > 0 {
		t.Errorf("the directory has %v", files)
	}
}
