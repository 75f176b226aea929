package e2e

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/gorilla/websocket"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// This file has what the tests of the ingress share.

// The ports of every ingress in these tests.
const (
	httpPort  = 7480
	httpsPort = 7443
)

// site is a job whose instances are those of rig.SiteConfig. Each of routes is the body of an ingress block.
type site struct {
	job
	answer string
	routes []string
}

func hosts(names ...string) string {
	return fmt.Sprintf("hosts = [\"%s\"]\n", strings.Join(names, `", "`))
}

func (s site) file(t *testing.T) string {
	t.Helper()
	var blocks string
	for _, route := range s.routes {
		blocks += "ingress {\n" + route + "\n}\n"
	}
	s.group += "\n" + strings.Replace(httpCheck, "  check {", blocks+"check {", 1)
	s.task += fmt.Sprintf("\nenv { ANSWER = %q }", cmp.Or(s.answer, s.name))
	return s.with(rig.SiteConfig(t))
}

// shop is the site at shop.test.
func shop(answer string, count int) site {
	return site{job: job{name: "shop", count: count}, answer: answer, routes: []string{hosts("shop.test")}}
}

// visitor is a client for which every name leads to one ingress node.
type visitor struct {
	t    *testing.T
	node *rig.Node
	host string
	// connect is nil for this machine's own network.
	connect   func(address string) (net.Conn, error)
	transport *http.Transport
}

// addIngress adds a node with both ports, and returns a visitor of it who trusts the cluster's authority.
func addIngress(t *testing.T, c *rig.Cluster, flags ...string) *visitor {
	t.Helper()
	host := rig.NewHost()
	n := c.Add(slices.Concat(flags, ingressFlags(host))...)
	return (&visitor{t: t, node: n, host: host}).trusting(c.Run("cluster", "ca").Exits(0).Stdout)
}

func ingressFlags(host string) []string {
	return []string{"--ingress-http", fmt.Sprint(host, ":", httpPort), "--ingress-https", fmt.Sprint(host, ":", httpsPort)}
}

// trusting returns a visitor with no connection yet, who trusts the authorities in some PEM, or with "" anyone.
func (v visitor) trusting(roots string) *visitor {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM([]byte(roots))
	v.transport = &http.Transport{
		DialContext:       v.dial,
		TLSClientConfig:   &tls.Config{RootCAs: pool, InsecureSkipVerify: roots == ""},
		ForceAttemptHTTP2: true,
	}
	v.t.Cleanup(v.transport.CloseIdleConnections)
	return &v
}

// overHTTP1 returns such a visitor who does not speak HTTP/2.
func (v visitor) overHTTP1() *visitor {
	v.transport = &http.Transport{DialContext: v.dial, TLSClientConfig: v.tlsConfig("")}
	v.t.Cleanup(v.transport.CloseIdleConnections)
	return &v
}

func (v visitor) tlsConfig(host string) *tls.Config {
	trust := v.transport.TLSClientConfig
	return &tls.Config{ServerName: host, RootCAs: trust.RootCAs, InsecureSkipVerify: trust.InsecureSkipVerify}
}

func (v visitor) dial(ctx context.Context, network, address string) (net.Conn, error) {
	port := httpsPort
	if strings.HasSuffix(address, ":80") {
		port = httpPort
	}
	address = fmt.Sprint(v.host, ":", port)
	if v.connect != nil {
		return v.connect(address)
	}
	return new(net.Dialer).DialContext(ctx, network, address)
}

// reply is an answer, or why there is none.
type reply struct {
	*http.Response
	text string
	echo rig.Echo
	err  error
}

func (r reply) String() string {
	if r.err != nil {
		return r.err.Error()
	}
	return fmt.Sprintf("%d %s", r.StatusCode, r.text)
}

func (r reply) is(status int) bool { return r.err == nil && r.StatusCode == status }

// send takes pairs of a header's name and value.
func (v visitor) send(method, url, body string, header ...string) reply {
	ctx, cancel := context.WithTimeout(v.t.Context(), expect.Timeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return reply{err: err}
	}
	request.GetBody = nil // The client must not hide a failure by trying again.
	for pair := range slices.Chunk(header, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := v.transport.RoundTrip(request)
	if err != nil {
		return reply{err: err}
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	r := reply{Response: response, text: string(text), err: err}
	_ = json.Unmarshal(text, &r.echo) // The ingress's own answers are no echo.
	return r
}

func (v visitor) get(url string, header ...string) reply {
	return v.send(http.MethodGet, url, "", header...)
}

func (v visitor) want(url string, status int, header ...string) reply {
	v.t.Helper()
	r := v.get(url, header...)
	if !r.is(status) {
		v.t.Fatalf("%s: want status %d, got %v", url, status, r)
	}
	return r
}

// await waits until an instance with that answer serves a URL.
func (v visitor) await(url, answer string) (r reply) {
	v.t.Helper()
	defer func() {
		if r.echo.Answer != answer {
			v.t.Logf("the last answer: %v", r)
		}
	}()
	expect.Eventually(v.t, answer+" at "+url, func() bool {
		r = v.get(url)
		return r.echo.Answer == answer
	})
	return r
}

func (v visitor) awaitStatus(url string, status int) {
	v.t.Helper()
	expect.Eventually(v.t, fmt.Sprint("status ", status, " at ", url), func() bool { return v.get(url).is(status) })
}

// certificate returns the one that a host is served with, or nil if the visitor does not trust it.
func (v visitor) certificate(host string) *x509.Certificate {
	conn, err := v.dial(v.t.Context(), "tcp", host+":443")
	if err != nil {
		return nil
	}
	defer conn.Close()
	client := tls.Client(conn, v.tlsConfig(host))
	if client.Handshake() != nil {
		return nil
	}
	return client.ConnectionState().PeerCertificates[0]
}

func (v visitor) openSocket(host string) (*websocket.Conn, error) {
	dialer := websocket.Dialer{NetDialContext: v.dial, TLSClientConfig: v.tlsConfig(host)}
	socket, _, err := dialer.Dial("wss://"+host+"/?socket", nil) //nolint:bodyclose // The library has read it.
	return socket, err
}

// bounce sends a message, and checks that it comes back.
func bounce(socket *websocket.Conn) error {
	if err := socket.WriteMessage(websocket.TextMessage, []byte("ping")); err != nil {
		return err
	}
	_, message, err := socket.ReadMessage()
	if err == nil && string(message) != "ping" {
		return fmt.Errorf("%q came back", message)
	}
	return err
}

func routesOf(c *rig.Cluster) []*pb.RouteStatus {
	var list pb.ListIngressResponse
	c.Read(&list, "ingress", "list")
	return list.Routes
}
