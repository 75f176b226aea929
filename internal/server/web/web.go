// Package web is the console: pages rendered on the server from the control API.
// It holds no state and no rights of its own: each call carries its visitor's token.
//
//	session.go   signing in, and what keeps other sites out
//	page.go      serving a page, and live.go rendering it again at each change
//	actions.go   what a visitor can change, and confirm.go the question before it
//	logs.go      following output
//
// The other files each build the data of a few pages, for the template of the same name.
package web

import (
	"crypto/sha256"
	"embed"
	"encoding/hex"
	"html/template"
	"io/fs"
	"log/slog"
	"net/http"
	"sync"

	"google.golang.org/grpc"

	"muster/pb"
)

//go:embed templates static
var files embed.FS

// policy allows the console's own files, and nothing inline.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// maxForm bounds a request's body. The largest is the place in each of a thousand logs.
const maxForm = 1 << 20

type console struct {
	control   pb.ControlClient
	views     pb.ConsoleClient
	sessions  sessions
	templates *template.Template
	log       *slog.Logger
}

// New returns the console. On conn a call has no rights but those of the token
// that it carries. Browsers stay signed in for as long as secret is the same.
func New(conn grpc.ClientConnInterface, secret []byte, log *slog.Logger) http.Handler {
	routes := sync.OnceValue(func() http.Handler {
		c := &console{control: pb.NewControlClient(conn), views: pb.NewConsoleClient(conn), sessions: newSessions(secret), log: log}
		return c.routes()
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		h.Set("Content-Security-Policy", policy)
		h.Set("Cross-Origin-Opener-Policy", "same-origin")
		h.Set("Cross-Origin-Resource-Policy", "same-origin")
		h.Set("Referrer-Policy", "same-origin")
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Cache-Control", "no-store")
		r.Body = http.MaxBytesReader(w, r.Body, maxForm)
		routes().ServeHTTP(w, r)
	})
}

func (c *console) routes() http.Handler {
	static := "/static/" + fingerprint() + "/"
	c.templates = template.Must(template.New("").Funcs(functions).Funcs(template.FuncMap{
		"static": func(name string) string { return static + name },
	}).ParseFS(files, "templates/*.html"))

	mux := http.NewServeMux()
	for pattern, build := range map[string]builder{
		"/{$}":                             overviewPage,
		"/jobs":                            jobsPage,
		"/jobs/{namespace}/{job}":          jobPage(allocsTab),
		"/jobs/{namespace}/{job}/runs":     jobPage(runsTab),
		"/jobs/{namespace}/{job}/versions": jobPage(versionsTab),
		"/jobs/{namespace}/{job}/logs":     jobPage(logsTab),
		"/jobs/{namespace}/{job}/events":   jobPage(eventsTab),
		"/jobs/{namespace}/{job}/file":     jobPage(fileTab),
		"/allocs":                          allocsPage,
		"/allocs/{id}":                     allocPage,
		"/runs/{id}":                       runPage,
		"/nodes":                           nodesPage,
		"/nodes/{node}":                    nodePage,
		"/services":                        servicesPage,
		"/services/{namespace}/{service}":  servicePage,
		"/events":                          eventsPage,
		"/search":                          searchPage,
		"/":                                missingPage,
	} {
		mux.Handle("GET "+pattern, c.pageHandler(build))
	}
	mux.HandleFunc("GET /signin", c.signInPage)
	mux.HandleFunc("POST /signin", c.signIn)
	mux.HandleFunc("POST /signout", c.signOut)
	mux.Handle("GET /do/{action}", c.scripted(confirm))
	mux.Handle("POST /do/{action}", c.scripted(perform))
	mux.Handle("POST /logs", c.scripted(followLogs))
	mux.HandleFunc("GET "+static+"{name}", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "max-age=31536000, immutable")
		http.ServeFileFS(w, r, files, "static/"+r.PathValue("name"))
	})

	// Unlike SameSite, this takes another port of the same host for another site.
	guard := http.NewCrossOriginProtection()
	guard.SetDenyHandler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { refuse(w, errOtherSite) }))
	return guard.Handler(mux)
}

// fingerprint differs when the static files do, so that they can be cached for good.
func fingerprint() string {
	sum := sha256.New()
	names, _ := fs.Glob(files, "static/*")
	for _, name := range names {
		content, _ := files.ReadFile(name)
		sum.Write(content)
	}
	return hex.EncodeToString(sum.Sum(nil)[:6])
}
