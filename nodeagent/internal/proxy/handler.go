package proxy

import (
	"hash/maphash"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"muster/nodeagent/internal/network"
)

// challengePath is where an ACME authority asks for the answer to its challenge.
const challengePath = "/.well-known/acme-challenge/"

// handler answers every request.
type handler struct {
	setup      setup
	table      *table
	transports transports
	log        *accessLog // nil for none
	// httpsPort is what a redirect adds to the host.
	httpsPort string

	requests atomic.Int64 // those that are being passed on
	// byClient counts the same by a hash of the client, so that it needs no lock. Two clients may share a count.
	byClient          [4096]atomic.Int64
	seed              maphash.Seed
	closesConnections atomic.Bool
}

func newHandler(s setup, t *table, router network.Router) (h *handler, err error) {
	h = &handler{setup: s, table: t, transports: newTransports(router), seed: maphash.MakeSeed()}
	if _, port, _ := net.SplitHostPort(s.HTTPS); port != "443" {
		h.httpsPort = ":" + port
	}
	if s.AccessLog != "" {
		h.log, err = openAccessLog(s.AccessLog)
	}
	return h, err
}

func (h *handler) close() {
	if h.log != nil {
		h.log.flush()
	}
}

// hostOf returns a request's host, or a handshake's, as the table has it.
func hostOf(text string) string {
	host, _, _ := strings.Cut(text, ":")
	return strings.ToLower(strings.TrimSuffix(host, "."))
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	peer, _ := netip.ParseAddrPort(r.RemoteAddr)
	e := &exchange{handler: h, client: client{ResponseWriter: w, isHTTP2: r.ProtoMajor == 2}, in: r, began: time.Now(), peer: peer.Addr().Unmap()}
	e.isTrusted = isTrusted(h.setup.Trusted, e.peer)
	defer e.finish()
	if h.closesConnections.Load() && r.Header.Get("Upgrade") == "" {
		w.Header().Set("Connection", "close")
	}

	host := hostOf(r.Host)
	sites := h.table.sitesFor(host)
	if answer := challengeAnswer(sites[0], r.URL); answer != "" {
		e.answer(http.StatusOK, answer)
		return
	}
	var isSafe bool
	e.route, isSafe = match(sites, r.URL)
	switch {
	case !isSafe && sites != [2]*site{}:
		e.route = nil
		e.refuse(http.StatusBadRequest)
	case e.route == nil:
		e.refuse(http.StatusNotFound)
	case r.Method == http.MethodConnect:
		e.refuse(http.StatusMethodNotAllowed)
	case !e.route.Plain && h.setup.HTTPS != "" && e.scheme() != "https":
		w.Header().Set("Location", "https://"+host+h.httpsPort+r.URL.RequestURI())
		e.refuse(http.StatusPermanentRedirect)
	default:
		h.forwardIfThereIsRoom(e)
	}
}

// forwardIfThereIsRoom keeps a route that hangs, or one client, from taking all of the node's requests.
func (h *handler) forwardIfThereIsRoom(e *exchange) {
	client := &h.byClient[maphash.Comparable(h.seed, clientKey(e.peer))%uint64(len(h.byClient))]
	all, ofRoute, ofClient := h.requests.Add(1), e.route.pool.requests.Add(1), client.Add(1)
	defer h.requests.Add(-1)
	defer e.route.pool.requests.Add(-1)
	defer client.Add(-1)
	if all > maxRequests || ofRoute > maxRequestsOfRoute || (ofClient > maxRequestsOfClient && !e.isTrusted) {
		e.refuse(http.StatusServiceUnavailable)
		return
	}
	e.forward()
}

// challengeAnswer returns "" unless the URL is that of the site's challenge. s may be nil.
func challengeAnswer(s *site, u *url.URL) string {
	if s == nil || s.KeyAuthorization == "" {
		return ""
	}
	if token, _, _ := strings.Cut(s.KeyAuthorization, "."); u.Path != challengePath+token {
		return ""
	}
	return s.KeyAuthorization
}
