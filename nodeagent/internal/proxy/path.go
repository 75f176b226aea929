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

// matches takes a decoded path. A prefix matches whole segments.
func (r *route) matches(path string) bool {
	rest, ok := strings.CutPrefix(path, r.Path)
	return ok && (rest == "" || rest[0] == '/' || r.Path == "/")
}

// findRoute returns the longest match of the first site that has one, or nil. A new route takes nothing from another until it has an instance.
func findRoute(sites [2]*site, path string) (first *route) {
	for _, s := range sites {
		if s == nil {
			continue
		}
		for i := range s.routes {
			switch r := &s.routes[i]; {
			case !r.matches(path):
			case r.Settled || r.pool.hasStable.Load():
				return r
			case first == nil:
				first = r
			}
		}
	}
	return first
}

// keepEscapedSlashes turns each into a byte that no route has, so that it separates no segments once the path is decoded.
var keepEscapedSlashes = strings.NewReplacer("%2F", "%00", "%2f", "%00")

// match returns the route of a URL among some sites, or nil. It reports false for a path that must be refused.
func match(sites [2]*site, u *url.URL) (found *route, ok bool) {
	path := cmp.Or(u.Path, "/")
	if path[0] != '/' || hasDotSegment(path) {
		return nil, false
	}
	found = findRoute(sites, path)
	if u.RawPath == "" {
		return found, true
	}
	strict, err := url.PathUnescape(keepEscapedSlashes.Replace(u.RawPath))
	return found, err == nil && findRoute(sites, strict) == found
}
