package cluster

import (
	"bytes"
	"fmt"
	"testing"

	"muster/internal/backup"
	"muster/internal/testing/expect"
	"muster/pb"
)

func TestARemovedMemberDoesNotStartOverBesideItsCluster(t *testing.T) {
	leader := found(t)
	gone := leader.addMember(t, "b")
	stream, err := pb.NewControlClient(leader.socket).Backup(t.Context(), &pb.BackupRequest{})
	expect.NoError(t, err)
	var file bytes.Buffer
	w, err := backup.NewWriter(&file, "passphrase")
	expect.NoError(t, err)
	for chunk, end := stream.Recv(); end == nil; chunk, end = stream.Recv() {
		expect.NoError(t, w.Write(chunk))
	}
	expect.NoError(t, w.Close())
	expect.Eventually(t, "it to have the state", func() bool {
		id, err := loadIdentity(gone.DataDir)
		return err == nil && len(id.members()) == 2
	})
	gone.stop()
	leader.remove(t, gone.Name)

	_, err = Recover(t.Context(), gone.DataDir, gone.Log)
	expect.Contains(t, fmt.Sprint(err), "the cluster is still up")
	_, err = Restore(t.Context(), gone.DataDir, "", &file, "passphrase", gone.Log)
	expect.Contains(t, fmt.Sprint(err), "the cluster is still up")
}
