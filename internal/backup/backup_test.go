package backup

import (
	"bytes"
	"fmt"
	"testing"

	"google.golang.org/protobuf/proto"

	"muster/internal/testing/expect"
	"muster/pb"
)

func TestOnlyAWholeBackupReads(t *testing.T) {
	const passphrase = "correct horse"
	chunk := &pb.BackupChunk{Entries: []*pb.Entry{{Key: "/muster/k", Value: []byte("a secret value")}}}
	var file bytes.Buffer
	w, err := NewWriter(&file, passphrase)
	expect.NoError(t, err)
	expect.NoError(t, w.Write(chunk))
	unclosed := file.Len()
	expect.NoError(t, w.Close())
	whole := file.Bytes()

	var read []*pb.BackupChunk
	collect := func(c *pb.BackupChunk) error {
		read = append(read, c)
		return nil
	}
	expect.NoError(t, Read(bytes.NewReader(whole), passphrase, collect))
	if len(read) != 1 || !proto.Equal(read[0], chunk) || bytes.Contains(whole, []byte("secret")) {
		t.Errorf("read %v from %q", read, whole)
	}

	flipped := bytes.Clone(whole)
	flipped[unclosed-1] ^= 1
	for _, c := range []struct {
		content          []byte
		passphrase, want string
	}{
		{whole, "wrong", "passphrase is wrong"},
		{whole[:unclosed], passphrase, "cut short"},
		{whole[:unclosed-5], passphrase, "cut short"},
		{flipped, passphrase, "damaged"},
		{nil, passphrase, "not a Muster backup"},
		{bytes.Repeat([]byte{7}, 100_000), passphrase, "not a Muster backup"},
		{bytes.Replace(whole, []byte("format 1"), []byte("format 2"), 1), passphrase, "install a newer muster"},
		{bytes.ReplaceAll(whole, []byte("\n"), []byte("\r\n")), passphrase, "as a binary file"},
	} {
		expect.Contains(t, fmt.Sprint(Read(bytes.NewReader(c.content), c.passphrase, collect)), c.want)
	}
}
