package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"path/filepath"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/enroll"
	"muster/cluster/internal/httpserver"
	"muster/cluster/internal/identity"
	"muster/cluster/internal/transport"
	"muster/internal/auth/pki"
	"muster/internal/base/datadir"
	"muster/internal/base/diskroom"
	"muster/nodeagent"
)

// ErrNoCluster is how a node ends that must join, and has no token.
var ErrNoCluster = enroll.ErrNoCluster

// reserveSize is the disk that a node holds back, for the files that it must make when its tasks have filled the rest.
const reserveSize = 16 << 20

// Run runs a node until ctx ends or the node fails. Its tasks go on after that.
func Run(ctx context.Context, config Config) error {
	nodeagent.ResetProcess()
	dataDir, err := filepath.Abs(config.DataDir)
	if err != nil {
		return err
	}
	config.DataDir = dataDir
	unlock, err := datadir.Lock(dataDir)
	if err != nil {
		return err
	}
	defer unlock()

	// The ports are opened before the identity is made, so that a busy port leaves nothing behind.
	ports, err := openPorts(config)
	if err != nil {
		return err
	}
	defer ports.close()

	reserve := diskroom.OpenReserve(filepath.Join(dataDir, "reserve"))
	id, nodeTLS, err := establishIdentity(ctx, config, ports.addresses.Advertised)
	if errors.Is(err, identity.ErrErased) {
		return leave(dataDir)
	}
	if err != nil {
		return ignoreIfStopped(ctx, err)
	}

	reserve.SetSize(reserveSize)

	var socket net.Listener
	var releaseSocket func()
	err = reserve.Retry(func() (err error) {
		socket, releaseSocket, err = transport.ListenSocket(dataDir)
		return err
	})
	if err != nil {
		return err
	}
	defer releaseSocket()

	config.Log.Info("node started", "name", id.Name(), "address", ports.addresses.Advertised, "data_dir", dataDir)
	n := &node{config: config, identity: id, tls: nodeTLS, ports: ports, socket: socket, reserve: reserve}
	err = n.serve(ctx)
	if errors.Is(err, authz.ErrRemoved) {
		return leave(dataDir)
	}
	return ignoreIfStopped(ctx, err)
}

// leave ends the tasks of a node that has been removed, and erases what it knows of the cluster. It returns ErrRemoved.
func leave(dataDir string) error {
	return errors.Join(authz.ErrRemoved, identity.Erase(dataDir), nodeagent.Dismiss(dataDir))
}

// ports are a node's open TCP ports. etcd opens its own.
type ports struct {
	addresses transport.Addresses
	rpc       net.Listener
	http      *httpserver.Port // nil without --http
}

func openPorts(config Config) (ports, error) {
	rpc, addresses, err := transport.Listen(config.Listen, config.Advertise)
	if err != nil {
		return ports{}, err
	}
	opened := ports{addresses: addresses, rpc: rpc}
	if config.HTTP.Listen == "" {
		return opened, nil
	}

	opened.http, err = httpserver.Listen(httpserver.Config{
		Listen:   config.HTTP.Listen,
		CertFile: config.HTTP.CertFile,
		KeyFile:  config.HTTP.KeyFile,
		NodeHost: addresses.PeerURL.Hostname(),
		Log:      config.Log,
	})
	if err != nil {
		opened.close()
		return ports{}, err
	}
	return opened, nil
}

func (p ports) close() {
	if p.http != nil {
		p.http.Close()
	}
	p.rpc.Close()
}

// establishIdentity resumes from the data directory, or joins a cluster, or founds one.
func establishIdentity(ctx context.Context, config Config, address string) (*identity.Identity, *tls.Config, error) {
	id, err := identity.Load(config.DataDir, config.Name, config.Log)
	if err != nil {
		return nil, nil, err
	}
	err = enroll.Establish(ctx, id, enroll.Options{
		Token:        config.Join,
		MustJoin:     config.MustJoin,
		Address:      address,
		CertLifetime: config.CertLifetime,
		Log:          config.Log,
	})
	if err != nil {
		return nil, nil, err
	}

	nodeTLS, err := pki.NodeTLS(id.Key(), id.Credentials)
	if err != nil {
		return nil, nil, id.DamageError(err)
	}
	return id, nodeTLS, nil
}

// ignoreIfStopped drops the error of a node that was asked to stop.
func ignoreIfStopped(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil
	}
	return err
}
