package network

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/ipc"
	"golang.zx2c4.com/wireguard/tun"

	"muster/nodeagent/internal/nameserver"
)

// This file is the helper: a process that takes the DNS queries of a node's tasks, and
// does WireGuard if the kernel cannot. It has no state but what the agent gives it.

// HelperCommand is the hidden command that the helper runs.
const HelperCommand = "network-helper"

// The helper serves DNS on two ports of the router. The rules lead an alloc
// with no outbound access to the second, which passes no query to the world outside.
const (
	dnsPort      = 53
	innerDNSPort = 54
)

// RunHelper is the helper. args are the data directory and the router's address. It returns only if it fails.
func RunHelper(args []string) error {
	l, gateway := layoutIn(args[0]), addressOf(args[len(args)-1])
	return l.helper().Run(func() (serve func() error, err error) {
		relay := &nameserver.Relay{Socket: l.namesSocket(), IsPersonal: isPrivateName, Offline: (&savedNames{layout: l}).answer}
		names := nameserver.New(nameserver.Config{Upstreams: nameserver.HostUpstreams, TrustsEveryone: true, Local: relay.Answer})
		innerNames := nameserver.New(nameserver.Config{TrustsEveryone: true, Local: relay.AnswerAll})

		// Only the device and the DNS ports are in the router. The tunnel's UDP port, and the forwarded queries, are the host's.
		var link tun.Device
		err = l.router().do(func() (err error) {
			if isTUN(l.tunnelName()) {
				link, err = attachTUN(l.tunnelName())
			}
			return errors.Join(err,
				names.Listen(netip.AddrPortFrom(gateway, dnsPort).String()),
				innerNames.Listen(netip.AddrPortFrom(gateway, innerDNSPort).String()))
		})
		if err != nil || link == nil {
			return func() error { select {} }, err
		}
		return startWireGuard(l.tunnelName(), link)
	})
}

func attachTUN(name string) (tun.Device, error) {
	fd, err := openTUN(name)
	if err != nil {
		return nil, err
	}
	link, _, err := tun.CreateUnmonitoredTUNFromFD(fd)
	return link, err
}

// startWireGuard returns a function that serves the socket through which the agent configures it.
func startWireGuard(name string, link tun.Device) (serve func() error, err error) {
	tunnel := device.NewDevice(link, fragmentingBind{Bind: conn.NewDefaultBind()}, device.NewLogger(device.LogLevelSilent, ""))
	socket, err := ipc.UAPIOpen(name)
	if err != nil {
		return nil, err
	}
	control, err := ipc.UAPIListen(name, socket)
	return func() error {
		for {
			conn, err := control.Accept()
			if err != nil {
				return err
			}
			go tunnel.IpcHandle(conn)
		}
	}, errors.Join(err, tunnel.Up())
}

// fragmentingBind sends packets that are larger than their path takes. The kernel
// refuses those in a batch, and splits one that is sent alone into fragments.
type fragmentingBind struct{ conn.Bind }

func (b fragmentingBind) Send(packets [][]byte, to conn.Endpoint) error {
	err := b.Bind.Send(packets, to)
	if !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EMSGSIZE) {
		return err
	}
	for packet := range slices.Chunk(packets, 1) {
		if err := b.Bind.Send(packet, to); err != nil {
			return err
		}
	}
	return nil
}

// startHelper returns once a new helper serves.
func (l layout) startHelper(gateway netip.Addr) error {
	return l.helper().Start(HelperCommand, filepath.Dir(string(l)), gateway.String())
}

// stopHelper ends the node's helper, if one runs.
func (l layout) stopHelper() {
	l.helper().Stop()
	_ = os.Remove(filepath.Join("/var/run/wireguard", l.tunnelName()+".sock")) // It may never have been made.
}
