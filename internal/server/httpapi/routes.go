package httpapi

import (
	"context"
	_ "embed"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/token"
	"muster/internal/base/textfmt"
	"muster/pb"
)

//go:embed muster.swagger.json
var openAPI []byte

// A route serves a request, or returns why it does not, having written nothing.
type route func(http.ResponseWriter, *http.Request) error

func (serve route) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	err := checkHead(r)
	if err == nil {
		err = serve(w, r)
	}
	if err != nil {
		// Hanging up on a client that is still sending would reset the connection, and lose it the reason.
		if r.Header.Get("Expect") == "" {
			_, _ = io.CopyN(io.Discard, r.Body, 4*maxBody)
		}
		writeError(w, err)
	}
}

func (c Config) routes() http.Handler {
	control := pb.NewControlClient(c.Conn)
	api, nomad := sync.OnceValue(func() route { return newGateway(c.Conn) }), discovery{control}
	mux := http.NewServeMux()
	mux.Handle("/", c.Console)
	mux.Handle("/api/", withToken(func(w http.ResponseWriter, r *http.Request) error { return api()(w, r) }))
	mux.Handle("/api/v1/openapi.json", get(withToken(func(w http.ResponseWriter, r *http.Request) error {
		err := vouch(r.Context(), control)
		if err == nil {
			w.Header().Set("Content-Type", "application/json")
			_, _ = w.Write(openAPI) // the client has gone
		}
		return err
	})))
	mux.Handle("/v1/", route(nomad.unknown))
	mux.Handle("/v1/services", get(withToken(nomad.list)))
	mux.Handle("/v1/service/{name...}", get(withToken(nomad.service)))
	mux.Handle("/v1/event/stream", get(withToken(nomad.events)))
	mux.Handle("/metrics", get(withToken(c.metrics(control))))
	mux.Handle("/healthz", get(func(w http.ResponseWriter, _ *http.Request) error { return sayOK(w) }))
	mux.Handle("/readyz", get(c.ready))
	return mux
}

func checkHead(r *http.Request) error {
	size := 0
	for name, values := range r.Header {
		for _, value := range values {
			size += len(name) + len(value)
		}
	}
	switch {
	case len(r.RequestURI) > maxURL:
		return refusef(http.StatusRequestURITooLong, "the URL is longer than the limit of %d KiB", maxURL>>10)
	case size > maxHeaders:
		return refusef(http.StatusRequestHeaderFieldsTooLarge, "the headers are larger than the limit of %d KiB", maxHeaders>>10)
	case !utf8.ValidString(r.URL.Path):
		return refusef(http.StatusBadRequest, "the path is not UTF-8")
	}
	return nil
}

func get(next route) route {
	return func(w http.ResponseWriter, r *http.Request) error {
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			w.Header().Set("Allow", "GET, HEAD")
			return refusef(http.StatusMethodNotAllowed, "%s takes only GET", textfmt.Clip(r.URL.Path, 80))
		}
		return next(w, r)
	}
}

type tokenKey struct{}

// withToken has the calls that a request makes carry its token. That is never
// taken from a cookie, so another site cannot make a browser send it.
func withToken(next route) route {
	return func(w http.ResponseWriter, r *http.Request) error {
		text := r.Header.Get("X-Nomad-Token")
		if scheme, rest, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
			text = rest
		}
		if text == "" {
			return status.Error(codes.Unauthenticated, "this needs a token, in the header Authorization: Bearer TOKEN; make one with `muster token create`")
		}
		t, err := token.Parse(text)
		if err == nil {
			text, err = token.Format(t)
		}
		if err != nil {
			return status.Error(codes.Unauthenticated, err.Error())
		}
		return next(w, r.WithContext(onlyToken(context.WithValue(r.Context(), tokenKey{}, text))))
	}
}

func tokenOf(ctx context.Context) string { return ctx.Value(tokenKey{}).(string) }

func onlyToken(ctx context.Context) context.Context {
	return metadata.NewOutgoingContext(ctx, metadata.Pairs(caller.TokenHeader, "Bearer "+tokenOf(ctx)))
}

// vouch has the leader check a token, with a call that any person's token may make.
func vouch(ctx context.Context, control pb.ControlClient) error {
	_, err := control.ListJobs(ctx, &pb.ListJobsRequest{PageSize: 1})
	return err
}

func (c Config) metrics(control pb.ControlClient) route {
	page := promhttp.HandlerFor(c.Metrics, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
	return func(w http.ResponseWriter, r *http.Request) error {
		if !c.KnownViewer(tokenOf(r.Context())) {
			if _, err := control.ListNodes(r.Context(), &pb.ListNodesRequest{PageSize: 1}); err != nil {
				return err
			}
		}
		page.ServeHTTP(w, r)
		return nil
	}
}

func (c Config) ready(w http.ResponseWriter, r *http.Request) error {
	health, err := healthpb.NewHealthClient(c.Conn).Check(r.Context(), &healthpb.HealthCheckRequest{})
	if err != nil {
		return err
	} else if health.Status != healthpb.HealthCheckResponse_SERVING {
		return status.Error(codes.Unavailable, "this node sees no leader")
	}
	return sayOK(w)
}

func sayOK(w http.ResponseWriter) error {
	fmt.Fprintln(w, "ok")
	return nil
}
