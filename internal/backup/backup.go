// Package backup writes and reads the file of `muster cluster backup`.
//
// The file is one line of text with the format's number, 16 bytes of salt, and
// then frames. A frame is a 32-bit length, and a compressed pb.BackupChunk
// sealed with AES-256-GCM. The key is PBKDF2-SHA256 of the passphrase.
//
// A frame's nonce is its number, and the first and the last frames are empty.
// So a reader can tell three failures apart: with a wrong passphrase the first
// frame does not open, in a damaged file a later one does not, and a truncated
// file lacks the last.
package backup

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/pbkdf2"
	"crypto/sha256"
	"encoding/binary"
)

const (
	magic  = "muster backup, format "
	format = 1

	saltSize      = 16
	keySize       = 32
	keyIterations = 600_000
	// maxFrameSize bounds a chunk, compressed or not.
	maxFrameSize = 16 << 20
)

// frameCipher is the cipher of one file. It counts the frames, to give each its nonce.
type frameCipher struct {
	aead   cipher.AEAD
	frames uint64
}

func newFrameCipher(passphrase string, salt []byte) (*frameCipher, error) {
	key, err := pbkdf2.Key(sha256.New, passphrase, salt, keyIterations, keySize)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCM(block)
	if err != nil {
		return nil, err
	}
	return &frameCipher{aead: aead}, nil
}

// nextNonce returns the number of the next frame, from 1, padded with leading zeros.
func (c *frameCipher) nextNonce() []byte {
	c.frames++
	padding := make([]byte, c.aead.NonceSize()-8)
	return binary.BigEndian.AppendUint64(padding, c.frames)
}
