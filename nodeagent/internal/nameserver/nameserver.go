// Package nameserver is a node's DNS server. It answers for the services under
// .muster and .consul, and forwards other names to the host's own servers.
package nameserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"

	"muster/pb"
)

const (
	// queryTimeout bounds the wait for the leader or an upstream server. It is shorter than a resolver's own timeout.
	queryTimeout = 2 * time.Second
	// maxInFlight bounds the queries that are being answered at once. Those for the cluster's
	// names and those that are forwarded each have this many, so neither kind can starve the other.
	maxInFlight = 1024
)

// Config is what a server needs.
type Config struct {
	// Service returns the instances of a service, and the namespaces that use its name. The name is in lower case.
	Service func(ctx context.Context, name string) (*pb.Answer, error)
	// Upstreams returns the servers to which a client's queries for other names are forwarded.
	Upstreams func(client netip.Addr) []netip.AddrPort
	// TrustsEveryone says that no stranger can reach the server, so that it forwards for a client with any address.
	TrustsEveryone bool
	// Local, if set, is asked before all else. It returns nil for a query that it leaves to the server.
	Local func(query *dns.Msg, client netip.Addr) *dns.Msg
}

// Server answers on any number of addresses.
type Server struct {
	Config
	clusterSlots chan struct{} // a semaphore for queries in the cluster's zones
	forwardSlots chan struct{} // a semaphore for all others
	serving      sync.WaitGroup

	mu        sync.Mutex // guards the fields below
	addresses []netip.AddrPort
	servers   []*dns.Server
}

// New returns a server that listens nowhere yet.
func New(config Config) *Server {
	return &Server{
		Config:       config,
		clusterSlots: make(chan struct{}, maxInFlight),
		forwardSlots: make(chan struct{}, maxInFlight),
	}
}

// Listen serves at HOST:PORT, over UDP and TCP, until Close.
func (s *Server) Listen(address string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	udp, err := net.ListenPacket("udp", address)
	if err != nil {
		return fmt.Errorf("cannot serve DNS: %w", err)
	}
	tcp, err := net.Listen("tcp", udp.LocalAddr().String())
	if err != nil {
		return errors.Join(fmt.Errorf("cannot serve DNS: %w", err), udp.Close())
	}

	s.addresses = append(s.addresses, addressOf(udp.LocalAddr()))
	s.startLocked(&dns.Server{PacketConn: udp, UDPSize: dns.DefaultMsgSize})
	s.startLocked(&dns.Server{Listener: netutil.LimitListener(tcp, maxInFlight)})
	return nil
}

// startLocked returns once the server has started or failed, because one that has yet to start cannot be shut down.
func (s *Server) startLocked(server *dns.Server) {
	started := make(chan struct{})
	notifyStarted := sync.OnceFunc(func() { close(started) })
	server.Handler = dns.HandlerFunc(s.serve)
	server.NotifyStartedFunc = notifyStarted
	s.serving.Go(func() {
		defer notifyStarted()
		_ = server.ActivateAndServe() // Close ends it.
	})
	<-started
	s.servers = append(s.servers, server)
}

// ListensAt reports whether a query to that address would come to this server.
func (s *Server) ListensAt(address netip.AddrPort) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.addresses, func(own netip.AddrPort) bool {
		if own == address {
			return true
		}
		return own.Port() == address.Port() && own.Addr().IsUnspecified() && isHostAddress(address.Addr())
	})
}

// Close stops listening, and returns when the last query has been answered.
func (s *Server) Close() {
	s.mu.Lock()
	servers := s.servers
	s.mu.Unlock()
	for _, server := range servers {
		_ = server.Shutdown() // This fails only for a server that has stopped already.
	}
	s.serving.Wait()
}

func addressOf(a net.Addr) netip.AddrPort {
	address, _ := netip.ParseAddrPort(a.String())
	return address
}

// serve answers one query.
func (s *Server) serve(w dns.ResponseWriter, query *dns.Msg) {
	if len(query.Question) != 1 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), queryTimeout)
	defer cancel()
	network := w.RemoteAddr().Network()
	client := addressOf(w.RemoteAddr()).Addr()
	// A server that forwards anyone's queries can be used to flood others.
	mayForward := s.TrustsEveryone || isNearby(client)
	labels, zone := splitZone(query.Question[0].Name)
	slots := s.clusterSlots
	if zone == "" {
		slots = s.forwardSlots
	}

	reply := new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
	select {
	case slots <- struct{}{}:
		defer func() { <-slots }()
		switch local := s.askLocal(query, client); {
		case local != nil:
			reply = local
		case zone != "":
			s.answer(ctx, reply, labels, zone)
		case mayForward:
			reply = cmp.Or(s.forward(network, query, s.Upstreams(client)), reply)
		default:
			reply.Rcode = dns.RcodeRefused
		}
	default: // With too many queries in flight, the reply stays a failure.
	}

	reply.RecursionAvailable = mayForward
	fitReply(reply, query, network)
	_ = w.WriteMsg(reply) // If this fails, the client asks again.
}

func (s *Server) askLocal(query *dns.Msg, client netip.Addr) *dns.Msg {
	if s.Local == nil {
		return nil
	}
	return s.Local(query, client)
}

// Answer returns the reply to a query for a name in the cluster's zones.
func (s *Server) Answer(ctx context.Context, query *dns.Msg) *dns.Msg {
	reply := new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
	labels, zone := splitZone(query.Question[0].Name)
	s.answer(ctx, reply, labels, zone)
	return reply
}

// fitReply cuts a reply down to the size that the client can receive.
func fitReply(reply, query *dns.Msg, network string) {
	size := dns.MinMsgSize
	if options := query.IsEdns0(); options != nil {
		size = min(int(options.UDPSize()), dns.DefaultMsgSize)
		if reply.IsEdns0() == nil {
			reply.SetEdns0(dns.DefaultMsgSize, false)
		}
	}
	if network == "tcp" {
		size = dns.MaxMsgSize
	}
	reply.Truncate(size)
}

// forward returns the first useful reply of the upstreams, or nil if there is none. It never asks this server itself.
func (s *Server) forward(network string, query *dns.Msg, upstreams []netip.AddrPort) *dns.Msg {
	client := dns.Client{Net: network, Timeout: queryTimeout}
	for _, upstream := range upstreams {
		if s.ListensAt(upstream) {
			continue
		}
		reply, _, err := client.Exchange(query, upstream.String())
		if err == nil && reply.Rcode != dns.RcodeServerFailure && reply.Rcode != dns.RcodeRefused {
			return reply
		}
	}
	return nil
}
