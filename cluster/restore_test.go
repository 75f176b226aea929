package cluster

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"testing"

	"muster/cluster/internal/identity"
	"muster/internal/backup"
	"muster/internal/testing/expect"
	"muster/pb"
)

const passphrase = "passphrase"

func (n *testNode) backUp(t *testing.T) io.Reader {
	stream, err := n.control.Backup(t.Context(), &pb.BackupRequest{})
	expect.NoError(t, err)
	var file bytes.Buffer
	writer, err := backup.NewWriter(&file, passphrase)
	expect.NoError(t, err)

	for {
		chunk, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		expect.NoError(t, err)
		expect.NoError(t, writer.Write(chunk))
	}
	expect.NoError(t, writer.Close())
	return &file
}

func TestARemovedMemberDoesNotStartOverBesideItsCluster(t *testing.T) {
	leader := startFounder(t)
	removed := leader.addMember(t, "b")
	file := leader.backUp(t)
	expect.Eventually(t, "it to have the state", func() bool {
		id, err := identity.Load(removed.DataDir, "", removed.Log)
		return err == nil && len(id.Members()) == 2
	})
	removed.stop()
	leader.removeNode(t, removed.Name)

	_, err := Recover(t.Context(), removed.DataDir, removed.Log)
	expect.Contains(t, fmt.Sprint(err), "the cluster is still up")
	_, err = Restore(t.Context(), removed.DataDir, "", file, passphrase, removed.Log)
	expect.Contains(t, fmt.Sprint(err), "the cluster is still up")
}
