package rig

import (
	"fmt"
	"net"
	"testing"
	"time"

	"muster/internal/testing/expect"
)

// Sockets opens sockets in some network namespace, as a program there would. Addresses are IP:PORT.
type Sockets struct{ namespace *namespace }

// Sockets returns those of a node that has a namespace of its own.
func (n *Node) Sockets() Sockets { return Sockets{namespace: n.namespace} }

// SocketsOf returns those of a process.
func SocketsOf(tb testing.TB, pid int) Sockets {
	return Sockets{namespace: &namespace{tb: tb, path: fmt.Sprintf("/proc/%d/ns/net", pid)}}
}

// Path returns a path that leads to the namespace.
func (s Sockets) Path() string { return s.namespace.path }

// Dial connects within a time.
func (s Sockets) Dial(network, address string, timeout time.Duration) (net.Conn, error) {
	return inNamespace(s.namespace, func() (net.Conn, error) { return net.DialTimeout(network, address, timeout) })
}

// Serve calls handle for each TCP connection, and then closes that, until the test ends or the listener is closed.
func (s Sockets) Serve(address string, handle func(net.Conn)) net.Listener {
	tb := s.namespace.tb
	tb.Helper()
	listener, err := inNamespace(s.namespace, func() (net.Listener, error) { return net.Listen("tcp4", address) })
	expect.NoError(tb, err)
	tb.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return listener
}

// ServeUDP answers each datagram until the test ends.
func (s Sockets) ServeUDP(address string, answer func(from net.Addr) string) {
	tb := s.namespace.tb
	tb.Helper()
	conn, err := inNamespace(s.namespace, func() (net.PacketConn, error) { return net.ListenPacket("udp4", address) })
	expect.NoError(tb, err)
	tb.Cleanup(func() { conn.Close() })
	go func() {
		for buffer := make([]byte, 1<<16); ; {
			_, from, err := conn.ReadFrom(buffer)
			if err != nil {
				return
			}
			_, _ = conn.WriteTo([]byte(answer(from)), from) // The client sees that no answer has come.
		}
	}()
}

// Run runs a shell script in the namespace, and ends the test if it fails.
func (s Sockets) Run(script string) {
	s.namespace.tb.Helper()
	s.namespace.run(script, "sh", "-e")
}
