package backup

import (
	"bufio"
	"bytes"
	"compress/flate"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

var (
	errTruncated       = errors.New("it is cut short; copy it again, whole, or use an earlier backup")
	errDamaged         = errors.New("it is damaged; copy it again, or use an earlier backup")
	errWrongPassphrase = errors.New("the passphrase is wrong; give the one that the backup was made with")
)

// Read calls handle with each chunk of a backup. Only a nil error says that those were all.
func Read(in io.Reader, passphrase string, handle func(*pb.BackupChunk) error) error {
	r := bufio.NewReader(in)
	salt, err := readHeader(r)
	if err != nil {
		return err
	}
	cipher, err := newFrameCipher(passphrase, salt)
	if err != nil {
		return err
	}

	// The first frame is empty, and only tests the passphrase. The cipher counts
	// it unless its length is already wrong, which no passphrase explains.
	_, err = readFrame(r, cipher)
	if errors.Is(err, errDamaged) && cipher.frames == 1 {
		return errWrongPassphrase
	}
	if err != nil {
		return err
	}

	for {
		compressed, err := readFrame(r, cipher)
		if err != nil {
			return err
		}
		if len(compressed) == 0 {
			return nil
		}
		chunk, err := decodeChunk(compressed)
		if err != nil {
			return errDamaged
		}
		if err := handle(chunk); err != nil {
			return err
		}
	}
}

// readHeader checks the first line, and returns the salt.
func readHeader(r *bufio.Reader) (salt []byte, err error) {
	// A file with no end of line is judged below, by how it begins.
	line, err := r.ReadSlice('\n')
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, bufio.ErrBufferFull) {
		return nil, err
	}

	rest, isBackup := strings.CutPrefix(string(line), magic)
	found, _ := strconv.Atoi(strings.TrimSpace(rest))
	switch {
	case !isBackup:
		return nil, errors.New("it is not a Muster backup; give a file that `muster cluster backup` wrote")
	case found > format:
		return nil, fmt.Errorf("it has format %d and this muster reads format %d; install a newer muster", found, format)
	case strings.HasSuffix(rest, "\r\n"):
		return nil, errors.New("it has been converted as if it were text; copy it again, as a binary file")
	}

	salt = make([]byte, saltSize)
	if _, err := io.ReadFull(r, salt); err != nil {
		return nil, errTruncated
	}
	return salt, nil
}

// readFrame returns the decrypted payload of the next frame.
func readFrame(r io.Reader, cipher *frameCipher) ([]byte, error) {
	var length uint32
	if err := binary.Read(r, binary.BigEndian, &length); err != nil {
		return nil, errTruncated
	}
	if length > maxFrameSize {
		return nil, errDamaged
	}

	sealed := make([]byte, length)
	if _, err := io.ReadFull(r, sealed); err != nil {
		return nil, errTruncated
	}
	payload, err := cipher.aead.Open(sealed[:0], cipher.nextNonce(), sealed, nil)
	if err != nil {
		return nil, errDamaged
	}
	return payload, nil
}

func decodeChunk(compressed []byte) (*pb.BackupChunk, error) {
	decompressor := flate.NewReader(bytes.NewReader(compressed))
	encoded, err := io.ReadAll(io.LimitReader(decompressor, maxFrameSize))
	if err != nil {
		return nil, err
	}
	chunk := &pb.BackupChunk{}
	return chunk, proto.Unmarshal(encoded, chunk)
}
