package identity

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"time"

	"muster/internal/auth/pki"
	"muster/internal/base/diskroom"
	"muster/internal/base/privatefile"
)

const peerDir = "peer"

// PeerFiles are the PEM files with which a member's etcd talks to its peers. etcd
// reads the certificate at each handshake, so a new one needs no restart. It reads the CA only as it starts.
type PeerFiles struct {
	identity *Identity
	dir      string
	host     string
	lifetime time.Duration

	mu          sync.Mutex // held while the files are written, and guards certificate
	certificate []byte
}

// NewPeerFiles returns the files for an etcd that is reached at host. It writes nothing yet.
func NewPeerFiles(id *Identity, host string, lifetime time.Duration) *PeerFiles {
	return &PeerFiles{identity: id, dir: filepath.Join(filepath.Dir(id.path), peerDir), host: host, lifetime: lifetime}
}

// CertFile returns the path of the certificate.
func (p *PeerFiles) CertFile() string { return filepath.Join(p.dir, "cert.pem") }

// KeyFile returns the path of the private key.
func (p *PeerFiles) KeyFile() string { return filepath.Join(p.dir, "key.pem") }

// CAFile returns the path of the CA for peers.
func (p *PeerFiles) CAFile() string { return filepath.Join(p.dir, "ca.pem") }

// Certificate returns the certificate that Issue last wrote, or nil if it has written none.
func (p *PeerFiles) Certificate() []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.certificate
}

// Issue signs a new certificate, and writes all three files.
func (p *PeerFiles) Issue() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	credentials := p.identity.Credentials()
	certificate, err := pki.IssuePeer(credentials, p.identity.Subject(), p.host, p.lifetime)
	if err != nil {
		return p.identity.DamageError(err)
	}
	ca, err := pki.PeerAuthority(credentials)
	if err != nil {
		return p.identity.DamageError(err)
	}
	chain := [][]byte{certificate}
	if credentials.Rotating() {
		chain = append(chain, credentials.PeerLink) // for the peers that have yet to restart
	}

	if err := os.MkdirAll(p.dir, 0o700); err != nil {
		return err
	}
	err = errors.Join(
		writePEM(p.CertFile(), "CERTIFICATE", chain...),
		writePEM(p.KeyFile(), "PRIVATE KEY", p.identity.Key()),
		writePEM(p.CAFile(), "CERTIFICATE", ca),
	)
	if diskroom.IsNoRoom(err) && p.certificate == nil {
		certificate, err = p.lastCertificate(err)
	}
	if err != nil {
		return err
	}
	p.certificate = certificate
	return nil
}

// lastCertificate is for a start on a disk that takes no write at all. It returns the certificate
// that is in its file if the three files still serve, and otherwise the error of the write.
func (p *PeerFiles) lastCertificate(writeErr error) ([]byte, error) {
	pair, err := tls.LoadX509KeyPair(p.CertFile(), p.KeyFile())
	if err != nil {
		return nil, writeErr
	}
	ca, err := os.ReadFile(p.CAFile())
	if err != nil {
		return nil, writeErr
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	if _, err := pair.Leaf.Verify(x509.VerifyOptions{DNSName: p.host, Roots: roots}); err != nil {
		return nil, writeErr
	}
	return pair.Leaf.Raw, nil
}

// writePEM need not be durable, because each start of etcd writes the files again.
func writePEM(path, blockType string, blocks ...[]byte) error {
	var content []byte
	for _, der := range blocks {
		content = append(content, pem.EncodeToMemory(&pem.Block{Type: blockType, Bytes: der})...)
	}
	err := privatefile.Replace(path, content)
	if diskroom.IsNoRoom(err) {
		return diskroom.Overwrite(path, content) // A handshake that reads half of it is tried again.
	}
	return err
}
