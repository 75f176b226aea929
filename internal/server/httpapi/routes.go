package httpapi

import (
	_ "embed"
	"io"
	"net/http"
	"sync"
	"unicode/utf8"

	"muster/internal/base/textfmt"
	"muster/pb"
)

//go:embed muster.swagger.json
var openAPI []byte

func newRouter(config Config) http.Handler {
	control := pb.NewControlClient(config.Conn)
	nomad := nomadAPI{control: control}
	// The gateway is built at its first request, so that a node starts sooner.
	gateway := sync.OnceValue(func() handler { return newGateway(config.Conn) })

	mux := http.NewServeMux()
	mux.Handle("/", config.Console)
	mux.Handle("/api/", requireToken(func(w http.ResponseWriter, r *http.Request) error { return gateway()(w, r) }))
	mux.Handle("/api/v1/openapi.json", onlyGET(requireToken(openAPIHandler(control))))
	mux.Handle("/v1/", handler(nomadNotFound))
	mux.Handle("/v1/services", onlyGET(requireToken(nomad.listServices)))
	mux.Handle("/v1/service/{name...}", onlyGET(requireToken(nomad.getService)))
	mux.Handle("/v1/event/stream", onlyGET(requireToken(nomad.streamEvents)))
	mux.Handle("/metrics", onlyGET(requireToken(metricsHandler(config, control))))
	mux.Handle("/healthz", onlyGET(serveOK))
	mux.Handle("/readyz", onlyGET(readinessHandler(config.Conn)))
	return mux
}

// A handler serves a request, or returns an error before it has written anything.
type handler func(http.ResponseWriter, *http.Request) error

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")

	err := checkURLAndHeaders(r)
	if err == nil {
		err = h(w, r)
	}
	if err == nil {
		return
	}

	// Hanging up on a client that is still sending would reset the connection, and
	// it would never see the reason. One that has sent Expect has not begun.
	if r.Header.Get("Expect") == "" {
		_, _ = io.CopyN(io.Discard, r.Body, 4*maxBodyBytes)
	}
	writeError(w, err)
}

func checkURLAndHeaders(r *http.Request) error {
	headerBytes := 0
	for name, values := range r.Header {
		for _, value := range values {
			headerBytes += len(name) + len(value)
		}
	}

	switch {
	case len(r.RequestURI) > maxURLBytes:
		return requestErrorf(http.StatusRequestURITooLong, "the URL is longer than the limit of %d KiB", maxURLBytes>>10)
	case headerBytes > maxHeaderBytes:
		return requestErrorf(http.StatusRequestHeaderFieldsTooLarge,
			"the headers are larger than the limit of %d KiB", maxHeaderBytes>>10)
	case !utf8.ValidString(r.URL.Path):
		return badRequestf("the path is not UTF-8")
	}
	return nil
}

// onlyGET refuses other methods than GET and HEAD. Unlike a method in the mux's
// pattern, it gives the reason in JSON.
func onlyGET(next handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			w.Header().Set("Allow", "GET, HEAD")
			return requestErrorf(http.StatusMethodNotAllowed, "%s takes only GET", textfmt.Truncate(r.URL.Path, 80))
		}
		return next(w, r)
	}
}

func openAPIHandler(control pb.ControlClient) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		if err := verifyToken(r.Context(), control); err != nil {
			return err
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(openAPI) // This fails only if the client has gone.
		return nil
	}
}
