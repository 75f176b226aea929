package rig

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"muster/internal/testing/expect"
)

// RegistryAddress is in the engine's own namespace. Every image of a test is
// named for it, so that no pull is ever aimed at anything else.
const RegistryAddress = "127.0.0.1:5000"

// Image is busybox, and is in every engine.
const Image = RegistryAddress + "/busybox:1"

// busybox returns the files of an image, as a tar archive.
func busybox(tb testing.TB, programs ...string) []byte {
	tb.Helper()
	location, err := exec.LookPath("busybox")
	expect.NoError(tb, err)
	program, err := os.ReadFile(location)
	expect.NoError(tb, err)
	file, err := elf.NewFile(bytes.NewReader(program))
	expect.SkipUnless(tb, err == nil && file.Section(".interp") == nil, "a static busybox")
	applets, err := exec.Command(location, "--list").Output()
	expect.NoError(tb, err)

	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for dir, mode := range map[string]int64{"bin/": 0o755, "etc/": 0o755, "tmp/": 0o1777} {
		expect.NoError(tb, w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: dir, Mode: mode}))
	}
	addFile(tb, w, "bin/busybox", program)
	addFile(tb, w, "etc/passwd", []byte("root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"))
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			expect.NoError(tb, w.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "bin/" + applet, Linkname: "busybox"}))
		}
	}
	for _, path := range withLibraries(tb, programs) {
		content, err := os.ReadFile(path)
		expect.NoError(tb, err)
		addFile(tb, w, path[1:], content)
	}
	expect.NoError(tb, w.Close())
	return archive.Bytes()
}

// withLibraries returns the paths of some programs, and of all that those load.
func withLibraries(tb testing.TB, programs []string) []string {
	tb.Helper()
	paths := slices.Clone(programs)
	for _, program := range programs {
		listing, err := exec.Command("ldd", program).Output()
		expect.NoError(tb, err)
		paths = append(paths, slices.DeleteFunc(strings.Fields(string(listing)), func(word string) bool { return word[0] != '/' })...)
	}
	return slices.Compact(slices.Sorted(slices.Values(paths)))
}

func addFile(tb testing.TB, w *tar.Writer, name string, content []byte) {
	tb.Helper()
	expect.NoError(tb, w.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(content))}))
	_, err := w.Write(content)
	expect.NoError(tb, err)
}

// Registry serves one image, of busybox, under any tag of the repository `app`, and those that Publish adds.
type Registry struct {
	// Open makes the registry ask for no password.
	Open atomic.Bool
	// Manifests counts the pulls.
	Manifests atomic.Int32
	// Gate, if set, must be closed before the second half of the layer is sent.
	Gate atomic.Pointer[chan struct{}]

	tb    testing.TB
	files []byte // busybox, as a tar archive

	mu       sync.Mutex        // guards the fields below
	manifest []byte            // that of app
	releases map[string][]byte // manifests, by tag and by digest
	blobs    map[string][]byte
}

// The credentials that a Registry asks for.
const (
	RegistryUser     = "builder"
	RegistryPassword = "pass:wörd"
)

func digest(blob []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(blob)) }

// StartRegistry serves at RegistryAddress until the test ends.
func (e *Engine) StartRegistry() *Registry {
	e.tb.Helper()
	r := &Registry{tb: e.tb, files: busybox(e.tb), releases: map[string][]byte{}, blobs: map[string][]byte{}}
	r.manifest = r.addImage()
	e.Serve(RegistryAddress, r)
	return r
}

// addImage adds the blobs of a new image, and returns its manifest.
func (r *Registry) addImage() []byte {
	// More blocks at its end make it a layer that neither the engine nor the registry has yet.
	files := slices.Concat(r.files, make([]byte, 512*(len(r.blobs)+1)))
	var layer bytes.Buffer
	w, _ := gzip.NewWriterLevel(&layer, gzip.NoCompression)
	_, err := w.Write(files)
	expect.NoError(r.tb, errors.Join(err, w.Close()))
	config := fmt.Appendf(nil, `{"architecture": %q, "os": "linux", "config": {}, "rootfs": {"type": "layers", "diff_ids": [%q]}}`, runtime.GOARCH, digest(files))
	r.blobs[digest(config)] = config
	r.blobs[digest(layer.Bytes())] = layer.Bytes()
	return fmt.Appendf(nil, `{"schemaVersion": 2, "mediaType": %q,
		"config": {"mediaType": "application/vnd.docker.container.image.v1+json", "size": %d, "digest": %q},
		"layers": [{"mediaType": "application/vnd.docker.image.rootfs.diff.tar.gzip", "size": %d, "digest": %q}]}`,
		manifestType, len(config), digest(config), layer.Len(), digest(layer.Bytes()))
}

// releases is the repository of the images that Publish makes.
const releases = "release"

// Release returns the name of an image that Publish makes, or would make.
func Release(tag string) string { return RegistryAddress + "/" + releases + ":" + tag }

// Publish gives a tag of Release a new image of busybox, which shares no layer with any other. It returns the image's name.
func (r *Registry) Publish(tag string) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	manifest := r.addImage()
	r.releases[tag] = manifest
	r.releases[digest(manifest)] = manifest
	return Release(tag)
}

// find returns the manifest or the blob that a path in a repository names, or nil.
func (r *Registry) find(repository, rest string) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case repository != "app" && repository != releases:
		return nil
	case !strings.HasPrefix(rest, "manifests/"):
		return r.blobs[path.Base(rest)]
	case repository == releases:
		return r.releases[path.Base(rest)]
	}
	return r.manifest
}

const manifestType = "application/vnd.docker.distribution.manifest.v2+json"

func (r *Registry) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	refuse := func(status int, code, message string) {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("WWW-Authenticate", `Basic realm="rig"`)
		w.WriteHeader(status)
		fmt.Fprintf(w, `{"errors": [{"code": %q, "message": %q}]}`, code, message)
	}
	repository, rest, _ := strings.Cut(strings.TrimPrefix(req.URL.Path, "/v2/"), "/")
	user, password, _ := req.BasicAuth()
	open := r.Open.Load()
	authenticated := user == RegistryUser && password == RegistryPassword
	blob := r.find(repository, rest)
	switch {
	case open && repository == "": // the engine's first call asks whether it needs to sign in
	case !open && !authenticated:
		refuse(http.StatusUnauthorized, "UNAUTHORIZED", "authentication required")
	case blob == nil:
		refuse(http.StatusNotFound, "MANIFEST_UNKNOWN", "manifest unknown")
	case strings.HasPrefix(rest, "manifests/"):
		if req.Method == http.MethodHead {
			r.Manifests.Add(1)
		}
		w.Header().Set("Content-Type", manifestType)
		w.Header().Set("Content-Length", fmt.Sprint(len(blob)))
		w.Header().Set("Docker-Content-Digest", digest(blob))
		_, _ = w.Write(blob)
	default:
		w.Header().Set("Content-Length", fmt.Sprint(len(blob)))
		_, _ = w.Write(blob[:len(blob)/2])
		if gate := r.Gate.Load(); gate != nil && len(blob) > 1<<10 {
			select {
			case <-*gate:
			case <-req.Context().Done():
			}
		}
		_, _ = w.Write(blob[len(blob)/2:])
	}
}
