package control

import (
	"encoding/base64"
	"iter"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/textfmt"
	"muster/store"
)

// pageTokenMark tells a token from other text that happens to decode.
const pageTokenMark = "after:"

// maxPageSize is more than any list holds, and stands for a request with no size.
const maxPageSize = 1 << 30

type pageRequest interface {
	GetPageSize() uint32
	GetPageToken() string
}

// page is the part of a list that a request asks for. A list is in the order of
// its items' keys. A token holds the last key, and not a position, so an item that
// stays in the list is seen exactly once, whatever else comes and goes between pages.
type page struct {
	after string // the last key of the page before, or ""
	size  int

	// These are set as the page is filled.
	length    int
	lastKey   string
	nextToken string
}

func newPage(req pageRequest) (*page, error) {
	p := &page{size: maxPageSize}
	if size := req.GetPageSize(); size > 0 {
		p.size = int(min(size, maxPageSize))
	}
	token := req.GetPageToken()
	if token == "" {
		return p, nil
	}

	raw, err := base64.RawURLEncoding.DecodeString(token)
	after, marked := strings.CutPrefix(string(raw), pageTokenMark)
	if err != nil || !marked {
		return nil, status.Errorf(codes.InvalidArgument,
			"page_token %q is not one that a list has given; pass on next_page_token as it is", textfmt.Truncate(token, 40))
	}
	p.after = after
	return p, nil
}

// offer takes the key of the list's next item, and calls add if the item is on
// the page. It reports false once the page is complete.
func (p *page) offer(key string, add func()) bool {
	if key <= p.after {
		return true
	}
	if p.length == p.size {
		p.nextToken = base64.RawURLEncoding.EncodeToString([]byte(pageTokenMark + p.lastKey))
		return false
	}
	add()
	p.length++
	p.lastKey = key
	return true
}

// fillPage returns the items of a page. They must never change, and so need no view.
func fillPage[T any](p *page, items iter.Seq[T], key func(T) string) []T {
	var onPage []T
	for item := range items {
		if !p.offer(key(item), func() { onPage = append(onPage, item) }) {
			break
		}
	}
	return onPage
}

// scanPage returns the views of a page's items, which are a snapshot from the mirror.
func scanPage[T store.Item, V any](s *Server, p *page, items iter.Seq[T], key func(T) string, view func(*store.State, T) V) []V {
	var views []V
	store.Scan(s.Store.Mirror, items, func(state *store.State, item T) bool {
		return p.offer(key(item), func() { views = append(views, view(state, item)) })
	})
	return views
}

// joinKey returns a key that orders by one name and then by another. No name holds a NUL.
func joinKey(first, second string) string { return first + "\x00" + second }

// splitKey is the inverse of joinKey.
func splitKey(key string) (first, second string) {
	first, second, _ = strings.Cut(key, "\x00")
	return first, second
}
