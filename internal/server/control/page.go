package control

import (
	"encoding/base64"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/textfmt"
)

// pageTokenMark tells a token from other text that happens to decode.
const pageTokenMark = "after:"

type pageRequest interface {
	GetPageSize() uint32
	GetPageToken() string
}

// page returns the items that a request asks for, in the order of their keys. A
// token holds the last key, and not a position, so an item that stays in the
// list is seen exactly once, whatever else comes and goes between pages.
func page[T any](req pageRequest, all []T, key func(T) string) (items []T, next string, err error) {
	raw, err := base64.RawURLEncoding.DecodeString(req.GetPageToken())
	after, marked := strings.CutPrefix(string(raw), pageTokenMark)
	if req.GetPageToken() != "" && (err != nil || !marked) {
		return nil, "", status.Errorf(codes.InvalidArgument, "page_token %q is not one that a list has given; pass on next_page_token as it is", textfmt.Clip(req.GetPageToken(), 40))
	}
	type keyed struct {
		key  string
		item T
	}
	rest := make([]keyed, 0, len(all))
	for _, item := range all {
		if k := key(item); k > after {
			rest = append(rest, keyed{k, item})
		}
	}
	slices.SortFunc(rest, func(a, b keyed) int { return strings.Compare(a.key, b.key) })
	if size := int(req.GetPageSize()); size > 0 && size < len(rest) {
		rest, next = rest[:size], base64.RawURLEncoding.EncodeToString([]byte(pageTokenMark+rest[size-1].key))
	}
	return viewsOf(rest, func(k keyed) T { return k.item }), next, nil
}

// sortKey orders by one name and then by another. No name holds a NUL.
func sortKey(first, second string) string { return first + "\x00" + second }

func viewsOf[T, V any](items []T, view func(T) V) []V {
	views := make([]V, len(items))
	for i, item := range items {
		views[i] = view(item)
	}
	return views
}
