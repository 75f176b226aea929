package e2e

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"muster/internal/testing/rig"
	"muster/pb"
)

func TestArtifactsAreFetchedOnceAndBadInputsFailTheTask(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	seen := rig.TempDir(t) + "/seen"
	program := "#!/bin/sh\ncat local/conf >> " + seen + "\nexit 1\n"
	files := map[string]string{"/web": program, "/conf.tpl": "{{ env \"node.unique.name\" }}\n", "/bad.tpl": "\n{{ nope }}"}
	var downloads atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		downloads.Add(1)
		fmt.Fprint(w, files[r.URL.Path])
	}))
	defer server.Close()
	artifact := func(path, settings string) string {
		return fmt.Sprintf("artifact {\nsource = \"%s/%s\"\n%s\n}\n", server.URL, path, settings)
	}
	checksum := func(of string) string {
		return fmt.Sprintf(`options { checksum = "sha256:%x" }`, sha256.Sum256([]byte(of)))
	}
	templateFrom := func(source string) string {
		return "template {\nsource = \"local/" + source + "\"\ndestination = \"local/conf\"\n}\n"
	}
	const twice = "restart {\nattempts = 1\ndelay = \"0s\"\n}\nreschedule {\nattempts = 0\nunlimited = false\n}"
	wantFailure := func(name, task, cause string) {
		t.Helper()
		c.Submit(job{name: name, group: twice, task: task}.with(`config { command = "local/web" }`), "--detach").Exits(0)
		s := c.AwaitJob(name, "a failure", func(s *pb.JobStatus) bool {
			return len(s.Allocs) > 0 && s.Allocs[0].State == pb.Alloc_failed
		})
		c.Run("status", name).Exits(0, cause)
		if s.Allocs[0].Tasks[0].Restarts != 1 {
			t.Errorf("%s did not follow its restart policy: %v", name, s.Allocs[0])
		}
	}

	wantFailure("web", artifact("${NOMAD_JOB_NAME}", checksum(program))+artifact("conf.tpl", "")+templateFrom("conf.tpl"),
		"exited with code 1")
	awaitLines(t, seen, "a", "a")
	if downloads.Load() != 2 {
		t.Errorf("two artifacts took %d downloads", downloads.Load())
	}
	wantFailure("sum", artifact("web", checksum("other")), "wrong checksum")
	wantFailure("syntax", artifact("bad.tpl", "")+templateFrom("bad.tpl"),
		`template local/conf: line 2: there is no function "nope"`)
	wantFailure("variable", templateBlock("local/x", webItem("a"), ""), `can read no variable "nomad/jobs/web"`)
	wantFailure("escape", `meta { up = "../../.." }`+"\n"+artifact("web", `destination = "local/${NOMAD_META_up}"`),
		"leads out of the task's directory")
}
