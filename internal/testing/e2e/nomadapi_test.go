package e2e

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestTraefikRoutesByTagsAndFollowsAScaleUp(t *testing.T) {
	t.Parallel()
	traefik := requireProgram(t, "traefik")
	c, n := startHTTP(t)
	serve := func(name, tags string) {
		c.Submit(job{name: name, task: `env { ANSWER = "${NOMAD_JOB_NAME}${NOMAD_ALLOC_INDEX}" }`, group: fmt.Sprintf(`
			network {
				port "http" {}
			}
			service {
				name     = %q
				provider = "nomad"
				port     = "http"
				tags     = [%s]
				check {
					type     = "tcp"
					interval = "50ms"
				}
			}`, name, tags)}.with(rig.ServerConfig(t))).Exits(0)
	}
	serve("shop", `"traefik.enable=true", "traefik.http.routers.shop.rule=Host(`+"`shop.example`"+`)"`)
	serve("private", "")

	var proxies []string
	for _, mode := range []string{"watch=true", "refreshInterval=100ms"} {
		address := rig.NewHost() + ":7490"
		cmd := exec.Command(traefik,
			"--global.checkNewVersion=false",
			"--global.sendAnonymousUsage=false",
			"--entryPoints.web.address="+address,
			"--providers.providersThrottleDuration=10ms",
			"--providers.nomad.exposedByDefault=false",
			"--providers.nomad."+mode,
			"--providers.nomad.endpoint.address="+n.url,
			"--providers.nomad.endpoint.token="+c.Token("--role", "viewer"),
		)
		cmd.Dir = rig.TempDir(t)
		cmd.Env = []string{}
		rig.Spawn(t, cmd)
		proxies = append(proxies, address)
	}
	// Traefik takes the instances in turn, so a few requests reach all of them.
	await := func(host string, want ...string) {
		t.Helper()
		for _, proxy := range proxies {
			expect.Eventually(t, fmt.Sprintf("the answers %q for %s", want, host), func() bool {
				answers := map[string]bool{}
				for range 6 {
					answers[fetchWithHost(proxy, host)] = true
				}
				return slices.Equal(slices.Sorted(maps.Keys(answers)), want)
			})
		}
	}
	await("shop.example", "shop0")
	await("private", "404 page not found")
	c.Run("scale", "shop", "3").Exits(0)
	await("shop.example", "shop0", "shop1", "shop2")
	c.Run("stop", "shop").Exits(0)
	await("shop.example", "404 page not found")
}

// fetchWithHost returns the body, or the error's text, for a request with that Host header.
func fetchWithHost(address, host string) string {
	req, _ := http.NewRequest("GET", "http://"+address, nil)
	req.Host = host
	answer, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		return err.Error()
	}
	defer answer.Body.Close()
	body, _ := io.ReadAll(answer.Body)
	return strings.TrimSpace(string(body))
}

func TestServiceRoutesBlockAndLeaveOutTheUnhealthy(t *testing.T) {
	t.Parallel()
	c, n := startHTTP(t)
	sick := rig.TempDir(t) + "/sick"
	c.Submit(job{name: "web", script: sleep, job: `namespace = "shop"`, group: `
		service {
			name    = "cart"
			address = "192.0.2.1"
			port    = "80"
			tags    = ["blue"]
			check {
				type     = "script"
				command  = "test"
				args     = ["!", "-e", "` + sick + `"]
				interval = "20ms"
			}
		}`}.String()).Exits(0)
	i := instancesOf(c, "cart")[0]
	n.wantResponse("GET /v1/services", "", 200, "[]")
	n.wantResponse("GET /v1/services?namespace=*&region=global&stale=", "", 200,
		`[{"Namespace":"shop","Services":[{"ServiceName":"cart","Tags":["blue"]}]}]`)
	const cart = "/v1/service/cart?namespace=shop"
	n.wantResponse("GET "+cart, "", 200, fmt.Sprintf(
		`[{"ID":%q,"ServiceName":"cart","Namespace":"shop","NodeID":%q,"Datacenter":"dc1","JobID":"web",`+
			`"AllocID":%q,"Tags":["blue"],"Address":"192.0.2.1","Port":80}]`,
		i.Id, i.NodeId, i.Alloc))
	n.wantResponse("GET "+cart+"&filter=Tags+contains+%22green%22", "", 200, "[]")

	_, header, _ := n.open("GET", cart, nil)
	blocking := "GET " + cart + "&index=" + header.Get("X-Nomad-Index")
	n.wantResponse(blocking+"&wait=10ms", "", 200, "192.0.2.1")
	time.AfterFunc(200*time.Millisecond, func() { _ = os.WriteFile(sick, nil, 0o644) })
	n.wantResponse(blocking, "", 200, "[]")
}
