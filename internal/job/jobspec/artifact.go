package jobspec

import (
	"cmp"
	"encoding/hex"
	"maps"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"muster/pb"
)

var (
	forcedGetter = regexp.MustCompile(`^([a-z0-9]+)::(.*)$`)
	webURL       = regexp.MustCompile(`^(?i:https?)://[^/\s]|^\$\{`)
	gitURL       = regexp.MustCompile(`^(?i:https?|ssh|git)://[^/\s-]|^\$\{`)
	// scpLike and forge are the two ways to name a repository with no scheme.
	scpLike = regexp.MustCompile(`^\w[\w.-]*@\w[\w.-]*:`)
	forge   = regexp.MustCompile(`^((?:github\.com|gitlab\.com|bitbucket\.org)/[^/]+/[^/]+)/?(.*)$`)

	archives     = strings.Fields("false zip tar tar.gz tgz tar.bz2 tbz2 tar.xz txz tar.zst tzst gz bz2 xz zst")
	digestsOfLen = map[int]string{16: "md5", 20: "sha1", 32: "sha256", 64: "sha512"}
	// fetchOptions may stand in the options block or in the source's query.
	fetchOptions = strings.Fields("checksum archive filename ref depth sshkey")
)

func (b *block) artifact() *pb.Artifact {
	a := &pb.Artifact{Destination: "local", Headers: b.textMap("headers", nil)}
	choice(b, "mode", &a.Mode, map[string]pb.Artifact_Mode{"any": pb.Artifact_auto, "file": pb.Artifact_file, "dir": pb.Artifact_dir})
	if b.text("destination", &a.Destination); a.Mode == pb.Artifact_file {
		a.Destination = b.filePath("destination", a.Destination)
	} else {
		a.Destination = b.taskPath("destination", a.Destination)
	}
	b.boolean("insecure", &a.Insecure)
	b.boolean("chown", &a.Chown)
	for name, value := range a.Headers {
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			b.fail(b.where("headers"), "the header %q holds characters that HTTP does not allow", name)
		}
	}

	options := b.textMap("options", nil)
	b.require("source")
	if b.text("source", &a.Source) {
		source, query, _ := strings.Cut(strings.TrimSpace(a.Source), "?")
		b.artifactSource(a, source)
		if query = takeOptions(query, options); query != "" && a.Git {
			b.fail(b.where("options"), "a repository takes the options ref, depth and sshkey, and not %q", query)
		} else if query != "" {
			a.Source += "?" + query
		}
		b.artifactOptions(a, options)
	}
	b.done()
	return a
}

func (b *block) artifactSource(a *pb.Artifact, source string) {
	getter := ""
	if m := forcedGetter.FindStringSubmatch(source); m != nil {
		getter, source = m[1], m[2]
	}
	scheme, rest, hasScheme := strings.Cut(source, "://")
	if !hasScheme {
		rest = source
	}
	rest, a.Subdirectory, _ = strings.Cut(rest, "//")
	a.Source, a.Git = rest, getter == "git"
	switch m := forge.FindStringSubmatch(rest); {
	case hasScheme:
		a.Source, a.Git = scheme+"://"+rest, a.Git || scheme == "git"
	case m != nil && a.Subdirectory == "":
		a.Source, a.Subdirectory, a.Git = "https://"+m[1], m[2], true
	case m != nil:
		a.Source, a.Git = "https://"+rest, true
	case scpLike.MatchString(rest):
		a.Git = true
	}

	switch {
	case !slices.Contains([]string{"", "git", "http", "https"}, getter):
		b.fail(b.where("source"), "Muster does not fetch with %s; use an https URL, signed if need be, or git", getter)
	case a.Git && !gitURL.MatchString(a.Source) && !scpLike.MatchString(a.Source), !a.Git && !webURL.MatchString(a.Source):
		b.fail(b.where("source"), `source must be an http or https URL, or a repository such as "git::https://example.com/app.git"`)
	case a.Subdirectory != "" && !filepath.IsLocal(a.Subdirectory):
		b.fail(b.where("source"), "the subdirectory %q leaves what is fetched", a.Subdirectory)
	case a.Git && a.Mode == pb.Artifact_file:
		b.fail(b.where("mode"), "a repository is not a file; remove mode")
	}
}

// takeOptions moves what is meant for Muster from a query to options, and the
// rest of options to the query that it returns. A signed query keeps its order.
func takeOptions(query string, options map[string]string) string {
	var kept []string
	for pair := range strings.SplitSeq(query, "&") {
		if name, value, _ := strings.Cut(pair, "="); slices.Contains(fetchOptions, name) {
			plain, _ := url.PathUnescape(value)
			options[name] = cmp.Or(options[name], plain, value)
		} else if pair != "" {
			kept = append(kept, pair)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(options)) {
		if value := options[name]; !slices.Contains(fetchOptions, name) {
			if !unresolved(value) {
				value = url.QueryEscape(value)
			}
			kept = append(kept, url.QueryEscape(name)+"="+value)
		}
	}
	return strings.Join(kept, "&")
}

func (b *block) artifactOptions(a *pb.Artifact, options map[string]string) {
	at := b.where("options")
	foreign, sort := fetchOptions[3:], "a repository"
	if a.Git {
		foreign, sort = fetchOptions[:3], "a download"
	}
	for _, name := range foreign {
		if options[name] != "" {
			b.fail(at, `the option %s is for %s; a repository's source starts with "git::"`, name, sort)
		}
	}
	a.Ref, a.Sshkey, a.Filename, a.Archive = options["ref"], options["sshkey"], options["filename"], strings.ToLower(options["archive"])
	depth, err := strconv.ParseUint(cmp.Or(options["depth"], "0"), 10, 31)
	switch a.Depth = uint32(depth); {
	case err != nil:
		b.fail(at, "depth must be a whole number")
	case strings.HasPrefix(a.Ref, "-"):
		b.fail(at, "%q cannot be a branch, a tag or a commit", a.Ref)
	case a.Archive != "" && !slices.Contains(archives, a.Archive):
		b.fail(at, "archive cannot be %q; it is one of: %s", a.Archive, strings.Join(archives, ", "))
	case a.Filename != "" && (!filepath.IsLocal(a.Filename) || strings.Contains(a.Filename, "/")):
		b.fail(at, "filename must be a name with no directory")
	}

	if a.Checksum = strings.TrimSpace(options["checksum"]); a.Checksum == "" || unresolved(a.Checksum) {
		return
	}
	if list, ok := strings.CutPrefix(a.Checksum, "file:"); ok && webURL.MatchString(list) {
		return
	}
	digest, digits, named := strings.Cut(strings.ToLower(a.Checksum), ":")
	if !named {
		digest, digits = digestsOfLen[len(digest)/2], digest
	}
	if sum, err := hex.DecodeString(digits); err != nil || digest == "" || digestsOfLen[len(sum)] != digest {
		b.fail(at, `checksum must be md5, sha1, sha256 or sha512, a colon, and all the hex digits of the sum; or "file:" and the URL of a list of sums`)
	}
	a.Checksum = digest + ":" + digits
}
