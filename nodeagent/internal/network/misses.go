package network

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	mdnetlink "github.com/mdlayher/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"muster/nodeagent/internal/nameserver"
	"muster/pb"
)

// This file learns of an address that a task sends to with no look-up, as one that it has been told by a peer.
// The router drops the packet and reports it, so the connection is made at the sender's next try.

// These are from the kernel's nfnetlink_log.h.
const (
	logConfigMessage = unix.NFNL_SUBSYS_ULOG<<8 | 1
	logCommand       = 1
	logMode          = 2
	logQueueLength   = 5
	logPayload       = 9
	logBind          = 1
	logCopyPacket    = 2
)

const (
	// ipHeaderSize reaches as far as the addresses.
	ipHeaderSize = 20
	// netfilterHeaderSize is that of the header before a message's attributes.
	netfilterHeaderSize = 4
	// maxLearning bounds the addresses that the leader is being asked about.
	maxLearning = 16
	// relearnInterval is how often the same miss may be looked into.
	relearnInterval = 900 * time.Millisecond
)

// listenForMisses binds to the log group of the calling thread's namespace.
func listenForMisses() (*mdnetlink.Conn, error) {
	conn, err := mdnetlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	attributes := mdnetlink.NewAttributeEncoder()
	attributes.ByteOrder = binary.BigEndian
	attributes.Uint8(logCommand, logBind)
	attributes.Bytes(logMode, append(binary.BigEndian.AppendUint32(nil, ipHeaderSize), logCopyPacket, 0))
	attributes.Uint32(logQueueLength, 1)
	encoded, err := attributes.Encode()
	if err == nil {
		_, err = conn.Execute(mdnetlink.Message{
			Header: mdnetlink.Header{Type: logConfigMessage, Flags: mdnetlink.Request | mdnetlink.Acknowledge},
			Data:   append(binary.BigEndian.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, missGroup), encoded...),
		})
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("listening to the router's log: %w", err), conn.Close())
	}
	return conn, conn.SetOption(mdnetlink.NoENOBUFS, true)
}

// readMisses learns from each miss until ctx ends, and closes conn.
func (m *Manager) readMisses(ctx context.Context, conn *mdnetlink.Conn) {
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	var learning errgroup.Group
	learning.SetLimit(maxLearning)
	defer learning.Wait() //nolint:errcheck // Each returns nil.
	recent, since := map[[2]netip.Addr]bool{}, time.Now()
	for {
		messages, err := conn.Receive()
		if err != nil {
			return
		}
		if time.Since(since) > relearnInterval {
			clear(recent)
			since = time.Now()
		}
		for _, message := range messages {
			from, to, ok := addressesIn(message)
			if pair := [2]netip.Addr{from, to}; ok && !recent[pair] {
				recent[pair] = learning.TryGo(func() error {
					m.learn(ctx, from, to)
					return nil
				})
			}
		}
	}
}

func addressesIn(message mdnetlink.Message) (from, to netip.Addr, ok bool) {
	attributes, err := mdnetlink.NewAttributeDecoder(message.Data[min(len(message.Data), netfilterHeaderSize):])
	for err == nil && attributes.Next() {
		if header := attributes.Bytes(); attributes.Type() == logPayload && len(header) >= ipHeaderSize {
			return netip.AddrFrom4([4]byte(header[sourceOffset:])), netip.AddrFrom4([4]byte(header[destinationOffset:])), true
		}
	}
	return from, to, false
}

// learn follows the service at an address, or the residents of its subnet. If it fails, the next miss tries again.
func (m *Manager) learn(ctx context.Context, from, to netip.Addr) {
	who, ok := m.askerAt(from)
	if !ok {
		return
	}
	if !m.inspect(who, pb.SubnetOf(to)) {
		ctx, cancel := context.WithTimeout(ctx, nameserver.RelayTimeout)
		defer cancel()
		if service, _ := m.serviceAddress(ctx, &pb.ServiceAddress{Address: to.String()}); service != nil {
			_, _ = m.follow(ctx, who, service.Namespace, service.Name)
		}
	}
}

// inspect has the node follow the residents of a subnet. It returns false if the prefix is among the services' addresses.
func (m *Manager) inspect(who asker, subnet netip.Prefix) (isSubnet bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !(pb.NetworkRange{Prefix: m.applied.rules.all}).HasSubnet(subnet) {
		return false
	}
	a := m.state.Attachments[who.id]
	if a != nil && subnet != m.applied.rules.subnet && !slices.Contains(a.Subnets, subnet.String()) {
		a.Subnets = withNewest(a.Subnets, subnet.String())
		m.applyOrLogLocked()
	}
	return true
}
