package rig

import (
	"io"
	"net"

	"muster/internal/testing/expect"
)

// Hold binds an address in the engine's namespace until the test ends, as a program that Muster
// does not know would. The network is tcp or udp. A TCP connection succeeds, and is not answered.
func (e *Engine) Hold(network, address string) io.Closer {
	e.tb.Helper()
	socket, err := inNamespace(e.namespace, func() (io.Closer, error) {
		if network == "udp" {
			return net.ListenPacket(network, address)
		}
		return net.Listen(network, address)
	})
	expect.NoError(e.tb, err)
	e.tb.Cleanup(func() { socket.Close() })
	return socket
}

// AddAddress gives the engine's namespace one more IP address.
func (e *Engine) AddAddress(ip string) {
	e.tb.Helper()
	e.namespace.run("address add "+ip+"/32 dev lo", "ip", "-batch", "-")
}
