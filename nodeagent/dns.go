package nodeagent

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"muster/internal/base/loop"
	"muster/internal/base/unixsock"
	"muster/nodeagent/internal/helper"
	"muster/nodeagent/internal/hostport"
	"muster/nodeagent/internal/nameserver"
	"muster/nodeagent/internal/watch"
)

// This file serves --dns. Containers on their engine's own network ask a helper process, which outlives the agent.

const (
	dnsHelperCommand = "dns-helper"
	// dnsPort is the only one that a resolver can be pointed at.
	dnsPort = 53
	// dnsHelperPause is the least time between two starts of the helper for one that has ended.
	dnsHelperPause = time.Second
)

// dnsHelperOf returns a node's helper. Its lock file holds the address that it serves at.
func dnsHelperOf(dataDir string) helper.Process {
	return helper.Process(filepath.Join(dataDir, "dns.lock"))
}

func dnsSocketOf(dataDir string) string { return filepath.Join(dataDir, "dns.sock") }

// runDNSHelper takes the data directory, and the address to serve at.
func runDNSHelper(args []string) error {
	dataDir := args[0]
	gateway, _ := netip.ParseAddr(args[len(args)-1]) // It cannot be listened on if it is none.
	return dnsHelperOf(dataDir).Run(func() (serve func() error, err error) {
		relay := &nameserver.Relay{Socket: dnsSocketOf(dataDir)}
		server := nameserver.New(nameserver.Config{Upstreams: nameserver.HostUpstreams, Local: relay.Answer})
		return func() error { select {} }, server.Listen(netip.AddrPortFrom(gateway, dnsPort).String())
	})
}

func stopDNSHelper(dataDir string) {
	dnsHelperOf(dataDir).Stop()
	_ = os.Remove(string(dnsHelperOf(dataDir))) // It may never have run.
}

// dnsServer answers DNS queries for the cluster's services.
type dnsServer struct {
	server  *nameserver.Server
	dataDir string
	log     *slog.Logger

	helperStarted chan struct{}
	stop          func()
	workers       sync.WaitGroup

	mu     sync.Mutex // guards the starting of the helper, and warned
	warned bool
}

// startDNS returns nil if address is empty. The server follows each service from the
// first query for it, so that it can go on answering with no leader.
func startDNS(address, dataDir string, watcher *watch.Client, log *slog.Logger) (*dnsServer, error) {
	if address == "" {
		return nil, nil
	}

	server := nameserver.New(nameserver.Config{Upstreams: nameserver.HostUpstreams, Service: watcher.ServiceLookUp()})
	err := server.Listen(address)
	if errors.Is(err, unix.EADDRINUSE) && dnsHelperOf(dataDir).Runs() {
		stopDNSHelper(dataDir) // The agent may have been told to take its place.
		err = server.Listen(address)
	}
	if err != nil {
		return nil, err
	}
	relayed, err := unixsock.Listen(dnsSocketOf(dataDir))
	if err != nil {
		server.Close()
		return nil, err
	}

	ctx, stop := context.WithCancel(context.Background())
	d := &dnsServer{server: server, dataDir: dataDir, log: log, helperStarted: make(chan struct{}, 1), stop: stop}
	answer := func(ctx context.Context, query *dns.Msg, _ netip.Addr) *dns.Msg { return server.Answer(ctx, query) }
	d.workers.Go(func() { nameserver.ServeRelayed(ctx, relayed, answer) })
	d.workers.Go(func() { d.keepHelper(ctx) })
	return d, nil
}

func (d *dnsServer) close() {
	if d != nil {
		d.stop()
		d.workers.Wait()
		d.server.Close()
	}
}

// keepHelper starts another helper when one ends, until ctx does.
func (d *dnsServer) keepHelper(ctx context.Context) {
	for process := dnsHelperOf(d.dataDir); ctx.Err() == nil; {
		if !process.Runs() {
			select {
			case <-d.helperStarted:
			case <-ctx.Done():
			}
			continue
		}
		process.Wait(ctx)
		if ctx.Err() == nil {
			d.serveAtGateway(d.helperAddress())
			loop.Sleep(ctx, dnsHelperPause)
		}
	}
}

func (d *dnsServer) helperAddress() netip.Addr {
	text, _ := os.ReadFile(string(dnsHelperOf(d.dataDir)))
	address, _ := netip.ParseAddr(string(text))
	return address
}

// serveAtGateway also answers at the address where containers reach the host. It returns the servers that they
// should use. They get no second one: musl asks all at once, and would take its word that a service does not exist.
func (d *dnsServer) serveAtGateway(gateway netip.Addr) []netip.Addr {
	d.mu.Lock()
	defer d.mu.Unlock()

	err := d.startHelperLocked(gateway)
	if err != nil && !d.warned {
		d.log.Warn("containers cannot ask this node's DNS", "error", err)
	}
	d.warned = err != nil

	// Whoever has the port is there for containers too, as another node on the same engine is.
	if err != nil && (!gateway.IsValid() || !hostport.Servers().Has(netip.AddrPortFrom(gateway, dnsPort))) {
		return nil
	}
	return []netip.Addr{gateway}
}

func (d *dnsServer) startHelperLocked(gateway netip.Addr) error {
	if !gateway.IsValid() {
		return errors.New("the engine has no default network")
	}
	process := dnsHelperOf(d.dataDir)
	if d.server.ListensAt(netip.AddrPortFrom(gateway, dnsPort)) || (process.Runs() && d.helperAddress() == gateway) {
		return nil
	}
	process.Stop()
	if hostport.Servers().Has(netip.AddrPortFrom(gateway, dnsPort)) {
		return errors.New("another program holds port 53 at " + gateway.String())
	}
	if err := os.WriteFile(string(process), []byte(gateway.String()), 0o600); err != nil {
		return err
	}
	defer loop.Notify(d.helperStarted)
	return process.Start(dnsHelperCommand, d.dataDir, gateway.String())
}
