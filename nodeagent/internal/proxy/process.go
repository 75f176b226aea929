package proxy

import (
	"context"
	"errors"
	"io"
	"log"
	"math"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"

	"muster/internal/base/loop"
	"muster/internal/base/unixsock"
	"muster/nodeagent/internal/network"
	"muster/pb"
)

// This file is the life of the proxy's process.

const (
	// inheritsArgument tells a successor that it has been given the listening sockets.
	inheritsArgument = "inherits"
	// maxRetirement is how long a proxy that has been replaced serves its last connections.
	maxRetirement = 24 * time.Hour

	redialPause    = 20 * time.Millisecond
	maxRedialPause = 250 * time.Millisecond
	reportInterval = 2 * time.Second
	maxMessageSize = 64 << 20
)

// anySize takes an update however large. It has a bounded count of backends, but each has all of its hosts.
var anySize = grpc.MaxCallRecvMsgSize(math.MaxInt32)

// process is a running proxy.
type process struct {
	layout    layout
	setup     setup
	setupText string
	table     *table
	handler   *handler
	listeners []*listener
	server    *http.Server
	// retired is closed once a successor serves.
	retired    chan struct{}
	succession sync.Mutex // is held while one is started
}

// Run is the proxy. args are the data directory, and for a successor inheritsArgument.
func Run(args []string) error {
	p := &process{layout: layoutIn(args[0]), retired: make(chan struct{})}
	inherits := len(args) > 1 && args[1] == inheritsArgument
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()

	return p.layout.process().Run(func() (serve func() error, err error) {
		if err := p.setUp(inherits); err != nil {
			return nil, err
		}
		go p.followAgent()
		go paceHeap()
		if inherits { // The old one serves until this one can.
			<-p.table.isWhole
		}
		return func() error { return p.serve(ctx) }, nil
	})
}

func (p *process) setUp(inherits bool) (err error) {
	var text []byte
	if p.setup, text, err = p.layout.readSetup(); err != nil {
		return err
	}
	p.setupText = string(text)
	p.table = newTable(p.setup)
	if p.handler, err = newHandler(p.setup, p.table, network.RouterOf(p.layout.dataDir())); err != nil {
		return err
	}
	tlsConfig, err := newTLSConfig(p.table)
	if err != nil {
		return err
	}
	p.server = &http.Server{
		Handler:           p.handler,
		TLSConfig:         tlsConfig,
		Protocols:         new(http.Protocols),
		HTTP2:             &http.HTTP2Config{MaxConcurrentStreams: maxStreams},
		ReadHeaderTimeout: headerTimeout,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          log.New(io.Discard, "", 0),
	}
	p.server.Protocols.SetHTTP1(true)
	p.server.Protocols.SetHTTP2(true)
	p.server.Protocols.SetUnencryptedHTTP2(true)
	p.listeners, err = listen(p.setup.Settings, inherits)
	return err
}

// serve returns when the proxy is told to end, or has retired.
func (p *process) serve(ctx context.Context) error {
	defer p.handler.close()
	// Until there is a table, clients wait in the kernel's queue. They are not told that their site does not exist.
	select {
	case <-p.table.isWhole:
	case <-ctx.Done():
		return nil
	}
	failed := make(chan error, len(p.listeners))
	for _, l := range p.listeners {
		go func() {
			if l.hasTLS {
				failed <- p.server.ServeTLS(l, "", "")
			} else {
				failed <- p.server.Serve(l)
			}
		}()
	}

	select {
	case err := <-failed:
		return err
	case <-p.retired:
		p.retire(ctx, failed)
	case <-ctx.Done():
	}
	ctx, cancel := context.WithTimeout(context.Background(), stopGrace)
	defer cancel()
	return p.server.Shutdown(ctx)
}

// retire takes no more connections, and waits for the end of those that there are. None is cut: each is closed after its next answer.
func (p *process) retire(ctx context.Context, ended <-chan error) {
	p.handler.closesConnections.Store(true)
	for _, l := range p.listeners {
		l.Close()
	}
	for range p.listeners {
		<-ended
	}
	ctx, cancel := context.WithTimeout(ctx, maxRetirement)
	defer cancel()
	for _, l := range p.listeners {
		l.awaitIdle(ctx)
	}
	loop.Sleep(ctx, reportInterval) // Its last traffic is reported meanwhile.
}

func (p *process) isRetired() bool {
	select {
	case <-p.retired:
		return true
	default:
		return false
	}
}

// startSuccessor has a program serve in this one's place. If that fails, this one goes on.
func (p *process) startSuccessor(program string) {
	p.succession.Lock()
	defer p.succession.Unlock()
	if p.isRetired() {
		return
	}
	var files []*os.File
	for _, l := range p.listeners {
		file, err := l.file()
		if err != nil {
			return
		}
		defer file.Close()
		files = append(files, file)
	}
	if p.layout.process().StartProgram(program, files, HelperCommand, p.layout.dataDir(), inheritsArgument) == nil {
		close(p.retired)
	}
}

// followAgent keeps a stream to the agent open, for the life of the process.
func (p *process) followAgent() {
	for pause := redialPause; ; pause = min(2*pause, maxRedialPause) {
		if reached := p.streamFromAgent(); reached {
			pause = redialPause
		}
		time.Sleep(pause)
	}
}

func (p *process) streamFromAgent() (reached bool) {
	conn, err := unixsock.NewClient(p.layout.socket())
	if err != nil {
		return false
	}
	defer conn.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	stream, err := pb.NewIngressFeedClient(conn).Follow(ctx, anySize)
	if err != nil {
		return false
	}

	passed := make(chan uint64)
	go func() {
		defer cancel()
		_ = p.sendReports(ctx, stream, passed) // The next stream begins anew.
	}()
	for {
		update, err := stream.Recv()
		if err != nil {
			return true
		}
		p.table.apply(update)
		for _, barrier := range update.Barriers {
			go func() {
				if p.table.awaitDrained(ctx, barrier.Backends, barrier.Timeout.AsDuration()) {
					send(ctx, passed, barrier.Id)
				}
			}()
		}
		if update.Successor != "" {
			go p.startSuccessor(update.Successor)
		}
	}
}

func (p *process) sendReports(ctx context.Context, stream pb.IngressFeed_FollowClient, passed <-chan uint64) error {
	hello := func() *pb.ProxyHello {
		return &pb.ProxyHello{Build: buildID(), Setup: p.setupText, Retiring: p.isRetired()}
	}
	ticker, retired := time.NewTicker(reportInterval), p.retired
	defer ticker.Stop()
	err := stream.Send(&pb.IngressReport{Hello: hello()})
	for err == nil {
		select {
		case id := <-passed:
			err = stream.Send(&pb.IngressReport{Passed: []uint64{id}})
		case <-retired:
			retired = nil
			err = stream.Send(&pb.IngressReport{Hello: hello()})
		case <-ticker.C:
			for some := range slices.Chunk(p.table.takeTraffic(), maxRoutesInReport) {
				err = errors.Join(err, stream.Send(&pb.IngressReport{Traffic: some}))
			}
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

// maxRoutesInReport keeps one within what the leader takes in a message.
const maxRoutesInReport = 1000
