package check

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/testing/expect"
	"muster/pb"
)

// probeOnce returns "pass", or "warn: " or "fail: " with the cause.
func probeOnce(t *testing.T, target Target) string {
	if target.Spec.Timeout == nil {
		target.Spec.Timeout = durationpb.New(expect.Timeout)
	}
	err := probe(t.Context(), target)
	if isWarning(err) {
		return "warn: " + err.Error()
	}
	if err != nil {
		return "fail: " + err.Error()
	}
	return "pass"
}

func listen(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func TestHTTPProbeOutcomes(t *testing.T) {
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		t.Error("a redirect to another server was followed")
	}))
	defer elsewhere.Close()
	mux := http.NewServeMux()
	for _, code := range []int{204, 429, 503} {
		mux.HandleFunc(fmt.Sprint("/", code), func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) })
	}
	mux.Handle("/moved", http.RedirectHandler("/204", http.StatusFound))
	mux.Handle("/loop", http.RedirectHandler("/loop", http.StatusFound))
	mux.Handle("/away", http.RedirectHandler(elsewhere.URL, http.StatusFound))
	mux.HandleFunc("POST web.test/picky", func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if got := fmt.Sprint(r.URL.RawQuery, r.Header["X-Key"], string(body)); got != "q=1[a b]ping" {
			t.Errorf("the request held %s", got)
		}
	})

	plain := httptest.NewServer(mux)
	defer plain.Close()
	secure := httptest.NewUnstartedServer(mux)
	secure.Config.ErrorLog = log.New(io.Discard, "", 0)
	secure.StartTLS()
	defer secure.Close()

	for _, c := range []struct {
		spec *pb.Check
		want string
	}{
		{&pb.Check{Path: "/204"}, "pass"},
		{&pb.Check{Path: "/429"}, "warn: GET /429: 429 Too Many Requests"},
		{&pb.Check{Path: "/503"}, "fail: GET /503: 503 Service Unavailable"},
		{&pb.Check{Path: "/moved"}, "pass"},
		{&pb.Check{Path: "/loop"}, "fail: GET /loop: 302"},
		{&pb.Check{Path: "/away"}, "fail: GET /away: 302"},
		{&pb.Check{Path: "/204", Tls: true}, "fail: tls: failed to verify certificate"},
		{&pb.Check{Path: "/204", Tls: true, TlsSkipVerify: true}, "pass"},
		{&pb.Check{Path: "/picky?q=1", Method: "POST", Body: "ping", Headers: []*pb.Header{
			{Name: "host", Values: []string{"web.test"}}, {Name: "x-key", Values: []string{"a", "b"}},
		}}, "pass"},
	} {
		server := plain
		if c.spec.Tls {
			server = secure
		}
		c.spec.Type = pb.Check_http
		if c.spec.Method == "" {
			c.spec.Method = "GET"
		}
		if got := probeOnce(t, Target{Spec: c.spec, Address: server.Listener.Addr().String()}); !strings.HasPrefix(got, c.want) {
			t.Errorf("%v: got %q, want %q", c.spec, got, c.want)
		}
	}
}

func TestTCPProbeOutcomes(t *testing.T) {
	l := listen(t)
	expect.Contains(t, probeOnce(t, Target{Spec: &pb.Check{Type: pb.Check_tcp}, Address: l.Addr().String()}), "pass")

	// The local end of a connection has a port that no other test can take, and on which nothing listens.
	conn, err := net.Dial("tcp", l.Addr().String())
	expect.NoError(t, err)
	defer conn.Close()
	closedPort := Target{Spec: &pb.Check{Type: pb.Check_tcp}, Address: conn.LocalAddr().String()}
	expect.Contains(t, probeOnce(t, closedPort), "fail: ", "connection refused")
}

func TestGRPCProbeOutcomes(t *testing.T) {
	l := listen(t)
	server := grpc.NewServer()
	statuses := health.NewServer()
	statuses.SetServingStatus("db", healthpb.HealthCheckResponse_NOT_SERVING)
	healthpb.RegisterHealthServer(server, statuses)
	var serving sync.WaitGroup
	defer serving.Wait()
	defer server.Stop()
	serving.Go(func() { _ = server.Serve(l) })

	for service, want := range map[string]string{
		"":      "pass",
		"db":    "fail: the server says NOT_SERVING",
		"other": "fail: unknown service",
	} {
		spec := &pb.Check{Type: pb.Check_grpc, GrpcService: service}
		expect.Contains(t, probeOnce(t, Target{Spec: spec, Address: l.Addr().String()}), want)
	}
	withTLS := &pb.Check{Type: pb.Check_grpc, Tls: true, TlsSkipVerify: true}
	expect.Contains(t, probeOnce(t, Target{Spec: withTLS, Address: l.Addr().String()}), "fail: ")
}

func TestScriptProbeOutcomes(t *testing.T) {
	for _, c := range []struct {
		code         int32
		output, want string
	}{
		{0, "fine", "pass"},
		{1, "low\n disk\n", "warn: exit status 1: low disk"},
		{2, "", "fail: exit status 2"},
		// The ellipsis lets a secret that is cut short be concealed.
		{2, strings.Repeat("0", 100000), "fail: exit status 2: " + strings.Repeat("0", 199) + "…"},
	} {
		script := func(_ context.Context, output io.Writer) (int32, error) {
			_, err := io.WriteString(output, c.output)
			return c.code, err
		}
		if got := probeOnce(t, Target{Spec: &pb.Check{Type: pb.Check_script}, Script: script}); got != c.want {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func hang(ctx context.Context, _ io.Writer) (int32, error) {
	<-ctx.Done()
	return 137, nil
}

func TestProbeWithNoAnswerTimesOut(t *testing.T) {
	for _, kind := range []pb.Check_Type{pb.Check_http, pb.Check_grpc, pb.Check_script} {
		spec := &pb.Check{Type: kind, Timeout: durationpb.New(20 * time.Millisecond), Path: "/"}
		target := Target{Spec: spec, Address: listen(t).Addr().String(), Script: hang}
		expect.Contains(t, probeOnce(t, target), "fail: no answer within 20ms")
	}
}

// Each new cause is written to the store, so one that changed with each try would flood it.
func TestCauseLeavesOutTheLocalPort(t *testing.T) {
	for _, kind := range []pb.Check_Type{pb.Check_http, pb.Check_grpc} {
		l := listen(t)
		var serving sync.WaitGroup
		serving.Go(func() {
			for {
				conn, err := l.Accept()
				if err != nil {
					return
				}
				_, _ = conn.Read(make([]byte, 1))
				_ = conn.(*net.TCPConn).SetLinger(0)
				conn.Close()
			}
		})
		for range 100 { // The reset can arrive at several points of a probe.
			got := probeOnce(t, Target{Spec: &pb.Check{Type: kind, Path: "/"}, Address: l.Addr().String()})
			if !strings.HasPrefix(got, "fail: ") || strings.Contains(strings.ReplaceAll(got, l.Addr().String(), ""), "127.0.0.1") {
				t.Errorf("%s: %s", kind, got)
			}
		}
		l.Close()
		serving.Wait()
	}
}

func TestCheckOfAnUnknownTypeFailsAndSaysToUpgrade(t *testing.T) {
	expect.Contains(t, probeOnce(t, Target{Spec: &pb.Check{Type: 99}}), "fail: ", "upgrade")
}
