package backup

import (
	"bytes"
	"compress/flate"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"io"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// Writer writes one backup. Until Close is called, the backup reads as truncated.
type Writer struct {
	out    io.Writer
	cipher *frameCipher
}

// NewWriter begins a backup.
func NewWriter(out io.Writer, passphrase string) (*Writer, error) {
	salt := make([]byte, saltSize)
	rand.Read(salt)
	cipher, err := newFrameCipher(passphrase, salt)
	if err != nil {
		return nil, err
	}

	if _, err := fmt.Fprintf(out, "%s%d\n%s", magic, format, salt); err != nil {
		return nil, err
	}
	w := &Writer{out: out, cipher: cipher}
	return w, w.writeFrame(nil)
}

// Write adds a chunk.
func (w *Writer) Write(chunk *pb.BackupChunk) error {
	encoded, err := proto.Marshal(chunk)
	if err != nil {
		return err
	}

	// None of these can fail: the level is valid, and a buffer takes every write.
	var compressed bytes.Buffer
	compressor, _ := flate.NewWriter(&compressed, flate.BestSpeed)
	_, _ = compressor.Write(encoded)
	_ = compressor.Close()
	return w.writeFrame(compressed.Bytes())
}

// Close ends the backup. It does not close the writer underneath.
func (w *Writer) Close() error { return w.writeFrame(nil) }

func (w *Writer) writeFrame(payload []byte) error {
	aead := w.cipher.aead
	frame := binary.BigEndian.AppendUint32(nil, uint32(len(payload)+aead.Overhead()))
	frame = aead.Seal(frame, w.cipher.nextNonce(), payload, nil)
	_, err := w.out.Write(frame)
	return err
}
