package proxy

import (
	"cmp"
	"net/url"
	"strings"
)

// This file matches a request's path with a site's routes. The path is passed on as it came, and servers differ in how they
// read one. So a path is refused unless every reading of it stays within its route.

// hasDotSegment reports whether some server would find "." or ".." among the segments of a decoded path.
func hasDotSegment(path string) bool {
	if !strings.Contains(path, ".") {
		return false
	}
	for segment := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' || r == '\\' }) {
		if name, _, _ := strings.Cut(segment, ";"); name == "." || name == ".." {
			return true
		}
	}
	return false
}

// longestMatch returns the route for a decoded path, or nil. A prefix matches whole segments.
func (s *site) longestMatch(path string) *route {
	for i := range s.routes {
		rest, ok := strings.CutPrefix(path, s.routes[i].Path)
		if ok && (rest == "" || rest[0] == '/' || s.routes[i].Path == "/") {
			return &s.routes[i]
		}
	}
	return nil
}

// keepEscapedSlashes turns each into a byte that no route has, so that it separates no segments once the path is decoded.
var keepEscapedSlashes = strings.NewReplacer("%2F", "%00", "%2f", "%00")

// match returns the route of a URL among some sites, or nil. It reports false for a path that must be refused.
func match(sites [2]*site, u *url.URL) (found *route, ok bool) {
	find := func(path string) *route {
		for _, s := range sites {
			if s == nil {
				continue
			}
			if r := s.longestMatch(path); r != nil {
				return r
			}
		}
		return nil
	}

	path := cmp.Or(u.Path, "/")
	if path[0] != '/' || hasDotSegment(path) {
		return nil, false
	}
	found = find(path)
	if u.RawPath == "" {
		return found, true
	}
	strict, err := url.PathUnescape(keepEscapedSlashes.Replace(u.RawPath))
	return found, err == nil && find(strict) == found
}
