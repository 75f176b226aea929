package artifact

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"muster/internal/testing/expect"
	"muster/pb"
)

var testLimits = Limits{Bytes: 1 << 20, Files: 100, Time: expect.Timeout, Stall: expect.Timeout}

// tarOf takes entries as NAME=CONTENT, or NAME>TARGET for a link.
func tarOf(entries ...string) []byte {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, entry := range entries {
		if name, target, isLink := strings.Cut(entry, ">"); isLink {
			_ = w.WriteHeader(&tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target})
			continue
		}
		name, content, _ := strings.Cut(entry, "=")
		_ = w.WriteHeader(&tar.Header{Name: name, Mode: 0o4777, Size: int64(len(content))})
		_, _ = io.WriteString(w, content)
	}
	w.Close()
	return b.Bytes()
}

func zipOf(entries ...string) []byte {
	var b bytes.Buffer
	w := zip.NewWriter(&b)
	for _, entry := range entries {
		name, content, _ := strings.Cut(entry, "=")
		f, _ := w.Create(name)
		_, _ = io.WriteString(f, content)
	}
	w.Close()
	return b.Bytes()
}

func compress(extension string, content []byte) []byte {
	var b bytes.Buffer
	var w io.WriteCloser = gzip.NewWriter(&b)
	switch extension {
	case "xz":
		w, _ = xz.NewWriter(&b)
	case "zst":
		w, _ = zstd.NewWriter(&b)
	}
	_, _ = w.Write(content)
	w.Close()
	return b.Bytes()
}

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

// fetch fetches an artifact into a task's directory that has a link, out, to its parent.
// It returns every file in and beside that directory, as NAME=CONTENT.
func fetch(t *testing.T, spec *pb.Artifact, limits Limits) (string, error) {
	top := t.TempDir()
	expect.NoError(t, os.Mkdir(top+"/task", 0o755))
	expect.NoError(t, os.Symlink("..", top+"/task/out"))
	root, err := os.OpenRoot(top + "/task")
	expect.NoError(t, err)
	defer root.Close()
	if spec.Destination == "" {
		spec.Destination = "d"
	}
	req := Request{Spec: spec, Root: root, Destination: spec.Destination, Scratch: top + "/scratch", Limits: limits}
	err = Fetch(t.Context(), req)

	var files []string
	expect.NoError(t, filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
		if entry.Name() == ".git" {
			return fs.SkipDir
		}
		if content, err := os.ReadFile(path); err == nil {
			files = append(files, fmt.Sprintf("%s=%.20s", strings.TrimPrefix(path, top+"/task/"), content))
			if info, _ := os.Stat(path); info.Mode()&^0o755 != 0 {
				t.Errorf("%s has mode %s", path, info.Mode())
			}
		}
		return err
	}))
	return strings.Join(files, " "), err
}

func TestDownloadIsUnpackedOrRefused(t *testing.T) {
	tree := tarOf("v1/bin/app=A", "v1/link>bin/app", "v1/doc=B")
	many := make([]string, 101)
	for i := range many {
		many[i] = fmt.Sprint(i)
	}
	sum := fmt.Sprintf("%x", sha256.Sum256([]byte("A")))
	files := map[string][]byte{
		"/app":          []byte("A"),
		"/":             []byte("A"),
		"/app.gz":       compress("gz", []byte("A")),
		"/SUMS":         []byte("00  other\n" + sum + " *dist/app\n"),
		"/t.tar.gz":     compress("gz", tree),
		"/t.txz":        compress("xz", tree),
		"/t.tar.zst":    compress("zst", tree),
		"/latest":       tree,
		"/one.zip":      zipOf("x/app=A"),
		"/two.zip":      zipOf(`x\a=A`, "b=B"),
		"/bad.zip":      []byte("<html>"),
		"/up.tar":       tarOf("../../x=A"),
		"/up.zip":       zipOf("../../x=A"),
		"/through.tar":  tarOf("l>../..", "l/x=A"),
		"/absolute.tar": tarOf("l>/etc"),
		"/chain.tar":    tarOf("a>.", "b>a/.."),
		"/big":          make([]byte, 2<<20),
		"/big.gz":       compress("gz", make([]byte, 2<<20)),
		"/many.zip":     zipOf(many...),
	}
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if content, ok := files[r.URL.Path]; ok {
			_, _ = w.Write(content)
		} else {
			http.NotFound(w, r)
		}
	})
	const whole = "d/v1/bin/app=A d/v1/doc=B d/v1/link=A"
	for _, c := range []struct {
		spec           *pb.Artifact
		files, wantErr string
	}{
		{spec: &pb.Artifact{Source: "/app?x=1", Checksum: "sha256:" + sum}, files: "d/app=A"},
		{spec: &pb.Artifact{Source: "/app", Checksum: "file:" + url + "/SUMS", Filename: "other"}, files: "d/other=A"},
		{spec: &pb.Artifact{Source: "/", Mode: pb.Artifact_file, Destination: "a/b"}, files: "a/b=A"},
		{spec: &pb.Artifact{Source: "/app.gz", Destination: "."}, files: "app=A"},
		{spec: &pb.Artifact{Source: "/t.tar.gz"}, files: whole},
		{spec: &pb.Artifact{Source: "/t.txz", Mode: pb.Artifact_dir}, files: whole},
		{spec: &pb.Artifact{Source: "/t.tar.zst", Subdirectory: "v*/bin/"}, files: "d/app=A"},
		{spec: &pb.Artifact{Source: "/latest", Archive: "tar"}, files: whole},
		{spec: &pb.Artifact{Source: "/bad.zip", Archive: "false"}, files: "d/bad.zip=<html>"},
		{spec: &pb.Artifact{Source: "/one.zip", Mode: pb.Artifact_file}, files: "d=A"},
		{spec: &pb.Artifact{Source: "/two.zip"}, files: "d/b=B d/x/a=A"},

		{
			spec:    &pb.Artifact{Source: "/app", Checksum: "sha256:" + strings.Repeat("0", 64)},
			wantErr: "wrong checksum: the download has " + sum,
		},
		{spec: &pb.Artifact{Source: "/app.gz", Checksum: "file:" + url + "/SUMS"}, wantErr: "has none for app.gz"},
		{spec: &pb.Artifact{Source: "/none?token=hush"}, wantErr: "/none: the server answered 404"},
		{spec: &pb.Artifact{Source: "/"}, wantErr: "does not end in a file's name"},
		{spec: &pb.Artifact{Source: "/app", Mode: pb.Artifact_dir}, wantErr: "no archive"},
		{spec: &pb.Artifact{Source: "/two.zip", Mode: pb.Artifact_file}, wantErr: "it holds 2"},
		{spec: &pb.Artifact{Source: "/bad.zip"}, wantErr: "cannot unpack it as zip"},
		{spec: &pb.Artifact{Source: "/t.txz", Subdirectory: "v2"}, wantErr: "at the top are v1"},
		{spec: &pb.Artifact{Source: "/t.txz", Subdirectory: ".."}, wantErr: "subdirectory"},
		{spec: &pb.Artifact{Source: "/up.tar"}, wantErr: "leads out"},
		{spec: &pb.Artifact{Source: "/up.zip"}, wantErr: "leads out"},
		{spec: &pb.Artifact{Source: "/absolute.tar"}, wantErr: "not in the artifact"},
		{spec: &pb.Artifact{Source: "/chain.tar"}, wantErr: "not in the artifact"},
		{spec: &pb.Artifact{Source: "/through.tar"}, wantErr: "escapes"},
		{spec: &pb.Artifact{Source: "/app", Destination: "out/x"}, wantErr: "escapes"},
		{spec: &pb.Artifact{Source: "/app", Destination: "../x"}, wantErr: "leads out"},
		{spec: &pb.Artifact{Source: "/big"}, wantErr: "limit of 1.0 MiB"},
		{spec: &pb.Artifact{Source: "/big.gz"}, wantErr: "limit of 1.0 MiB"},
		{spec: &pb.Artifact{Source: "/many.zip"}, wantErr: "limit of 100"},
	} {
		c.spec.Source = strings.Replace(url, "//", "//me:hush@", 1) + c.spec.Source
		got, err := fetch(t, c.spec, testLimits)
		text := fmt.Sprint(err)
		wrongError := (err == nil) != (c.wantErr == "") || !strings.Contains(text, c.wantErr)
		leaksSecret := strings.Contains(text, "hush")
		if got != c.files || wrongError || leaksSecret {
			t.Errorf("%v: got %q and %v; want %q and %q", c.spec, got, err, c.files, c.wantErr)
		}
	}
}

func TestHeadersGoOnlyToTheSource(t *testing.T) {
	echo := serve(t, func(w http.ResponseWriter, r *http.Request) { fmt.Fprintf(w, "[%s]", r.Header.Get("X-Key")) })
	first := serve(t, func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, echo, http.StatusFound) })
	for url, want := range map[string]string{echo: "d/f=[k]", first: "d/f=[]"} {
		got, err := fetch(t, &pb.Artifact{Source: url + "/f", Headers: map[string]string{"X-Key": "k"}}, testLimits)
		expect.NoError(t, err)
		expect.Contains(t, got, want)
	}
}

func TestCertificateIsCheckedUnlessInsecure(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	_, err := fetch(t, &pb.Artifact{Source: server.URL + "/f"}, testLimits)
	expect.Contains(t, fmt.Sprint(err), "certificate")
	_, err = fetch(t, &pb.Artifact{Source: server.URL + "/f", Insecure: true}, testLimits)
	expect.NoError(t, err)
}

func TestDownloadFromAStalledServerFails(t *testing.T) {
	url := serve(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	limits := testLimits
	limits.Stall = 20 * time.Millisecond
	_, err := fetch(t, &pb.Artifact{Source: url + "/f"}, limits)
	expect.Contains(t, fmt.Sprint(err), "sent nothing for 20ms")
}

func TestGitChecksOutTheRefWithItsCredentials(t *testing.T) {
	program, err := exec.LookPath("git")
	expect.SkipUnless(t, err == nil, "git")
	dir := t.TempDir()
	setup := exec.Command("sh", "-ec", `git init -q -b main repo; cd repo; mkdir conf
		save() { printf $1 >conf/v; git add .; git -c user.name=t -c user.email=t@example.com commit -qm $1; }
		save one; git tag v1; git rev-parse --short HEAD; git checkout -qb next; save next; git checkout -q main; save two`)
	setup.Dir = dir
	setup.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir}
	firstCommit, err := setup.Output()
	expect.NoError(t, err)
	backend := &cgi.Handler{
		Path:   program,
		Args:   []string{"http-backend"},
		Env:    []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1"},
		Stderr: io.Discard,
	}
	url := serve(t, backend.ServeHTTP) + "/repo"
	guarded := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Key") == "k" {
			backend.ServeHTTP(w, r)
		}
	}) + "/repo"

	// This stand-in for ssh connects nowhere. It serves the repository if the key is the word "right".
	fakeSSH := "#!/bin/sh\ngrep -q right \"$KEY\" && exec git upload-pack " + dir + "/repo\n"
	expect.NoError(t, os.WriteFile(dir+"/ssh", []byte(fakeSSH), 0o755))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))

	for spec, want := range map[*pb.Artifact]string{
		{Source: "git@127.0.0.1:repo", Sshkey: "cmlnaHQ="}:                 "d/conf/v=two",
		{Source: "git@127.0.0.1:repo"}:                                     "git clone failed",
		{Source: url}:                                                      "d/conf/v=two",
		{Source: url, Ref: "next"}:                                         "d/conf/v=next",
		{Source: url, Ref: "v1", Depth: 1, Subdirectory: "conf"}:           "d/v=one",
		{Source: url, Ref: string(bytes.TrimSpace(firstCommit)), Depth: 1}: "d/conf/v=one",
		{Source: guarded, Headers: map[string]string{"X-Key": "k"}}:        "d/conf/v=two",
		{Source: url, Ref: "none"}:                                         "git checkout failed",
		{Source: dir + "/repo"}:                                            "transport 'file' not allowed",
	} {
		spec.Git = true
		got, err := fetch(t, spec, testLimits)
		expect.Contains(t, fmt.Sprint(got, err), want)
	}
}
