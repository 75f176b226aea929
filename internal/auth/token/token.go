// Package token writes and reads the text of a token. A token carries all that
// its holder needs: where the cluster is, how to know it, and a secret.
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

// Letters and digits alone, so that a double click selects the whole token.
var encoding = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)

// New returns a token with a fresh id and secret.
func New(caHash []byte, addresses []string) *pb.Token {
	random := make([]byte, 8+24)
	rand.Read(random)
	return &pb.Token{Id: hex.EncodeToString(random[:8]), Secret: random[8:], CaHash: caHash, Addresses: addresses}
}

// Format returns a token's text.
func Format(t *pb.Token) (string, error) {
	raw, err := proto.Marshal(t)
	return prefix + encoding.EncodeToString(binary.BigEndian.AppendUint32(raw, crc32.ChecksumIEEE(raw))), err
}

// Parse reads a token's text, which may have been wrapped or quoted on its way.
func Parse(text string) (*pb.Token, error) {
	body, ok := strings.CutPrefix(strings.Trim(strings.Join(strings.Fields(text), ""), `"'`), prefix)
	if !ok {
		return nil, errors.New("this is not a Muster token, which begins with " + prefix +
			"; make one on a node of the cluster with `muster token create`")
	}
	raw, err := encoding.DecodeString(body)
	var t pb.Token
	if end := len(raw) - crc32.Size; err != nil || end < 0 ||
		binary.BigEndian.Uint32(raw[end:]) != crc32.ChecksumIEEE(raw[:end]) || proto.Unmarshal(raw[:end], &t) != nil || len(t.Addresses) == 0 {
		return nil, errors.New("the token is damaged or cut short; copy it again, whole")
	}
	return &t, nil
}

// Hash returns what the cluster keeps of a secret.
func Hash(secret []byte) []byte {
	sum := sha256.Sum256(secret)
	return sum[:]
}

// Check returns why a secret is not good for a record, which may be nil, or nil if it is.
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
