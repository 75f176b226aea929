package nameserver

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"

	"muster/internal/base/loop"
	"muster/internal/base/unixsock"
)

// This file lets a helper process answer for the agent, so that tasks resolve names while that is down.

const (
	// RelayTimeout bounds the wait for an agent that restarts, or for a leader. A resolver waits for 5 s.
	RelayTimeout = 4 * time.Second
	// restartGrace is how long after the agent has first been missed a query still waits for it.
	restartGrace = 10 * time.Second
	redialPause  = 20 * time.Millisecond
	// maxRemembered bounds the answers that the helper keeps for a time without an agent.
	maxRemembered = 20_000
)

// Relay is the helper's part. It passes the queries for the cluster's names to the
// agent, and while that is down, gives the answers that it has had before.
type Relay struct {
	// Socket is where the agent calls ServeRelayed.
	Socket string
	// IsPersonal, if set, reports whether the answer for a name depends on who asks. Such a name need not be in the cluster's zones.
	IsPersonal func(name string) bool
	// Offline, if set, answers from what the agent has left on disk, or returns nil.
	Offline func(query *dns.Msg, client netip.Addr) *dns.Msg

	mu          sync.Mutex // guards the fields below
	missedSince time.Time  // zero while the agent is there
	last        map[relayKey]*dns.Msg
}

type relayKey struct {
	client   netip.Addr
	question dns.Question
}

// Answer returns nil for a query that is for the host's name servers.
func (r *Relay) Answer(query *dns.Msg, client netip.Addr) *dns.Msg {
	key := relayKey{client: netip.IPv4Unspecified(), question: query.Question[0]}
	isOurs := inZone(key.question.Name)
	if r.IsPersonal != nil && r.IsPersonal(key.question.Name) {
		key.client = client
	} else if !isOurs {
		return nil
	}

	reply := r.askAgent(key)
	if reply == nil {
		return new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
	}
	if !isOurs && reply.Rcode == dns.RcodeNameError {
		return nil
	}
	reply = reply.Copy()
	return reply.SetRcode(query, reply.Rcode)
}

// AnswerAll is Answer for a client to whom no other name exists.
func (r *Relay) AnswerAll(query *dns.Msg, client netip.Addr) *dns.Msg {
	return cmp.Or(r.Answer(query, client), new(dns.Msg).SetRcode(query, dns.RcodeNameError))
}

// askAgent returns nil if there is no answer, now or from before.
func (r *Relay) askAgent(key relayKey) *dns.Msg {
	ctx, cancel := context.WithTimeout(context.Background(), RelayTimeout)
	defer cancel()
	for {
		reply, err := r.exchange(ctx, key)
		if err == nil && reply.Rcode != dns.RcodeServerFailure {
			r.remember(key, reply)
			return reply
		}
		var saved *dns.Msg
		if r.Offline != nil {
			saved = r.Offline(&dns.Msg{Question: []dns.Question{key.question}}, key.client)
		}
		last, isAwaited := r.recall(key)
		if known := cmp.Or(saved, last); known != nil || !isAwaited || !loop.Sleep(ctx, redialPause) {
			return known
		}
	}
}

func (r *Relay) noteDial(failed bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !failed {
		r.missedSince = time.Time{}
	} else if r.missedSince.IsZero() {
		r.missedSince = time.Now()
	}
}

func (r *Relay) exchange(ctx context.Context, key relayKey) (*dns.Msg, error) {
	conn, err := unixsock.Dial(ctx, r.Socket)
	r.noteDial(err != nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	query := &dns.Msg{Question: []dns.Question{key.question}}
	options := query.SetEdns0(dns.MaxMsgSize, false).IsEdns0()
	options.Option = []dns.EDNS0{&dns.EDNS0_SUBNET{Code: dns.EDNS0SUBNET, Family: 1, SourceNetmask: 32, Address: key.client.AsSlice()}}
	reply, _, err := (&dns.Client{Timeout: RelayTimeout}).ExchangeWithConnContext(ctx, query, &dns.Conn{Conn: conn})
	return reply, err
}

// ServeRelayed answers a Relay's queries until ctx ends, and closes the listener.
func ServeRelayed(ctx context.Context, listener net.Listener, answer func(ctx context.Context, query *dns.Msg, client netip.Addr) *dns.Msg) {
	server := &dns.Server{Listener: listener, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		ctx, cancel := context.WithTimeout(ctx, RelayTimeout)
		defer cancel()
		_ = w.WriteMsg(answer(ctx, query, clientOf(query))) // If this fails, the relay asks again.
	})}
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	_ = server.ActivateAndServe() // It ends with its listener, once each query has been answered.
}

// clientOf returns who has asked a query that a Relay has passed on.
func clientOf(query *dns.Msg) netip.Addr {
	var client netip.Addr
	if options := query.IsEdns0(); options != nil && len(options.Option) == 1 {
		if subnet, ok := options.Option[0].(*dns.EDNS0_SUBNET); ok {
			client, _ = netip.AddrFromSlice(subnet.Address)
		}
	}
	return client.Unmap()
}

func (r *Relay) remember(key relayKey, reply *dns.Msg) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.last[key] == nil && len(r.last) >= maxRemembered {
		for other := range r.last {
			delete(r.last, other)
			break
		}
	}
	if r.last == nil {
		r.last = map[relayKey]*dns.Msg{}
	}
	r.last[key] = reply
}

// recall returns the last answer, or nil, and whether the agent is worth waiting for.
func (r *Relay) recall(key relayKey) (last *dns.Msg, isAwaited bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.last[key], r.missedSince.IsZero() || time.Since(r.missedSince) < restartGrace
}
