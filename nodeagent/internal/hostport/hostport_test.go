package hostport

import (
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"testing"

	"muster/internal/testing/expect"
)

func addressOf(address net.Addr) netip.AddrPort { return netip.MustParseAddrPort(address.String()) }

func listen(t *testing.T, address string) *net.TCPListener {
	l, err := net.Listen("tcp", address)
	expect.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l.(*net.TCPListener)
}

func dial(t *testing.T, l net.Listener) net.Conn {
	conn, err := net.Dial("tcp", l.Addr().String())
	expect.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func TestEveryKindOfSocketHoldsItsPort(t *testing.T) {
	listener := listen(t, "127.0.0.9:0")
	udp, err := net.ListenPacket("udp", "127.0.0.1:0")
	expect.NoError(t, err)
	defer udp.Close()

	held := map[string]net.Addr{"listener": listener.Addr(), "UDP socket": udp.LocalAddr(), "client": dial(t, listener).LocalAddr()}
	for kind, address := range held {
		port := addressOf(address).Port()
		if (Kernel{}).Free(port) {
			t.Errorf("the port of a %s is free", kind)
		}
		if sockets := (Kernel{}).Sockets(port); OwnedBy([]int{os.Getpid()}, sockets) != Owned {
			t.Errorf("the port of a %s has the sockets %v", kind, sockets)
		}
		if got := InUse(uint32(port), uint32(port)); !slices.Equal(got, []uint32{uint32(port)}) {
			t.Errorf("for the port of a %s, %v are in use", kind, got)
		}
	}
}

func TestAListenerIsFoundByTheAddressThatIsDialed(t *testing.T) {
	l := listen(t, "127.0.0.9:0")
	at := addressOf(l.Addr())
	if s, found := Listener(at); !found || s.Local != at || s.Inode == 0 {
		t.Errorf("found %v", s)
	}
	if s, found := Listener(netip.AddrPortFrom(netip.MustParseAddr("127.0.0.10"), at.Port())); found && s.Local == at {
		t.Error("it is found at an address that it does not listen on")
	}

	conn := dial(t, l)
	if !AcceptedHere(addressOf(conn.LocalAddr()), at) {
		t.Error("a connection over loopback has no far end")
	}
	if AcceptedHere(netip.AddrPortFrom(at.Addr(), 1), at) {
		t.Error("the listener is taken for the far end of a connection")
	}
	if ListensInside(os.Getpid(), at.Port()) {
		t.Error("a listener on loopback counts as one that others can reach")
	}
}

func TestASocketIsOwnedByTheProcessesThatHaveItOpen(t *testing.T) {
	shared, private := listen(t, "127.0.0.1:0"), listen(t, "127.0.0.1:0")
	file, err := shared.File()
	expect.NoError(t, err)
	defer file.Close()

	child := exec.Command("sh", "-c", "echo; read line")
	child.ExtraFiles = []*os.File{file}
	stdin, _ := child.StdinPipe()
	stdout, _ := child.StdoutPipe()
	expect.NoError(t, child.Start())
	defer func() {
		stdin.Close()
		_ = child.Wait()
	}()
	_, err = io.ReadFull(stdout, make([]byte, 1))
	expect.NoError(t, err)

	if family := Family(os.Getpid()); !slices.Contains(family, child.Process.Pid) {
		t.Errorf("the family is %v", family)
	}
	for l, want := range map[net.Listener]Ownership{shared: Owned, private: NotOwned} {
		s, _ := Listener(addressOf(l.Addr()))
		if got := OwnedBy(Family(child.Process.Pid), []Socket{s}); got != want {
			t.Errorf("the ownership is %d, want %d", got, want)
		}
	}
}
