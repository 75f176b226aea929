package e2e

import (
	"archive/tar"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// serveArtifacts serves /file, the archives /small.tar and /large.tar, and the repository /repo/.git.
// Each has a file whose line is its name. It counts the requests.
func serveArtifacts(t *testing.T) (url string, requests *atomic.Int32) {
	dir := rig.TempDir(t)
	git := exec.Command("sh", "-ec", `git init -q repo; cd repo; echo repo > repo; git add .
		git -c user.name=t -c user.email=t@example.com commit -qm first; git update-server-info`)
	git.Dir = dir
	git.Env = []string{"PATH=" + filepath.Dir(requireProgram(t, "git")) + ":/bin"}
	expect.NoError(t, git.Run())

	archive := func(name string, files int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			out := tar.NewWriter(w)
			defer out.Close()
			for i := range files {
				_ = out.WriteHeader(&tar.Header{Name: fmt.Sprint(name, "/", i), Mode: 0o644, Size: int64(len(name) + 1)})
				fmt.Fprintln(out, name)
			}
		}
	}
	mux := http.NewServeMux()
	mux.Handle("/repo/", http.FileServer(http.Dir(dir)))
	mux.Handle("/small.tar", archive("small", 2))
	mux.Handle("/large.tar", archive("large", 200))
	mux.HandleFunc("/file", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "file\n") })

	requests = new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		mux.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return server.URL, requests
}

func TestWhatIsMarkedDoneSurvivesAPowerCut(t *testing.T) {
	t.Parallel()
	url, requests := serveArtifacts(t)
	c := rig.Empty(t)
	n := c.Next()
	power := n.PowerSwitch()
	n.Start()

	artifact := func(source string) string { return fmt.Sprintf("artifact {\nsource = %q\n}\n", source) }
	prestarts := rig.TempDir(t) + "/prestarts"
	prestart := fmt.Sprintf(`task "init" {
		driver = "raw_exec"
		lifecycle { hook = "prestart" }
		config {
			command = "sh"
			args = ["-c", "echo prepared > $NOMAD_ALLOC_DIR/data/prepared; echo ran >> %s"]
		}
	}`, prestarts)

	c.Run("var", "put", "nomad/jobs/once", "word=once").Exits(0)

	// Each job prints the word that it has been given. They are cut off one at a time,
	// as one's sync of the whole file system would save the files of the others.
	for _, j := range []job{
		{name: "file", script: "cat local/file", task: artifact(url + "/file")},
		{name: "small", script: "cat local/small/1", task: artifact(url + "/small.tar")},
		{name: "large", script: "cat local/large/199", task: artifact(url + "/large.tar")},
		{name: "repo", script: "cat local/repo", task: artifact("git::" + url + "/repo/.git")},
		{name: "rendered", script: "cat local/deep/conf", task: templateBlock("local/deep/conf", "rendered", "")},
		{name: "once", script: "cat local/key", task: templateBlock("local/key", `{{ key "nomad/jobs/once/word" }}`, "once = true")},
		{name: "secret", script: "cat secrets/key", task: templateBlock("secrets/key", "secret", "once = true")},
		{name: "prepared", script: "cat $NOMAD_ALLOC_DIR/data/prepared", group: prestart},
		{name: "sticky", script: "cat local/kept", group: "ephemeral_disk { sticky = true }"},
	} {
		if j.name == "sticky" {
			c.Submit(job{name: j.name, script: "echo sticky > local/kept; echo written; " + sleep, group: j.group}.String()).Exits(0)
			expect.Eventually(t, "the data", func() bool { return strings.Contains(c.Run("logs", j.name).Stdout, "written") })
		}
		seen := rig.TempDir(t) + "/seen"
		j.script = fmt.Sprintf(`echo "[$(%s)]" >> %s; %s`, j.script, seen, sleep)
		c.Submit(j.String()).Exits(0)
		word := "[" + j.name + "]"
		awaitLines(t, seen, word)
		fetched := requests.Load()
		if j.name == "once" {
			c.Run("var", "put", "nomad/jobs/once", "word=twice").Exits(0)
		}

		power.Cut()
		n.Start()
		expect.Eventually(t, "the second start of "+j.name, func() bool {
			text, _ := os.ReadFile(seen)
			return strings.Count(string(text), "\n") == 2
		})
		if text, _ := os.ReadFile(seen); string(text) != word+"\n"+word+"\n" {
			t.Errorf("before and after the cut, %s saw %q", j.name, text)
		}
		if requests.Load() != fetched {
			t.Errorf("%s was fetched again", j.name)
		}
		c.Run("stop", j.name).Exits(0)
	}
	wantLines(t, prestarts, "ran")
}
