package proxy

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"

	"muster/internal/base/loop"
	"muster/internal/base/privatefile"
	"muster/internal/base/unixsock"
	"muster/internal/ingress"
	"muster/pb"
)

const (
	// absenceTimeout is how long a proxy that runs has to call its agent. It tries every redialPause.
	absenceTimeout = time.Second
	// restartPause is the least time between two starts, and successorPause that between two calls for a successor.
	restartPause   = 200 * time.Millisecond
	successorPause = time.Minute
	// maxQueuedReports bounds the traffic that waits for a leader.
	maxQueuedReports = 100
)

// Config is what a Supervisor needs.
type Config struct {
	Settings
	DataDir, Node string
	HasNetwork    bool
	// Secret encrypts the copy of the table that is kept on disk.
	Secret []byte
	Leader func(context.Context) (*grpc.ClientConn, error)
	// OnPrivateAddresses is told of the backends on the private network, whenever those may have changed.
	OnPrivateAddresses func([]netip.Addr)
	Log                *slog.Logger
}

// Supervisor keeps a node's proxy running, and passes the table to it. It implements pb.IngressFeedServer for the proxy.
type Supervisor struct {
	pb.UnimplementedIngressFeedServer
	config    Config
	layout    layout
	setup     string
	hub       *ingress.Hub
	listener  net.Listener
	startedAt time.Time // when Run began
	traffic   chan []*pb.Traffic
	// Each of these wakes one goroutine.
	proxiesChanged, unsaved chan struct{}

	mu          sync.Mutex // guards the fields below, and is held while the hub is given an update
	heardLeader bool
	proxies     map[*connection]struct{}
	lastProxy   int
	// privateAddresses has the time at which each went, or zero while a backend has it.
	privateAddresses map[netip.Addr]time.Time
}

// connection is one proxy's stream.
type connection struct {
	hello  *pb.ProxyHello // guarded by Supervisor.mu
	sendMu sync.Mutex
	stream pb.IngressFeed_FollowServer
}

func (c *connection) send(update *pb.IngressUpdate) error {
	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	return c.stream.Send(update)
}

// Start sees to it that a proxy listens where the settings say. For a node with no ingress it ends any, and returns nil.
func Start(config Config) (*Supervisor, error) {
	if !config.IsOn() {
		return nil, Erase(config.DataDir)
	}
	text, _ := json.Marshal(setup{Settings: config.Settings, Node: config.Node, HasNetwork: config.HasNetwork}) // Its types cannot fail.
	s := &Supervisor{
		config:           config,
		layout:           layoutIn(config.DataDir),
		setup:            string(text),
		hub:              ingress.NewHub(),
		traffic:          make(chan []*pb.Traffic, maxQueuedReports),
		proxiesChanged:   make(chan struct{}, 1),
		unsaved:          make(chan struct{}, 1),
		proxies:          map[*connection]struct{}{},
		privateAddresses: map[netip.Addr]time.Time{},
	}

	old, oldText, _ := s.layout.readSetup() // With none, no proxy is known to listen anywhere.
	if err := config.checkAfter(old.Settings); err != nil {
		return nil, fmt.Errorf("cannot serve the ingress: %w", err)
	}
	if old.HTTP != config.HTTP || old.HTTPS != config.HTTPS {
		Stop(config.DataDir)
	}
	err := os.MkdirAll(string(s.layout), 0o700)
	if err == nil && string(oldText) != s.setup {
		err = privatefile.Replace(s.layout.setupFile(), text)
	}
	if err == nil && !s.layout.process().Runs() {
		err = s.startProxy()
	}
	if err == nil {
		s.listener, err = unixsock.Listen(s.layout.socket())
	}
	if err != nil {
		return nil, fmt.Errorf("cannot serve the ingress: %w", err)
	}
	return s, nil
}

func (s *Supervisor) startProxy() error {
	s.loadTable()
	return s.layout.process().Start(HelperCommand, s.config.DataDir)
}

// Run supervises until ctx ends. The proxy goes on after that.
func (s *Supervisor) Run(ctx context.Context) {
	s.startedAt = time.Now()
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.MaxRecvMsgSize(maxMessageSize))
	pb.RegisterIngressFeedServer(server, s)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer server.Stop()
	workers.Go(func() { _ = server.Serve(s.listener) }) // It ends with Stop.
	workers.Go(func() { s.followLeader(ctx) })
	workers.Go(func() { s.keepTableSaved(ctx) })
	s.keepProxy(ctx)
}

// keepProxy starts a proxy whenever there is none, and has one that is out of date replaced.
func (s *Supervisor) keepProxy(ctx context.Context) {
	var lastFailure string
	var askedAt time.Time
	seenAt := time.Now()
	for ctx.Err() == nil {
		var again <-chan time.Time
		switch current, isOutdated := s.currentProxy(); {
		case current == nil:
			again = time.After(restartPause)
			if s.layout.process().Runs() && time.Since(seenAt) < absenceTimeout {
				break
			}
			seenAt = time.Now()
			if err := s.startProxy(); err != nil && err.Error() != lastFailure {
				lastFailure = err.Error()
				s.config.Log.Error("cannot serve the ingress", "error", err)
			}
		case isOutdated && s.hub.IsWhole():
			again = time.After(successorPause)
			if time.Since(askedAt) >= successorPause {
				askedAt = time.Now()
				s.config.Log.Info("replacing the ingress's proxy")
				_ = current.send(&pb.IngressUpdate{Successor: fmt.Sprintf("/proc/%d/exe", os.Getpid())}) // Otherwise it has gone.
			}
		}

		wasThere := again == nil
		select {
		case <-s.proxiesChanged:
		case <-again:
		case <-ctx.Done():
		}
		if wasThere {
			seenAt = time.Now()
			lastFailure = ""
		}
	}
}

// currentProxy returns a proxy that takes new connections, or nil. One that is up to date goes first.
func (s *Supervisor) currentProxy() (current *connection, isOutdated bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.proxies {
		switch {
		case c.hello.Retiring:
		case c.hello.Build == buildID() && c.hello.Setup == s.setup:
			return c, false
		default:
			current = c
		}
	}
	return current, true
}

// Follow implements pb.IngressFeedServer.
func (s *Supervisor) Follow(stream pb.IngressFeed_FollowServer) error {
	c := &connection{stream: stream}
	s.mu.Lock()
	s.lastProxy++
	name := strconv.Itoa(s.lastProxy)
	s.mu.Unlock()
	defer s.noteHello(c, nil)

	ctx, cancel := context.WithCancel(stream.Context())
	var sender sync.WaitGroup
	defer sender.Wait()
	defer cancel()
	sender.Go(func() { _ = s.hub.Serve(ctx, name, c.send) }) // What ends it ends the receiving too.
	for {
		report, err := stream.Recv()
		if err != nil {
			return err
		}
		if report.Hello != nil {
			s.noteHello(c, report.Hello)
		}
		s.hub.Pass(name, report.Passed)
		if len(report.Traffic) > 0 {
			select {
			case s.traffic <- report.Traffic:
			default:
			}
		}
	}
}

// noteHello takes nil for a proxy that has gone.
func (s *Supervisor) noteHello(c *connection, hello *pb.ProxyHello) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.hello = hello
	s.proxies[c] = struct{}{}
	if hello == nil {
		delete(s.proxies, c)
	}
	loop.Notify(s.proxiesChanged)
}
