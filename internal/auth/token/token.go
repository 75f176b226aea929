// Package token writes and reads the text of a token. A token carries all that
// its holder needs: where the cluster is, how to recognize it, and a secret.
package token

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base32"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

const prefix = "muster1"

// SessionLife is how long a browser stays signed in, and so the life of a token that is made for one.
const SessionLife = 24 * time.Hour

// encoding uses only letters and digits, so that a double click selects the whole token.
var encoding = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)

// These are the sizes, in bytes, of a token's random parts.
const (
	idSize     = 8
	secretSize = 24
)

var errDamaged = errors.New("the token is damaged or cut short; copy it again, whole")

// New returns a token with a fresh id and secret.
func New(caHash []byte, addresses []string) *pb.Token {
	id := make([]byte, idSize)
	rand.Read(id)
	secret := make([]byte, secretSize)
	rand.Read(secret)
	return &pb.Token{Id: hex.EncodeToString(id), Secret: secret, CaHash: caHash, Addresses: addresses}
}

// Format returns a token's text: a prefix, and then the message and its checksum in base 32.
func Format(t *pb.Token) (string, error) {
	message, err := proto.Marshal(t)
	if err != nil {
		return "", err
	}
	raw := binary.BigEndian.AppendUint32(message, crc32.ChecksumIEEE(message))
	return prefix + encoding.EncodeToString(raw), nil
}

// Parse reads a token's text, which may have been wrapped or quoted on its way.
func Parse(text string) (*pb.Token, error) {
	unwrapped := strings.Join(strings.Fields(text), "")
	unquoted := strings.Trim(unwrapped, `"'`)
	body, ok := strings.CutPrefix(unquoted, prefix)
	if !ok {
		return nil, errors.New("this is not a Muster token, which begins with " + prefix +
			"; make one on a node of the cluster with `muster token create`")
	}

	raw, err := encoding.DecodeString(body)
	if err != nil || len(raw) < crc32.Size {
		return nil, errDamaged
	}
	end := len(raw) - crc32.Size
	message, checksum := raw[:end], raw[end:]
	if binary.BigEndian.Uint32(checksum) != crc32.ChecksumIEEE(message) {
		return nil, errDamaged
	}

	t := &pb.Token{}
	if err := proto.Unmarshal(message, t); err != nil || len(t.Addresses) == 0 {
		return nil, errDamaged
	}
	return t, nil
}

// Hash returns what the cluster keeps of a secret.
func Hash(secret []byte) []byte {
	sum := sha256.Sum256(secret)
	return sum[:]
}

// Check returns an error unless the secret matches the record and the record has not expired. No secret matches a nil record.
func Check(record *pb.TokenRecord, secret []byte, now time.Time) error {
	const remedy = "; make a new one with `muster token create`"
	if subtle.ConstantTimeCompare(record.GetHash(), Hash(secret)) != 1 {
		return errors.New("the cluster does not know this token, which may have been revoked or have expired long ago" + remedy)
	}
	if expiry := record.Expires.AsTime(); now.After(expiry) {
		return errors.New("the token expired at " + expiry.Format(time.RFC3339) + remedy)
	}
	return nil
}
