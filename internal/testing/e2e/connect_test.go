package e2e

import (
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestAnUpstreamLeadsToAServerOnItsOwnLoopbackWithNoProxy(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	upstreams := `connect {
		sidecar_service {
			proxy {
				upstreams {
					destination_name = "count-api"
					local_bind_port  = 8080
				}
				upstreams {
					destination_name      = "closed"
					destination_namespace = "others"
					local_bind_port       = 8081
				}
			}
		}
	}`
	// The client comes first, so its upstream does not exist yet.
	dashboard := privateJob{name: "dashboard", node: "b", group: servicePort("dashboard", 9002, upstreams)}
	client := place(t, w, dashboard)[0]
	client.run("echo $NOMAD_UPSTREAM_ADDR_count_api $NOMAD_UPSTREAM_IP_count_api $NOMAD_UPSTREAM_PORT_count_api").
		Exits(0, "127.0.0.1:8080 127.0.0.1 8080")
	expect.Contains(t, greeting(client.Sockets, "tcp", "127.0.0.1:8080"), "connection refused")

	api := privateJob{
		name: "api", node: "a", script: "echo served > /local/index.html; exec busybox httpd -f -p 127.0.0.1:9100 -h /local",
		network: "port \"public\" {\nstatic = 9001\n}",
		group: servicePort("count-api", 9001, `connect {
			sidecar_service {
				proxy { local_service_port = 9100 }
			}
		}
		check {
			type         = "http"
			path         = "/"
			interval     = "1s"
			address_mode = "alloc"
			expose       = true
		}`),
	}
	w.Submit(api.String()).Exits(0)
	const fetch = "timeout 10 busybox wget -qO- http://$NOMAD_UPSTREAM_ADDR_count_api/"
	expect.Eventually(t, "the upstream", func() bool { return client.run(fetch).Stdout == "served\n" })
	client.run("timeout 10 busybox wget -qO- http://count-api:9001/").Exits(0, "served")
	inHost(w.Node("b"), "timeout 10 busybox wget -qO- http://"+w.Node("a").Host+":9001/").Exits(1, "refused")

	// A task that starts once its upstream is there can connect at once.
	dashboard.name, dashboard.script = "second", fetch+"; "+sleep
	text := strings.Replace(dashboard.String(), "$NOMAD_UPSTREAM_ADDR_count_api", "${NOMAD_UPSTREAM_ADDR_count_api}", 1)
	if warnings := w.Submit(text).Exits(0).Stderr; strings.Contains(warnings, "warning") {
		t.Errorf("the variable is not known: %s", warnings)
	}
	expect.Eventually(t, "its first request", func() bool { return strings.Contains(w.Run("logs", "second").Stdout, "served") })

	closed := place(t, w, privateJob{name: "closed", namespace: "others", node: "a", group: servicePort("closed", 80, "")})[0]
	greet(closed.Sockets, "0.0.0.0:80", "closed")
	wantNoGreeting(t, client.Sockets, "127.0.0.1:8081")
	closed.job.group = servicePort("closed", 80, `open_to = ["default"]`)
	w.Submit(closed.job.String()).Exits(0)
	awaitGreeting(t, client.Sockets, "tcp", "127.0.0.1:8081", "closed greets "+client.address())
}
