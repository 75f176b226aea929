package network

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"

	"muster/internal/base/loop"
	"muster/internal/base/unixsock"
	"muster/nodeagent/internal/nameserver"
)

const (
	// lookUpTimeout bounds the wait for an agent that restarts, or for a leader. A resolver waits for 5 s.
	lookUpTimeout = 4 * time.Second
	redialPause   = 20 * time.Millisecond
	// maxRemembered bounds the answers that the helper keeps for a time without an agent.
	maxRemembered = 20_000
)

// nameRelay is the helper's part in DNS. It passes the queries for the cluster's names
// to the agent, and while that is down, gives each alloc the answers that it has had before.
type nameRelay struct {
	socket string

	mu   sync.Mutex // guards last
	last map[relayKey]*dns.Msg
}

type relayKey struct {
	client   netip.Addr
	question dns.Question
}

// answer returns nil for a query that is for the host's name servers.
func (r *nameRelay) answer(query *dns.Msg, client netip.Addr) *dns.Msg {
	question := query.Question[0]
	isShort := dns.CountLabel(question.Name) == 1
	if !isShort && !nameserver.InZone(question.Name) {
		return nil
	}

	reply := r.askAgent(relayKey{client: client, question: question})
	if reply == nil {
		return new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
	}
	if isShort && reply.Rcode == dns.RcodeNameError {
		return nil
	}
	reply = reply.Copy()
	return reply.SetRcode(query, reply.Rcode)
}

// askAgent returns nil if there is no answer, now or from before.
func (r *nameRelay) askAgent(key relayKey) *dns.Msg {
	ctx, cancel := context.WithTimeout(context.Background(), lookUpTimeout)
	defer cancel()
	for {
		reply, err := r.exchange(ctx, key)
		if err == nil && reply.Rcode != dns.RcodeServerFailure {
			r.remember(key, reply)
			return reply
		}
		if last := r.recall(key); last != nil || !loop.Sleep(ctx, redialPause) {
			return last
		}
	}
}

func (r *nameRelay) exchange(ctx context.Context, key relayKey) (*dns.Msg, error) {
	conn, err := unixsock.Dial(ctx, r.socket)
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	query := &dns.Msg{Question: []dns.Question{key.question}}
	options := query.SetEdns0(dns.MaxMsgSize, false).IsEdns0()
	options.Option = []dns.EDNS0{&dns.EDNS0_SUBNET{Code: dns.EDNS0SUBNET, Family: 1, SourceNetmask: 32, Address: key.client.AsSlice()}}
	reply, _, err := (&dns.Client{Timeout: lookUpTimeout}).ExchangeWithConnContext(ctx, query, &dns.Conn{Conn: conn})
	return reply, err
}

// clientOf returns the alloc's address in a query that the helper has passed on.
func clientOf(query *dns.Msg) netip.Addr {
	var client netip.Addr
	if options := query.IsEdns0(); options != nil && len(options.Option) == 1 {
		if subnet, ok := options.Option[0].(*dns.EDNS0_SUBNET); ok {
			client, _ = netip.AddrFromSlice(subnet.Address)
		}
	}
	return client.Unmap()
}

func (r *nameRelay) remember(key relayKey, reply *dns.Msg) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.last[key] == nil && len(r.last) >= maxRemembered {
		for other := range r.last {
			delete(r.last, other)
			break
		}
	}
	r.last[key] = reply
}

func (r *nameRelay) recall(key relayKey) *dns.Msg {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.last[key]
}
