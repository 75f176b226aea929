package e2e

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/letsencrypt/pebble/v2/ca"
	"github.com/letsencrypt/pebble/v2/db"
	"github.com/letsencrypt/pebble/v2/va"
	"github.com/letsencrypt/pebble/v2/wfe"
	"github.com/miekg/dns"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// pebble is an ACME authority on loopback, with a name server of its own.
type pebble struct {
	directory string
	// env has a node trust its HTTPS, and root is the PEM of what it signs with.
	env  []string
	root string
	// target is the address that every name leads to.
	target atomic.Value
	// orders counts those that have been placed. Any after the first maxOrders waits for release to be closed.
	orders    atomic.Int64
	maxOrders int64
	release   chan struct{}
}

// startPebble returns one whose certificates last for some seconds.
func startPebble(t *testing.T, seconds uint64, maxOrders int64) *pebble {
	p := &pebble{maxOrders: maxOrders, release: make(chan struct{})}
	p.target.Store(rig.NewHost())
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() { _ = dns.ActivateAndServe(listener, nil, p) }() // It ends with the listener.

	quiet, records := log.New(io.Discard, "", 0), db.NewMemoryStore()
	signer := ca.New(quiet, records, "", "ecdsa", 0, 1, map[string]ca.Profile{"default": {ValidityPeriod: seconds}})
	validator := va.New(quiet, httpPort, httpsPort, false, listener.Addr().String(), records)
	front := wfe.New(quiet, records, validator, signer, nil, false, false, 1, 1)
	handler := front.Handler()
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/order-plz" || p.admitOrder(t, r) {
			handler.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)

	p.directory = server.URL + wfe.DirectoryPath
	p.root = string(signer.GetRootCert(0).PEM())
	p.env = []string{"SSL_CERT_FILE=" + rig.File(t, "pebble.pem", pemOf("CERTIFICATE", server.Certificate().Raw))}
	return p
}

func (p *pebble) admitOrder(t *testing.T, r *http.Request) bool {
	if p.orders.Add(1) <= p.maxOrders {
		return true
	}
	select {
	case <-p.release:
		return true
	case <-r.Context().Done():
	case <-t.Context().Done():
	}
	return false
}

func (p *pebble) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	answer := new(dns.Msg).SetReply(query)
	if q := query.Question[0]; q.Qtype == dns.TypeA {
		header := dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}
		answer.Answer = []dns.RR{&dns.A{Hdr: header, A: net.ParseIP(p.target.Load().(string))}}
	}
	_ = w.WriteMsg(answer) // Pebble says what fails.
}

func pemOf(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}

// awaitCertificate waits until all the visitors are shown one certificate that they trust, other than old, which may be nil.
func awaitCertificate(t *testing.T, host string, old *x509.Certificate, visitors ...*visitor) (shown *x509.Certificate) {
	t.Helper()
	expect.Eventually(t, "a certificate for "+host, func() bool {
		shown = visitors[0].certificate(host)
		for _, v := range visitors[1:] {
			if !v.certificate(host).Equal(shown) {
				return false
			}
		}
		return shown != nil && !shown.Equal(old)
	})
	return shown
}

func TestACertificateIsObtainedOnceAndRenewedByTheNextLeader(t *testing.T) {
	t.Parallel()
	authority := startPebble(t, 36, 1)
	c := rig.Empty(t)
	c.Env = authority.env
	c.Add()
	b, d := addIngress(t, c).trusting(authority.root), addIngress(t, c).trusting(authority.root)
	c.AwaitVoters(3)
	authority.target.Store(b.host)
	c.Run("cluster", "set", "acme_directory="+authority.directory, "acme_email=ops@shop.test").Exits(0)
	if said := c.Submit(shop("shop", 1).file(t)).Exits(0).Stderr; strings.Contains(said, "own authority") {
		t.Errorf("with a directory, run says: %s", said)
	}

	first := awaitCertificate(t, "shop.test", nil, b, d)
	d.await("https://shop.test/", "shop")
	d.certificate("stranger.test") // No order comes of this.
	// A second order is right only once the renewal is due.
	if placed := authority.orders.Load(); placed != 1 && time.Until(first.NotAfter) > first.NotAfter.Sub(first.NotBefore)/3 {
		t.Errorf("%d orders have been placed for one host", placed)
	}
	c.Run("ingress", "list").Exits(0, "from Pebble Intermediate CA")

	// Whichever node leads, the authority now calls one that has not answered before.
	leader := c.Leader()
	leader.Agent.Kill()
	leader.Start()
	authority.target.Store(d.host)
	close(authority.release)
	awaitCertificate(t, "shop.test", first, b, d)
	b.overHTTP1().want("https://shop.test/", http.StatusOK)
}

func TestACertificateThatCannotBeHadIsAProblemWithTheReason(t *testing.T) {
	t.Parallel()
	authority := startPebble(t, 3600, 100)
	c := rig.Empty(t)
	c.Env = authority.env
	v := addIngress(t, c)
	c.Run("cluster", "set", "acme_directory=http://acme.test/dir").Exits(2, "acme_directory")
	c.Run("cluster", "set", "acme_directory="+authority.directory).Exits(0)
	c.Submit(shop("shop", 1).file(t)).Exits(0)

	expect.Eventually(t, "the failure", func() bool { return routesOf(c)[0].Certificate.RetryAt != nil })
	expect.Eventually(t, "the problem", func() bool { return c.Run("problems").Code == 1 })
	c.Run("problems").Exits(1, "shop needs a certificate for shop.test", "the authority says", authority.target.Load().(string))
	v.await("https://shop.test/", "shop") // The cluster's own authority stands in.

	authority.target.Store(v.host)
	c.Run("cluster", "set", "acme_directory="+authority.directory).Exits(0)
	public := v.trusting(authority.root)
	issued := awaitCertificate(t, "shop.test", nil, public)
	expect.Eventually(t, "the problem's end", func() bool { return c.Run("problems").Code == 0 })

	// A variable that is named by mistake does not displace it, and counts for nothing once its job is stopped.
	c.Submit(site{job: job{name: "api"}, routes: []string{hosts("shop.test") + "path = \"/api\"\ntls = \"nomad/jobs/api/tls\""}}.file(t)).Exits(0)
	expect.Eventually(t, "the variable's problem", func() bool { return c.Run("problems").Code == 1 })
	public.overHTTP1().await("https://shop.test/api", "api")
	c.Run("stop", "api").Exits(0)
	expect.Eventually(t, "that problem's end", func() bool { return c.Run("problems").Code == 0 })

	// Its key is stored in no readable form, and lasts through new keys and a restore with no further order.
	orders := authority.orders.Load()
	c.Run("cluster", "rotate-keys").Exits(0)
	restore := backUp(t, c)
	v.node.Crash()
	for _, path := range []string{"ingress/table", "etcd/member/snap/db"} {
		stored, err := os.ReadFile(filepath.Join(v.node.Dir, path))
		expect.NoError(t, err)
		if strings.Contains(string(stored), "PRIVATE KEY") {
			t.Errorf("%s has a key", path)
		}
	}
	restored := c.Next(v.node.Flags...)
	restored.Run(append(restore, "--name", restored.Name)...).Exits(0)
	restored.Start()
	if again := awaitCertificate(t, "shop.test", nil, public); !again.Equal(issued) || authority.orders.Load() != orders {
		t.Error("another certificate has been ordered")
	}
}

func TestEitherPortAloneCanAnswerAChallenge(t *testing.T) {
	t.Parallel()
	authority := startPebble(t, 3600, 100)
	flags := ingressFlags(authority.target.Load().(string))
	for _, port := range [][]string{flags[:2], flags[2:]} {
		c := rig.Empty(t)
		c.Env = authority.env
		n := c.Add(port...)
		c.Run("cluster", "set", "acme_directory="+authority.directory).Exits(0)
		c.Submit(shop("shop", 1).file(t)).Exits(0)
		expect.Eventually(t, "a certificate through "+port[0], func() bool { return routesOf(c)[0].Certificate.Source == pb.CertificateStatus_acme })
		n.Crash()
	}
}

func TestACertificateCanComeFromAVariable(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	v := addIngress(t, c)
	c.Submit(site{job: job{name: "shop"}, routes: []string{hosts("*.example.com") + `tls = "nomad/jobs/shop/tls"`}}.file(t)).
		Exits(0, "can read no such variable yet")
	expect.Eventually(t, "the problem", func() bool { return c.Run("problems").Code == 1 })

	// The test servers of Go's library have a certificate for that wildcard.
	server := httptest.NewTLSServer(nil)
	server.Close()
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	expect.NoError(t, err)
	certificate := pemOf("CERTIFICATE", server.Certificate().Raw)
	asSaved := "\ufeff" + strings.ReplaceAll(certificate, "\n", "\r\n")
	c.Run("var", "put", "nomad/jobs/shop/tls", "cert=@"+rig.File(t, "cert", asSaved), "key=@"+rig.File(t, "key", pemOf("PRIVATE KEY", key))).Exits(0)
	v.trusting(certificate).await("https://shop.example.com/", "shop")
	expect.Eventually(t, "the problem's end", func() bool { return c.Run("problems").Code == 0 })

	// A mistake leaves the last one that was good.
	c.Run("var", "put", "nomad/jobs/shop/tls", "cert=oops", "key=oops").Exits(0)
	expect.Eventually(t, "the problem", func() bool { return c.Run("problems").Code == 1 })
	c.Run("problems").Exits(1, "needs a certificate and its key")
	v.trusting(certificate).want("https://shop.example.com/", http.StatusOK)
}

// Only the addresses differ from the README, and the authority is Pebble.
func TestTheREADMELeadsFromThreeHostsToAnHTTPSSite(t *testing.T) {
	t.Parallel()
	expect.SkipUnless(t, os.Geteuid() == 0, "root")
	requireProgram(t, "python3")
	const readme = "../../../README.md"
	authority := startPebble(t, 3600, 100)
	c := rig.Empty(t)
	c.Env = authority.env
	file := rig.File(t, "shop.hcl", codeBlocks(t, readme, "hcl")[0])

	var visitors []*visitor
	var printed string
	for line := range strings.Lines(codeBlocks(t, readme, "sh")[1]) {
		command, comment, _ := strings.Cut(line, "#")
		for range 1 + strings.Count(comment, "the other two") {
			host := rig.NewHost()
			args := strings.Fields(strings.NewReplacer(
				"--listen 0.0.0.0:7460", "", ":80", fmt.Sprint(host, ":", httpPort), ":443", fmt.Sprint(host, ":", httpsPort),
				"TOKEN", printed, "letsencrypt", authority.directory, "shop.hcl", file,
			).Replace(command))[1:]
			if args[0] == "agent" {
				visitors = append(visitors, visitor{t: t, node: c.Add(args[1:]...), host: host}.trusting(authority.root))
				authority.target.Store(host)
			} else {
				printed = c.Run(args...).Exits(0).Stdout
			}
		}
	}

	expect.Contains(t, printed, "served at https://shop.example.com")
	if len(visitors) != 3 {
		t.Fatalf("the example has started %d hosts", len(visitors))
	}
	awaitCertificate(t, "shop.example.com", nil, visitors...)
	for _, v := range visitors {
		v.awaitStatus("https://shop.example.com/", http.StatusOK)
	}
}
