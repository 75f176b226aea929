package artifact

import (
	"context"
	"crypto/md5"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"path"
	"strings"
)

// maxChecksumListSize bounds the download of a list of checksums.
const maxChecksumListSize = 1 << 20

// hashByHexLen has the supported hashes by the number of hex digits in their sums, which tells them apart.
var hashByHexLen = map[int]func() hash.Hash{32: md5.New, 40: sha1.New, 64: sha256.New, 128: sha512.New}

// wantedChecksum returns the checksum that the download must have, in lower-case hex, or "" if there is none.
// The spec gives it as [TYPE:]HEX, or as file:URL for a list in which to look up name.
func (req Request) wantedChecksum(ctx context.Context, name string) (string, error) {
	if req.Spec.Checksum == "" {
		return "", nil
	}
	sum := req.Spec.Checksum[strings.Index(req.Spec.Checksum, ":")+1:]
	if strings.HasPrefix(req.Spec.Checksum, "file:") {
		var list strings.Builder
		if err := req.copyURL(ctx, &list, sum, maxChecksumListSize); err != nil {
			return "", fmt.Errorf("its checksums at %s: %w", DisplayName(sum), err)
		}
		sum = findChecksum(list.String(), name)
		if sum == "" {
			return "", fmt.Errorf("its list of checksums has none for %s", name)
		}
	}
	if _, err := hex.DecodeString(sum); err != nil || hashByHexLen[len(sum)] == nil {
		return "", errors.New("its checksum is not one of md5, sha1, sha256 or sha512 in hex digits")
	}
	return strings.ToLower(sum), nil
}

// findChecksum returns the checksum of name in a list, or "". The list has lines of
// "SUM  NAME" or "SHA256 (NAME) = SUM", or is one checksum and nothing else.
func findChecksum(list, name string) string {
	if alone := strings.Fields(list); len(alone) == 1 {
		return alone[0]
	}
	for line := range strings.Lines(list) {
		fields := strings.Fields(line)
		switch {
		case len(fields) == 2 && path.Base(strings.TrimPrefix(fields[1], "*")) == name:
			return fields[0]
		case len(fields) == 4 && path.Base(strings.Trim(fields[1], "()")) == name:
			return fields[3]
		}
	}
	return ""
}
