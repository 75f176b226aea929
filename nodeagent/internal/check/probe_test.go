package check

import (
	"context"
	"errors"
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

// verdict is "pass", or "warn: " or "fail: " with the cause.
func verdict(t *testing.T, target Target) string {
	if target.Spec.Timeout == nil {
		target.Spec.Timeout = durationpb.New(expect.Patience)
	}
	err := probe(t.Context(), target)
	if _, mild := errors.AsType[warning](err); mild {
		return "warn: " + err.Error()
	} else if err != nil {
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

func TestHTTP(t *testing.T) {
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a redirect to another server was followed") }))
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
	plain, secure := httptest.NewServer(mux), httptest.NewUnstartedServer(mux)
	defer plain.Close()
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
		if c.spec.Type = pb.Check_http; c.spec.Method == "" {
			c.spec.Method = "GET"
		}
		if got := verdict(t, Target{Spec: c.spec, Address: server.Listener.Addr().String()}); !strings.HasPrefix(got, c.want) {
			t.Errorf("%v: got %q, want %q", c.spec, got, c.want)
		}
	}
}

func TestTCP(t *testing.T) {
	l := listen(t)
	expect.Contains(t, verdict(t, Target{Spec: &pb.Check{Type: pb.Check_tcp}, Address: l.Addr().String()}), "pass")

	// The near end of a connection has a port that is ours, and on which nothing listens.
	conn, err := net.Dial("tcp", l.Addr().String())
	expect.NoError(t, err)
	defer conn.Close()
	expect.Contains(t, verdict(t, Target{Spec: &pb.Check{Type: pb.Check_tcp}, Address: conn.LocalAddr().String()}), "fail: ", "connection refused")
}

func TestGRPC(t *testing.T) {
	l, server, statuses := listen(t), grpc.NewServer(), health.NewServer()
	statuses.SetServingStatus("db", healthpb.HealthCheckResponse_NOT_SERVING)
	healthpb.RegisterHealthServer(server, statuses)
	var serving sync.WaitGroup
	defer serving.Wait()
	defer server.Stop()
	serving.Go(func() { _ = server.Serve(l) })

	for service, want := range map[string]string{"": "pass", "db": "fail: the server says NOT_SERVING", "other": "fail: unknown service"} {
		expect.Contains(t, verdict(t, Target{Spec: &pb.Check{Type: pb.Check_grpc, GrpcService: service}, Address: l.Addr().String()}), want)
	}
	expect.Contains(t, verdict(t, Target{Spec: &pb.Check{Type: pb.Check_grpc, Tls: true, TlsSkipVerify: true}, Address: l.Addr().String()}), "fail: ")
}

func TestScript(t *testing.T) {
	for _, c := range []struct {
		code         int32
		output, want string
	}{
		{0, "fine", "pass"},
		{1, "low\n disk\n", "warn: exit status 1: low disk"},
		{2, "", "fail: exit status 2"},
		{2, strings.Repeat("0", 100000), "fail: exit status 2: " + strings.Repeat("0", 199) + "…"}, // the mark lets a secret that is cut be concealed
	} {
		script := func(_ context.Context, output io.Writer) (int32, error) {
			_, err := io.WriteString(output, c.output)
			return c.code, err
		}
		if got := verdict(t, Target{Spec: &pb.Check{Type: pb.Check_script}, Script: script}); got != c.want {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func hang(ctx context.Context, _ io.Writer) (int32, error) {
	<-ctx.Done()
	return 137, nil
}

func TestSilenceTimesOut(t *testing.T) {
	for _, kind := range []pb.Check_Type{pb.Check_http, pb.Check_grpc, pb.Check_script} {
		spec := &pb.Check{Type: kind, Timeout: durationpb.New(20 * time.Millisecond), Path: "/"}
		expect.Contains(t, verdict(t, Target{Spec: spec, Address: listen(t).Addr().String(), Script: hang}), "fail: no answer within 20ms")
	}
}

// Each new cause is written to the store, so one that changed with each try would flood it.
func TestCauseLeavesOutTheLocalPort(t *testing.T) {
	for _, kind := range []pb.Check_Type{pb.Check_http, pb.Check_grpc} {
		l := listen(t)
		var serving sync.WaitGroup
		serving.Go(func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				_, _ = conn.Read(make([]byte, 1))
				_ = conn.(*net.TCPConn).SetLinger(0)
				conn.Close()
			}
		})
		for range 100 { // the reset can land at several points
			got := verdict(t, Target{Spec: &pb.Check{Type: kind, Path: "/"}, Address: l.Addr().String()})
			if !strings.HasPrefix(got, "fail: ") || strings.Contains(strings.ReplaceAll(got, l.Addr().String(), ""), "127.0.0.1") {
				t.Errorf("%s: %s", kind, got)
			}
		}
		l.Close()
		serving.Wait()
	}
}

func TestCheckFromANewerLeaderFails(t *testing.T) {
	expect.Contains(t, verdict(t, Target{Spec: &pb.Check{Type: 99}}), "fail: ", "upgrade")
}
