package e2e

import (
	"fmt"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// proxyTo serves a proxy that sends every request to one server, and returns its URL.
func proxyTo(t *testing.T, server string) string {
	target, err := url.Parse(server)
	expect.NoError(t, err)
	proxy := httptest.NewServer(httputil.NewSingleHostReverseProxy(target))
	t.Cleanup(proxy.Close)
	return proxy.URL
}

// startNodeWith starts a cluster of one whose agent has some more variables, given as a shell would export them.
func startNodeWith(t *testing.T, variables string) *rig.Cluster {
	agent := filepath.Join(rig.TempDir(t), "agent")
	launcher := fmt.Sprintf("#!/bin/sh\nexport %s\nexec %s \"$@\"\n", variables, rig.Binary(t))
	expect.NoError(t, os.WriteFile(agent, []byte(launcher), 0o755))

	c := rig.Empty(t)
	n := c.Next()
	n.Program = agent
	n.Start()
	return c
}

func TestATaskHasOnlyThePathLanguageAndZoneOfItsAgent(t *testing.T) {
	t.Parallel()
	server, _ := serveArtifacts(t)

	// This configuration would change what git checks out.
	home := rig.TempDir(t)
	expect.NoError(t, os.WriteFile(filepath.Join(home, ".gitconfig"), []byte("[core]\nautocrlf = true\n"), 0o644))
	c := startNodeWith(t, fmt.Sprintf("HOME=%s GIT_CONFIG_GLOBAL=%[1]s/.gitconfig PATH=/opt/site:$PATH TZ=Asia/Tokyo LANG=C.UTF-8 "+
		"LC_ALL=inherited USER=inherited LOGNAME=inherited INVOCATION_ID=inherited ftp_proxy=inherited", home))

	out := c.Submit(job{
		name: "env", job: `type = "batch"`, script: "env; cat local/seen local/repo",
		task: fmt.Sprintf("artifact { source = \"git::%s/repo/.git\" }\n", server) +
			templateBlock("local/seen", `{{ env "USER" }} {{ env "INVOCATION_ID" }}`, ""),
	}.String()).Exits(0, "repo\n", "PATH=/opt/site:", "TZ=Asia/Tokyo", "LANG=C.UTF-8").Stdout
	for _, inherited := range []string{"inherited", home, "\r"} {
		if strings.Contains(out, inherited) {
			t.Errorf("%q has reached the task:\n%s", inherited, out)
		}
	}
}

func TestArtifactsGoThroughTheAgentsProxy(t *testing.T) {
	t.Parallel()
	server, _ := serveArtifacts(t)
	c := startNodeWith(t, "no_proxy= NO_PROXY= HTTP_PROXY= http_proxy="+proxyTo(t, server))

	// Only the proxy can reach this name.
	const artifacts = `artifact { source = "http://files.invalid/file" }
		artifact { source = "git::http://files.invalid/repo/.git" }`
	fetch := job{name: "fetch", job: `type = "batch"`, script: "cat local/file local/repo", task: artifacts}
	c.Submit(fetch.String()).Exits(0, "file\nrepo\n")
}

func TestAScriptCheckCanUseWhatTemplatesGive(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(job{name: "web", script: sleep, task: templateBlock("secrets/env", "WORD=sesame", "env = true") +
		templateBlock("local/check", "#!/bin/sh\ntest $1 = sesame", "") + `service {
			check {
				type = "script"
				command = "local/check"
				args = ["${WORD}"]
				interval = "1s"
				timeout = "30s"
			}
		}`, update: `healthy_deadline = "45s"`}.String()).Exits(0)
}
