package proxy

import (
	"cmp"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"slices"
	"strings"
)

// This file tells an instance who the client is, and keeps a client from saying so itself.

// forwardingHeaders are those, besides X-Forwarded-*, that servers commonly take for a proxy's word.
var forwardingHeaders = []string{
	"Forwarded", "X-Forwarded", "X-Real-Ip", "X-Client-Ip", "True-Client-Ip", "Cf-Connecting-Ip", "Fastly-Client-Ip",
	"X-Cluster-Client-Ip", "X-Original-Url", "X-Rewrite-Url",
}

// isForwardingHeader takes a canonical name. Many frameworks read an underscore in one as a hyphen.
func isForwardingHeader(name string) bool {
	if strings.Contains(name, "_") {
		name = http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))
	}
	return strings.HasPrefix(name, "X-Forwarded-") || slices.Contains(forwardingHeaders, name)
}

// scheme returns the one that the client has used.
func (e *exchange) scheme() string {
	if e.isTrusted {
		first, _, _ := strings.Cut(e.in.Header.Get("X-Forwarded-Proto"), ",")
		if said := strings.ToLower(strings.TrimSpace(first)); said == "http" || said == "https" {
			return said
		}
	}
	if e.in.TLS != nil {
		return "https"
	}
	return "http"
}

// clientAddress returns the peer, or if that is trusted the last address on the way that is not.
func (e *exchange) clientAddress() netip.Addr {
	address := e.peer
	if !e.isTrusted {
		return address
	}
	for _, hop := range slices.Backward(strings.Split(strings.Join(e.in.Header.Values("X-Forwarded-For"), ","), ",")) {
		earlier, err := netip.ParseAddr(strings.TrimSpace(hop))
		if err != nil || !isTrusted(e.setup.Trusted, address) {
			break
		}
		address = earlier.Unmap()
	}
	return address
}

// rewrite is given a request with no hop-by-hop headers, and none of the four usual forwarding ones.
func (e *exchange) rewrite(r *httputil.ProxyRequest) {
	in, out := r.In.Header, r.Out.Header
	r.Out.URL.Scheme = "http"
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	// Such a tunnel would carry requests that no route has been matched with.
	if strings.Contains(strings.ToLower(out.Get("Upgrade")), "h2c") {
		out.Del("Upgrade")
		out.Del("Connection")
	}

	peer, client, host := e.peer.String(), "", r.In.Host
	chain := peer
	if e.isTrusted {
		chain = strings.Join(append(slices.Clip(in["X-Forwarded-For"]), peer), ", ")
		client = e.clientAddress().String()
		host = cmp.Or(in.Get("X-Forwarded-Host"), host)
		if forwarded := in["Forwarded"]; forwarded != nil {
			out["Forwarded"] = forwarded
		}
	} else {
		for name := range out {
			if isForwardingHeader(name) {
				delete(out, name)
			}
		}
	}
	values := [...]string{chain, host, e.scheme(), cmp.Or(client, peer)}
	for i, name := range [...]string{"X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-Ip"} {
		out[name] = values[i : i+1 : i+1]
	}
}
