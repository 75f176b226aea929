package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// proxyTo serves a proxy that sends every request to one server, and counts them.
func proxyTo(t *testing.T, server string) (address string, requests *atomic.Int32) {
	target, err := url.Parse(server)
	expect.NoError(t, err)
	forward := httputil.NewSingleHostReverseProxy(target)
	requests = new(atomic.Int32)
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		forward.ServeHTTP(w, r)
	}))
	t.Cleanup(proxy.Close)
	return proxy.URL, requests
}

func TestATaskHasNothingOfTheAgentsEnvironment(t *testing.T) {
	t.Parallel()
	server, _ := serveArtifacts(t)
	proxy, proxied := proxyTo(t, server)

	// This home has a git of its own, and a configuration that would change what the real one checks out.
	home := rig.TempDir(t)
	expect.NoError(t, os.WriteFile(filepath.Join(home, "git"), []byte("#!/bin/sh\nexit 1\n"), 0o755))
	expect.NoError(t, os.WriteFile(filepath.Join(home, ".gitconfig"), []byte("[core]\nautocrlf = true\n"), 0o644))
	agent := filepath.Join(home, "agent")
	launcher := fmt.Sprintf(`#!/bin/sh
		export HOME=%s PATH=%[1]s:$PATH GIT_CONFIG_GLOBAL=%[1]s/.gitconfig http_proxy=%s HTTP_PROXY=%[2]s
		export TZ=inherited LANG=inherited LC_ALL=inherited USER=inherited LOGNAME=inherited INVOCATION_ID=inherited
		exec %s "$@"`, home, proxy, rig.Binary(t))
	expect.NoError(t, os.WriteFile(agent, []byte(launcher), 0o755))
	c := rig.Empty(t)
	n := c.Next()
	n.Program = agent
	n.Start()

	out := c.Submit(job{
		name: "env", job: `type = "batch"`, script: "env; cat local/seen local/repo",
		task: fmt.Sprintf("artifact { source = \"git::%s/repo/.git\" }\n", server) +
			templateBlock("local/seen", `{{ env "TZ" }} {{ env "LANG" }} {{ env "PATH" }} {{ env "INVOCATION_ID" }}`, ""),
	}.String()).Exits(0, "repo\n").Stdout
	for _, inherited := range []string{"inherited", home, proxy, "\r"} {
		if strings.Contains(out, inherited) {
			t.Errorf("%q has reached the task:\n%s", inherited, out)
		}
	}
	if proxied.Load() > 0 {
		t.Error("the artifact was fetched through the proxy in the agent's environment")
	}
	expect.Contains(t, n.Log(), "--artifact-proxy")
}

func TestArtifactsGoThroughTheProxyThatTheNodeNames(t *testing.T) {
	t.Parallel()
	server, _ := serveArtifacts(t)
	proxy, _ := proxyTo(t, server)
	c := rig.Start(t, 1, "--artifact-proxy", proxy)

	// Only the proxy can reach this name.
	const artifacts = "artifact { source = \"http://files.invalid/file\" }\nartifact { source = \"git::http://files.invalid/repo/.git\" }"
	c.Submit(job{name: "fetch", job: `type = "batch"`, script: "cat local/file local/repo", task: artifacts}.String()).Exits(0, "file\nrepo\n")

	rig.Run(t, "agent", "--data-dir", rig.TempDir(t), "--artifact-proxy", "proxy:3128").Exits(2, "artifact-proxy", "must be a URL")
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
