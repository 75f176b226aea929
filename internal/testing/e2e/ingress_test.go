package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestTheIngressRoutesByHostAndPath(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	v := addIngress(t, c)
	c.Submit(shop("shop", 1).file(t)).Exits(0, "served at https://shop.test:7443", "the cluster's own authority signs")
	c.Submit(site{job: job{name: "api"}, routes: []string{hosts("Shop.Test.") + `path = "/api/"`}}.file(t)).Exits(0)
	c.Submit(site{job: job{name: "any"}, routes: []string{hosts("*.shop.test"), hosts("plain.test") + `tls = "off"`}}.file(t)).Exits(0)
	tagged := strings.Replace(serverJob(t, job{name: "tagged"}, "tagged"), "  check {",
		"tags = [\"traefik.enable=true\", \"traefik.http.routers.a.rule=Host(`tagged.test`)\"]\ncheck {", 1)
	c.Submit(tagged).Exits(0)

	for url, answer := range map[string]string{
		"https://shop.test/":            "shop",
		"https://SHOP.test/apiary":      "shop",
		"https://shop.test/api":         "api",
		"https://shop.test/api/a%2Fb?c": "api",
		"https://blog.shop.test/api":    "any",
		"http://plain.test/a;b?c=1;d":   "any",
	} {
		if echo := v.await(url, answer).echo; !strings.HasSuffix(url, echo.Host+echo.URI) {
			t.Errorf("%s has arrived as %s%s", url, echo.Host, echo.URI)
		}
	}
	if to := v.want("http://shop.test/a?b", http.StatusPermanentRedirect).Header.Get("Location"); to != "https://shop.test:7443/a?b" {
		t.Errorf("redirected to %s", to)
	}
	for _, url := range []string{"http://tagged.test/", "https://unknown.test/", "https://a.b.shop.test/"} {
		if text := v.trusting("").want(url, http.StatusNotFound).text; text != "Not Found\n" {
			t.Errorf("%s says %q", url, text)
		}
	}
	for _, path := range []string{"/api/../admin", "/api/%2e%2e/admin", "/api/..%2Fadmin", "/api%2Fadmin", "/api/..;/admin"} {
		v.want("https://shop.test"+path, http.StatusBadRequest)
	}

	// The requests of a route with no instance do not fall to a shorter one.
	c.Run("stop", "api").Exits(0)
	v.awaitStatus("https://shop.test/api", http.StatusServiceUnavailable)
	if text := v.get("https://shop.test/api").text; text != "Service Unavailable\n" {
		t.Errorf("a route with no instance says %q", text)
	}
	c.Run("stop", "api", "--purge").Exits(0)
	v.await("https://shop.test/api", "shop")
}

func TestTheIngressCarriesEveryProtocol(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	v := addIngress(t, c)
	c.Submit(shop("shop", 1).file(t)).Exits(0)
	v.await("https://shop.test/", "shop")

	for version, client := range map[int]*visitor{1: v.overHTTP1(), 2: v} {
		large := strings.Repeat("x", 3<<20)
		if r := client.send(http.MethodPut, "https://shop.test/", large); r.echo.Body != large || r.ProtoMajor != version {
			t.Errorf("HTTP/%d: a large body has not arrived: %.100v", version, r.String())
		}

		// Each line comes back before the next is sent.
		body, writer := io.Pipe()
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "https://shop.test/?mirror", body)
		expect.NoError(t, err)
		go fmt.Fprintln(writer, "one")
		response, err := client.transport.RoundTrip(request)
		expect.NoError(t, err)
		lines := bufio.NewScanner(response.Body)
		for _, want := range []string{"one", "two"} {
			if !lines.Scan() || lines.Text() != want {
				t.Errorf("HTTP/%d: want %q, got %q, %v", version, want, lines.Text(), lines.Err())
			}
			fmt.Fprintln(writer, "two")
		}
		writer.Close()
		response.Body.Close()
	}

	socket, err := v.openSocket("shop.test")
	expect.NoError(t, err)
	defer socket.Close()
	expect.NoError(t, bounce(socket))

	conn, err := grpc.NewClient("passthrough:///shop.test:443", grpc.WithTransportCredentials(credentials.NewTLS(v.tlsConfig("shop.test"))),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return v.dial(ctx, "tcp", address) }))
	expect.NoError(t, err)
	defer conn.Close()
	health := grpc_health_v1.NewHealthClient(conn)
	_, err = health.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	expect.NoError(t, err)
	_, err = health.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: "other"})
	expect.Contains(t, fmt.Sprint(err), "NotFound")
	stream, err := health.Watch(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	expect.NoError(t, err)
	_, err = stream.Recv()
	expect.NoError(t, err)
}

func TestOnlyATrustedPeerMaySayWhoTheClientIs(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	open, behind := addIngress(t, c), addIngress(t, c, "--ingress-trust", "127.0.0.0/8")
	c.Submit(shop("shop", 1).file(t)).Exits(0)
	claims := []string{"X-Forwarded-For", "10.9.9.9, 192.0.2.7", "X-Forwarded-Proto", "https", "X_Real_IP", "10.9.9.9", "Forwarded", "for=10.9.9.9"}

	open.await("https://shop.test/", "shop")
	open.want("http://shop.test/", http.StatusPermanentRedirect, claims...)
	r := open.want("https://shop.test/", http.StatusOK, claims...)
	if header := r.echo.Header; strings.Contains(r.text, "10.9.9.9") || header.Get("X-Forwarded-For") != "127.0.0.1" || header.Get("X-Forwarded-Proto") != "https" {
		t.Errorf("from a peer that is not trusted: %v", header)
	}

	behind.await("https://shop.test/", "shop")
	header := behind.want("http://shop.test/", http.StatusOK, claims...).echo.Header
	if header.Get("X-Forwarded-For") != "10.9.9.9, 192.0.2.7, 127.0.0.1" || header.Get("X-Real-Ip") != "192.0.2.7" {
		t.Errorf("from a trusted peer: %v", header)
	}
}

func TestARequestIsTriedElsewhereOnlyIfItWasNotSent(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	v := addIngress(t, c)
	// With these checks, an instance that takes no connections goes on being healthy.
	c.Submit(strings.Replace(shop("shop", 2).file(t), "type     = \"http\"\n    path     = \"/\"", "type = \"script\"\ntask = \"main\"\ncommand = \"true\"", 1)).Exits(0)
	seen := map[string]bool{}
	expect.Eventually(t, "both instances", func() bool {
		seen[v.await("https://shop.test/", "shop").echo.Alloc] = true
		return len(seen) == 2
	})

	for _, method := range []string{http.MethodGet, http.MethodPost} {
		for range 10 { // These leave connections that are used again.
			v.want("https://shop.test/", http.StatusOK)
		}
		received := filepath.Join(rig.TempDir(t), "received")
		if r := v.send(method, "https://shop.test/?drop="+received, "", "Idempotency-Key", "1"); !r.is(http.StatusBadGateway) {
			t.Errorf("%s: %v", method, r)
		}
		wantLines(t, received, "received")
	}

	deaf := v.want("https://shop.test/?deaf", http.StatusOK).echo.Alloc
	for range 30 {
		if r := v.send(http.MethodPost, "https://shop.test/", "order"); r.echo.Body != "order" || r.echo.Alloc == deaf {
			t.Fatalf("with one instance that takes no connection: %v", r)
		}
	}
}

func TestCanariesGetOnlyTheTrafficThatIsAskedFor(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	v := addIngress(t, c)
	version := func(answer string) string {
		routes := []string{hosts("none.test"), hosts("some.test") + "canary_percent = 20"}
		return site{job: job{name: "shop", count: 2, update: "canary = 1"}, answer: answer, routes: routes}.file(t)
	}
	c.Submit(version("old")).Exits(0)
	c.Submit(version("new")).Exits(4)
	v.await("https://some.test/", "new")

	const requests = 1000
	count := func(url string) (canary int) {
		for range requests {
			if v.want(url, http.StatusOK).echo.Answer == "new" {
				canary++
			}
		}
		return canary
	}
	// The bounds are eight standard deviations from a fifth.
	if none, some := count("https://none.test/"), count("https://some.test/"); none != 0 || some < 100 || some > 300 {
		t.Errorf("of %d requests the canary got %d with no canary_percent, and %d with 20", requests, none, some)
	}
	c.Run("promote", "shop").Exits(0)
	v.await("https://none.test/", "new")
}

func TestAHostBelongsToOneNamespace(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(shop("shop", 1).file(t)).Exits(0, "no node serves its routes yet")
	c.Submit(site{job: job{name: "twin"}, routes: []string{hosts("shop.test")}}.file(t)).Exits(1, "shop.test/ already leads to", "job shop")

	token := tokenFor(c, "operator", "--namespace", "team")
	c.Run("namespace", "set", "team", "allow=raw_exec").Exits(0)
	for _, route := range []string{hosts("shop.test") + `path = "/team"`, hosts("*.test")} {
		text := site{job: job{name: "rival", job: `namespace = "team"`}, routes: []string{route}}.file(t)
		c.Submit(text).Exits(1, "belongs to the namespace default, whose job shop has the route shop.test/")
		refusal := runWithToken(t, token, c.Any().Address(), "run", rig.File(t, "job.hcl", text)).Exits(1, "belongs to another namespace")
		if strings.Contains(refusal.Stderr, "default") {
			t.Errorf("the other team is named: %s", refusal.Stderr)
		}
	}
	if listed := runWithToken(t, token, c.Any().Address(), "ingress", "list").Exits(0).Stdout; strings.Contains(listed, "shop") {
		t.Errorf("a team sees another's routes: %s", listed)
	}

	c.Run("stop", "shop", "--purge").Exits(0)
	c.Submit(site{job: job{name: "rival", job: `namespace = "team"`}, routes: []string{hosts("shop.test")}}.file(t)).Exits(0)
}

func TestTheIngressBoundsWhatAClientTakes(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	v := addIngress(t, c)
	c.Submit(shop("shop", 1).file(t)).Exits(0)
	v.await("https://shop.test/", "shop")
	connect := func() net.Conn {
		conn, err := v.dial(t.Context(), "tcp", ":80")
		expect.NoError(t, err)
		t.Cleanup(func() { conn.Close() })
		expect.NoError(t, conn.SetDeadline(time.Now().Add(expect.Timeout)))
		return conn
	}

	large, slow := connect(), connect()
	fmt.Fprintf(large, "GET / HTTP/1.1\r\nHost: shop.test\r\nCookie: %s\r\n\r\n", strings.Repeat("x", 80<<10))
	status, _ := bufio.NewReader(large).ReadString('\n')
	expect.Contains(t, status, "431")

	fmt.Fprint(slow, "GET / HTTP/1.1\r\nHost: shop.test\r\n")
	if _, err := io.ReadAll(slow); os.IsTimeout(err) {
		t.Error("a client that never ends its headers keeps its connection")
	}
	v.want("https://shop.test/", http.StatusOK)
}

func TestAMistakeInTheIngressFlagsCostsNothing(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	v := addIngress(t, c)
	c.Submit(shop("shop", 1).file(t)).Exits(0)
	v.await("https://shop.test/", "shop")
	v.node.Stop()

	taken, err := net.Listen("tcp", v.host+":7481")
	expect.NoError(t, err)
	defer taken.Close()
	kept, https := rig.File(t, "other.log", "kept\n"), ingressFlags(v.host)[2:]
	for _, mistake := range []struct {
		flag, value string
		code        int
		says        string
	}{
		{flag: "--ingress-http", value: taken.Addr().String(), code: 1, says: "address already in use"},
		{flag: "--ingress-http", value: https[1], code: 2, says: "must differ"},
		{flag: "--ingress-http", value: "80", code: 2, says: "must be HOST:PORT"},
		{flag: "--ingress-trust", value: "10.0.0", code: 2, says: "must be an address"},
		{flag: "--ingress-log", value: filepath.Dir(kept), code: 1, says: "must be a plain file"},
	} {
		v.node.Flags = append([]string{mistake.flag, mistake.value}, https...)
		v.node.Launch().Wait().Exits(mistake.code, mistake.says)
		v.overHTTP1().want("https://shop.test/", http.StatusOK)
	}
	wantLines(t, kept, "kept")
}

func TestRoutesAndTheirTrafficAreShown(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	log, address := filepath.Join(rig.TempDir(t), "access.log"), rig.NewHost()+":7480"
	v := addIngress(t, c, "--ingress-log", log, "--http", address)
	c.Run("ingress", "list").Exits(0, "There are no routes")
	c.Submit(shop("shop", 2).file(t)).Exits(0)
	expect.Eventually(t, "two healthy instances", func() bool { return routesOf(c)[0].Healthy == 2 })
	v.await("https://shop.test/cart?password=hunter2", "shop")
	v.want("https://shop.test/?drop=/dev/null", http.StatusBadGateway, "User-Agent", `a "quoted" name`)

	expect.Eventually(t, "the traffic", func() bool { return routesOf(c)[0].ErrorsPerSecond > 0 })
	c.Run("ingress", "list").Exits(0, "https://shop.test:7443", "2 of 2", "the cluster's own", v.host)
	node := httpNode{Node: v.node, t: t, url: "http://" + address, token: tokenFor(c, "viewer")}
	const labels = `host="shop.test", job_name="shop", namespace="default", path="/"`
	node.awaitMetric(`muster_ingress_requests_total{code="2xx", `+labels+`}`, equals(1))
	node.awaitMetric(`muster_ingress_latency_seconds_count{`+labels+`}`, positive)
	node.awaitMetric(`muster_ingress_certificate_expiry_timestamp_seconds{`+labels+`, source="cluster"}`, positive)
	node.wantResponse("GET /api/v1/ingress", "", http.StatusOK, "shop.test")
	signInByLink(t, signInLink(c)).get("/ingress").wantStatus(http.StatusOK, "https://shop.test:7443")

	expect.Eventually(t, "the access log", func() bool {
		return slices.ContainsFunc(linesIn(log), func(line string) bool { return strings.Contains(line, `"status":502`) })
	})
	logged := strings.Join(linesIn(log), "\n")
	expect.Contains(t, logged, `"client":"127.0.0.1"`, `"path":"/cart"`, `"job":"shop"`, `a \"quoted\" name`)
	if strings.Contains(logged, "hunter2") {
		t.Errorf("a query is logged: %s", logged)
	}
}

func TestTheIngressReachesInstancesOnThePrivateNetwork(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1)
	edge := w.Add(ingressFlags("")...)
	v := visitor{t: t, host: edge.Host, connect: func(address string) (net.Conn, error) {
		return w.Nodes[0].Sockets().Dial("tcp", address, expect.Timeout)
	}}.trusting(w.Run("cluster", "ca").Exits(0).Stdout)

	version := func(node, answer string) string {
		service := servicePort("on-"+node, 8080, "check {\ntype = \"tcp\"\ninterval = \"200ms\"\n}\ningress {\n"+hosts(node+".test")+"}")
		return job{
			name: "on-" + node, job: constraint("node.unique.name", node), group: "network {\nmode = \"bridge\"\n}\n" + service,
			task: fmt.Sprintf("env {\nLISTEN = \":8080\"\nANSWER = %q\n}", answer),
		}.with(rig.SiteConfig(t))
	}
	for _, n := range w.Nodes {
		w.Submit(version(n.Name, "old")).Exits(0)
		v.await("https://"+n.Name+".test/", "old")
	}

	stop := keepVisiting(t, "a.test", v)
	w.Submit(version("a", "new")).Exits(0)
	v.await("https://a.test/", "new")
	edge.Stop()
	v.overHTTP1().want("https://b.test/", http.StatusOK)
	edge.Start()
	w.AwaitConnected(edge)
	stop()
	w.AwaitJob("on-a", "one alloc", func(s *pb.JobStatus) bool { return len(rig.Running(s)) == 1 })
}
