package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// curl runs curl on a node's network.
func curl(t *testing.T, n *rig.Node, args ...string) rig.Result {
	t.Helper()
	cmd := exec.Command(requireProgram(t, "curl"), append([]string{"--disable", "--silent", "--show-error"}, args...)...)
	cmd.Env = []string{}
	return n.Beside(cmd).Wait()
}

// curlUntrustedCert is curl's exit code for a certificate that it cannot verify.
const curlUntrustedCert = 60

func TestHTTPBeyondLoopbackIsTLSThatTheCAVouchesFor(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1, "--http", "0.0.0.0:7480")
	member := w.Nodes[0]
	worker := w.NewNode("--http", "0.0.0.0:7480")
	worker.Flags = append(worker.Flags, "--join", w.Token("--role", "worker"))
	worker.Start()
	w.AwaitConnected(worker)
	ca := rig.File(t, "ca.pem", w.Run("cluster", "ca").Exits(0).Stdout)
	url := "https://" + member.Host + ":7480"

	w.Run("node", "list", "--json").Exits(0, url)
	curl(t, worker, "--cacert", ca, url+"/healthz").Exits(0, "ok")
	curl(t, worker, url+"/healthz").Exits(curlUntrustedCert)
	curl(t, worker, "http://"+member.Host+":7480/healthz").Exits(0, "HTTPS")
	toWorker := "::" + worker.Host + ":"
	curl(t, member, "--cacert", ca, "--connect-to", toWorker, "https://worker.muster:7480/healthz").Exits(0, "ok")
	curl(t, member, "--cacert", ca, "--connect-to", toWorker, "https://member.muster:7480/healthz").Exits(curlUntrustedCert)

	// A client that was given the CA outlasts it.
	w.Run("cluster", "rotate-keys").Exits(0)
	awaitKeys(t, 1, member, worker)
	for _, file := range []string{ca, rig.File(t, "ca.pem", w.Run("cluster", "ca").Exits(0).Stdout)} {
		expect.Eventually(t, "both to be trusted", func() bool {
			return curl(t, worker, "--cacert", file, url+"/healthz").Code == 0 &&
				curl(t, member, "--cacert", file, "--connect-to", toWorker, "https://worker.muster:7480/healthz").Code == 0
		})
	}
}

func TestACustomHTTPCertificateIsReplacedWithoutARestart(t *testing.T) {
	t.Parallel()
	host := rig.NewHost()
	dir := rig.TempDir(t)
	cert, key := dir+"/cert.pem", dir+"/key.pem"
	issue := func() {
		private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		expect.NoError(t, err)
		template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.ParseIP(host)}}
		template.Subject.CommonName = "own"
		der, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
		expect.NoError(t, err)
		secret, err := x509.MarshalPKCS8PrivateKey(private)
		expect.NoError(t, errors.Join(err,
			os.WriteFile(cert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600),
			os.WriteFile(key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: secret}), 0o600)))
	}
	n := rig.NewNode(t, "a", "--http", host+":7480", "--http-cert", cert, "--http-key", key)
	n.Launch().Wait().Exits(1, "--http-cert", "no such file")
	issue()
	n.Start()
	curl(t, n, "--cacert", cert, "https://"+host+":7480/healthz").Exits(0, "ok")
	issue()
	expect.Eventually(t, "the new certificate", func() bool {
		return curl(t, n, "--cacert", cert, "https://"+host+":7480/healthz").Code == 0
	})

	rig.NewNode(t, "b", "--http", host+":7480").Launch().Wait().Exits(1, "already in use", "--http")
	rig.NewNode(t, "b", "--http", "7480").Launch().Wait().Exits(2, "HOST:PORT")
}
