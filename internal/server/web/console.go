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

// contentSecurityPolicy allows the console's own files, and nothing inline.
const contentSecurityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; " +
	"connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// maxFormBytes bounds a request's body. The largest holds a job file, in which each byte may take three.
const maxFormBytes = 4 << 20

// console is what all requests share. It does not change once it is made.
type console struct {
	control pb.ControlClient
	// views has the calls that exist only for the console: pages of lists, and summaries.
	views     pb.ConsoleClient
	cookies   sessionCookies
	sessions  *sessionTable
	templates *template.Template
	// staticPath is where the static files are served.
	staticPath string
	log        *slog.Logger
}

// Config is what a console needs.
type Config struct {
	// Conn leads to the node. A call on it must have no rights but those of the token that it carries.
	Conn grpc.ClientConnInterface
	// Browsers stay signed in for as long as Secret is the same, and SessionFile is kept.
	Secret      []byte
	SessionFile string
	Log         *slog.Logger
}

// New returns the console.
func New(config Config) http.Handler {
	// The templates are parsed at the first request, so that a node starts sooner.
	router := sync.OnceValue(func() http.Handler { return newConsole(config).newRouter() })

	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", contentSecurityPolicy)
		header.Set("Cross-Origin-Opener-Policy", "same-origin")
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
		header.Set("Referrer-Policy", "same-origin")
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Cache-Control", "no-store")
		r.Body = http.MaxBytesReader(w, r.Body, maxFormBytes)
		router().ServeHTTP(w, r)
	})
}

func newConsole(config Config) *console {
	staticPath := "/static/" + hashStaticFiles() + "/"
	templates := template.New("").Funcs(templateFuncs(staticPath))
	return &console{
		control:    pb.NewControlClient(config.Conn),
		views:      pb.NewConsoleClient(config.Conn),
		cookies:    newSessionCookies(config.Secret),
		sessions:   openSessionTable(config.SessionFile, config.Log),
		templates:  template.Must(templates.ParseFS(files, "templates/*.html")),
		staticPath: staticPath,
		log:        config.Log,
	}
}

// pageRoutes returns the builder for each pattern of a path.
func pageRoutes() map[string]pageBuilder {
	return map[string]pageBuilder{
		"/{$}":                             overviewPage,
		"/jobs":                            jobsPage,
		"/jobs/{namespace}/{job}":          jobPage(statusTab),
		"/jobs/{namespace}/{job}/runs":     jobPage(runsTab),
		"/jobs/{namespace}/{job}/versions": jobPage(versionsTab),
		"/jobs/{namespace}/{job}/logs":     jobPage(logsTab),
		"/jobs/{namespace}/{job}/events":   jobPage(eventsTab),
		"/jobs/{namespace}/{job}/file":     jobPage(fileTab),
		"/jobs/{namespace}/{job}/edit":     jobPage(editTab),
		"/jobs/{namespace}/{job}/compare":  jobPage(compareTab),
		"/usage":                           usagePage,
		"/variables":                       variablesPage,
		"/variables/{namespace}/{path}":    variablePage,
		"/allocs":                          allocsPage,
		"/allocs/{id}":                     allocPage,
		"/runs/{id}":                       runPage,
		"/nodes":                           nodesPage,
		"/nodes/{node}":                    nodePage,
		"/ingress":                         ingressPage,
		"/services":                        servicesPage,
		"/services/{namespace}/{service}":  servicePage,
		"/events":                          eventsPage,
		"/search":                          searchPage,
		"/":                                notFoundPage,
	}
}

func (c *console) newRouter() http.Handler {
	mux := http.NewServeMux()
	for pattern, build := range pageRoutes() {
		mux.Handle("GET "+pattern, c.pageHandler(build))
	}
	mux.HandleFunc("GET /signin", c.serveSignInPage)
	mux.HandleFunc("POST /signin", c.serveSignIn)
	mux.Handle("POST /signout", c.scriptHandler(serveSignOut))
	mux.Handle("GET /do/{action}", c.scriptHandler(serveConfirmation))
	mux.Handle("POST /ask/{action}", c.scriptHandler(serveConfirmation))
	mux.Handle("POST /do/{action}", c.scriptHandler(serveAction))
	mux.Handle("POST /logs", c.scriptHandler(serveLogs))
	mux.Handle("POST /logs/history", c.scriptHandler(serveLogHistory))
	mux.Handle("POST /logs/download", c.scriptHandler(serveLogDownload))
	mux.HandleFunc("GET "+c.staticPath+"{name}", serveStaticFile)

	// Unlike a SameSite cookie, this takes another port of the same host for another site.
	protection := http.NewCrossOriginProtection()
	protection.SetDenyHandler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		writeErrorReply(w, errCrossSite)
	}))
	return protection.Handler(mux)
}

func serveStaticFile(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "max-age=31536000, immutable")
	http.ServeFileFS(w, r, files, "static/"+r.PathValue("name"))
}

// hashStaticFiles returns a part of their URLs that changes when they do, so that
// browsers can cache them for good.
func hashStaticFiles() string {
	// Reading embedded files cannot fail.
	hash := sha256.New()
	names, _ := fs.Glob(files, "static/*")
	for _, name := range names {
		content, _ := files.ReadFile(name)
		hash.Write(content)
	}
	return hex.EncodeToString(hash.Sum(nil)[:6])
}
