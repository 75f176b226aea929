package hcl

import (
	"cmp"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"muster/internal/job"
	"muster/pb"
)

// A job file packs several fields of an artifact into its source, which has the
// form [GETTER::]ADDRESS[//SUBDIRECTORY][?QUERY]. This file unpacks and packs it.

var (
	getterPrefix = regexp.MustCompile(`^([a-z0-9]+)::(.*)$`)
	// hostedRepository matches a repository on a well-known site, which needs no scheme.
	hostedRepository = regexp.MustCompile(`^((?:github\.com|gitlab\.com|bitbucket\.org)/[^/]+/[^/]+)/?(.*)$`)
)

// fetchOptions are the fields that may stand in the options block or in the source's query.
var fetchOptions = []string{"checksum", "archive", "filename", "ref", "depth", "sshkey"}

func (d decoder) decodeArtifact(a *pb.Artifact) {
	d.read("headers", "mode", "destination", "insecure", "chown")
	options := d.textMap("options", nil)
	if d.readAs("source", "source") {
		typed := a.Source
		address, query, _ := strings.Cut(strings.TrimSpace(typed), "?")
		d.decodeAddress(a, address)
		query = extractFetchOptions(query, options)
		d.sensitive.noteParts(typed, a.Source, a.Subdirectory, query)
		switch {
		case query == "":
		case a.Git:
			d.errorf(d.rangeOf("options"), "a repository takes the options ref, depth and sshkey, and not %q", query)
		default:
			a.Source += "?" + query
		}
		d.decodeFetchOptions(a, options)
	}
	d.done()
}

// decodeAddress sets an artifact's source and subdirectory, and whether it is a repository.
func (d decoder) decodeAddress(a *pb.Artifact, address string) {
	getter := ""
	if m := getterPrefix.FindStringSubmatch(address); m != nil {
		getter, address = m[1], m[2]
	}
	if !slices.Contains([]string{"", "git", "http", "https"}, getter) {
		d.errorf(d.rangeOf("source"), "Muster does not fetch with %s; use an https URL, signed if need be, or git", getter)
		d.markIncomplete(d.path.Field("source"))
	}

	scheme, rest, hasScheme := strings.Cut(address, "://")
	if !hasScheme {
		rest = address
	}
	rest, a.Subdirectory, _ = strings.Cut(rest, "//")
	d.derive("source", "subdirectory", job.Absent)

	hosted := hostedRepository.FindStringSubmatch(rest)
	switch {
	case hasScheme:
		a.Source = scheme + "://" + rest
		a.Git = getter == "git" || scheme == "git"
	case hosted != nil && a.Subdirectory == "":
		a.Source = "https://" + hosted[1]
		a.Subdirectory = hosted[2]
		a.Git = true
	case hosted != nil:
		a.Source = "https://" + rest
		a.Git = true
	default:
		a.Source = rest
		a.Git = getter == "git" || job.IsSCPAddress(rest)
	}
}

// extractFetchOptions moves what is meant for Muster from a query to options, and
// the rest of options to the query that it returns. A signed query keeps its order.
func extractFetchOptions(query string, options map[string]string) string {
	var kept []string
	for pair := range strings.SplitSeq(query, "&") {
		name, value, _ := strings.Cut(pair, "=")
		switch {
		case slices.Contains(fetchOptions, name):
			unescaped, _ := url.PathUnescape(value)
			options[name] = cmp.Or(options[name], unescaped, value)
		case pair != "":
			kept = append(kept, pair)
		}
	}

	for _, name := range slices.Sorted(maps.Keys(options)) {
		if slices.Contains(fetchOptions, name) {
			continue
		}
		value := options[name]
		if !job.IsUnresolved(value) {
			value = url.QueryEscape(value)
		}
		kept = append(kept, url.QueryEscape(name)+"="+value)
	}
	return strings.Join(kept, "&")
}

func (d decoder) decodeFetchOptions(a *pb.Artifact, options map[string]string) {
	for _, name := range fetchOptions {
		if options[name] != "" {
			d.derive("options", name, job.Given)
		}
	}
	a.Checksum = options["checksum"]
	a.Archive = options["archive"]
	a.Filename = options["filename"]
	a.Ref = options["ref"]
	a.Sshkey = options["sshkey"]

	depth, err := strconv.ParseUint(cmp.Or(options["depth"], "0"), 10, 31)
	if err != nil {
		d.errorf(d.rangeOf("options"), "depth must be a whole number")
		return
	}
	a.Depth = uint32(depth)
}

func (e encoder) encodeArtifact(a *pb.Artifact) {
	source, query, hasQuery := strings.Cut(a.Source, "?")
	if a.Git {
		source = "git::" + source
	}
	if a.Subdirectory != "" {
		source += "//" + a.Subdirectory
	}
	if hasQuery {
		source += "?" + query
	}
	e.text("source", source)
	e.write("destination", "mode", "insecure", "chown", "headers")
	e.optionalBlock("options", func() { e.write(fetchOptions...) })
}
