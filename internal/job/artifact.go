package job

import (
	"encoding/hex"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"muster/pb"
)

var (
	webURL = regexp.MustCompile(`^(?i:https?)://[^/\s]|^\$\{`)
	gitURL = regexp.MustCompile(`^(?i:https?|ssh|git)://[^/\s-]|^\$\{`)
	scpURL = regexp.MustCompile(`^\w[\w.-]*@\w[\w.-]*:`)
)

// archiveFormats are the values of an artifact's archive. "false" unpacks nothing.
var archiveFormats = []string{
	"false", "zip", "tar", "tar.gz", "tgz", "tar.bz2", "tbz2", "tar.xz", "txz", "tar.zst", "tzst", "gz", "bz2", "xz", "zst",
}

// IsSCPAddress reports whether a source names a repository as user@host:path.
func IsSCPAddress(source string) bool { return scpURL.MatchString(source) }

func (s scope) completeArtifacts(t *pb.Task) {
	userIsNumber := strings.IndexAny(t.User, "0123456789") == 0
	for i, a := range t.Artifacts {
		artifact := s.element("artifacts", i, a)
		artifact.completeArtifact(a)
		if a.Chown && driverOf(t).container && !userIsNumber {
			artifact.warnf("chown", "chown has no effect, as only the image knows the container's user; give the task a user by number")
		}
	}
}

func (s scope) completeArtifact(a *pb.Artifact) {
	setDefault(s, "destination", &a.Destination, "local")
	if a.Mode == pb.Artifact_file {
		a.Destination = s.filePath("destination", a.Destination)
	} else {
		a.Destination = s.taskPath("destination", a.Destination)
	}
	for name, value := range a.Headers {
		s.checkHeader("headers", name, value)
	}

	if !s.require("source") {
		return
	}
	if !s.setting("source").Incomplete {
		s.checkArtifactSource(a)
	}
	s.completeArtifactOptions(a)
	s.completeChecksum(a)
}

func (s scope) checkHeader(field, name string, values ...string) {
	invalid := func(value string) bool { return !httpguts.ValidHeaderFieldValue(value) }
	if !httpguts.ValidHeaderFieldName(name) || slices.ContainsFunc(values, invalid) {
		s.errorf(field, "the header %q holds characters that HTTP does not allow", name)
	}
}

func (s scope) checkArtifactSource(a *pb.Artifact) {
	address, _, _ := strings.Cut(a.Source, "?")
	fetchable := webURL.MatchString(address)
	if a.Git {
		fetchable = gitURL.MatchString(address) || IsSCPAddress(address)
	}

	switch {
	case !fetchable:
		s.errorf("source", `source must be an http or https URL, or a repository such as "git::https://example.com/app.git"`)
	case a.Subdirectory != "" && !filepath.IsLocal(a.Subdirectory):
		s.errorf("subdirectory", "the subdirectory %q leaves what is fetched", a.Subdirectory)
	case a.Git && a.Mode == pb.Artifact_file:
		s.errorf("mode", "a repository is not a file; remove mode")
	}
}

func (s scope) completeArtifactOptions(a *pb.Artifact) {
	foreign, owner := []string{"ref", "depth", "sshkey"}, "a repository"
	if a.Git {
		foreign, owner = []string{"checksum", "archive", "filename"}, "a download"
	}
	for _, field := range foreign {
		if s.isMentioned(field) {
			s.errorf(field, `the option %s is for %s; a repository's source starts with "git::"`, field, owner)
		}
	}

	a.Archive = strings.ToLower(a.Archive)
	plainFilename := filepath.IsLocal(a.Filename) && !strings.Contains(a.Filename, "/")
	switch {
	case strings.HasPrefix(a.Ref, "-"):
		s.errorf("ref", "%q cannot be a branch, a tag or a commit", a.Ref)
	case a.Archive != "" && !slices.Contains(archiveFormats, a.Archive):
		s.errorf("archive", "archive cannot be %q; it is one of: %s", a.Archive, strings.Join(archiveFormats, ", "))
	case a.Filename != "" && !plainFilename:
		s.errorf("filename", "filename must be a name with no directory")
	}
}

// completeChecksum stores a checksum in lower case, and after the name of its algorithm.
func (s scope) completeChecksum(a *pb.Artifact) {
	a.Checksum = strings.TrimSpace(a.Checksum)
	if a.Checksum == "" || IsUnresolved(a.Checksum) {
		return
	}
	if list, ok := strings.CutPrefix(a.Checksum, "file:"); ok && webURL.MatchString(list) {
		return
	}

	algorithm, digits, named := strings.Cut(strings.ToLower(a.Checksum), ":")
	if !named {
		digits = algorithm
		algorithm = algorithmOfSize(len(digits) / 2)
	}
	sum, err := hex.DecodeString(digits)
	if err != nil || algorithm == "" || algorithmOfSize(len(sum)) != algorithm {
		s.errorf("checksum", `checksum must be md5, sha1, sha256 or sha512, a colon, and all the hex digits of the sum; `+
			`or "file:" and the URL of a list of sums`)
	}
	a.Checksum = algorithm + ":" + digits
}

// algorithmOfSize returns the algorithm whose sums have that many bytes, or "".
func algorithmOfSize(bytes int) string {
	return map[int]string{16: "md5", 20: "sha1", 32: "sha256", 64: "sha512"}[bytes]
}
