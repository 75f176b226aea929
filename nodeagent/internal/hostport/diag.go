package hostport

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// This file speaks the protocol of sock_diag(7). A kernel that lacks it seems to have no sockets.

const (
	stateListen = 10
	// serverStates are those of a TCP listener, and of a UDP socket that is not connected.
	serverStates = 1<<stateListen | 1<<unix.BPF_TCP_CLOSE
	allStates    = ^uint32(0)
	noCookie     = ^uint32(0)
	// answerSize holds the answer to a lookup, and dumpSize the longest datagram of a dump.
	answerSize = 1 << 10
	dumpSize   = 32 << 10
)

// diagID is struct inet_diag_sockid. Its ports and addresses are in network byte order.
type diagID struct {
	LocalPort, RemotePort [2]byte
	Local, Remote         [16]byte
	Interface             uint32
	Cookie                [2]uint32
}

// diagRequest is a netlink header followed by struct inet_diag_req_v2.
type diagRequest struct {
	Header           unix.NlMsghdr
	Family, Protocol uint8
	_                [2]byte
	States           uint32
	ID               diagID
}

// diagAnswer is struct inet_diag_msg.
type diagAnswer struct {
	Family, State uint8
	_             [2]byte
	ID            diagID
	_             [3]uint32
	UID, Inode    uint32
}

func (a *diagAnswer) socket() Socket {
	ip := netip.AddrFrom16(a.ID.Local).Unmap()
	if a.Family == unix.AF_INET {
		ip = netip.AddrFrom4([4]byte(a.ID.Local[:4]))
	}
	return Socket{
		Local:     netip.AddrPortFrom(ip, binary.BigEndian.Uint16(a.ID.LocalPort[:])),
		UID:       a.UID,
		Inode:     a.Inode,
		connected: a.State != stateListen,
	}
}

// lookUp returns the TCP socket to which the kernel would give a packet from remote to local.
func lookUp(local, remote netip.AddrPort) (socket Socket, found bool) {
	req := diagRequest{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: allStates}
	if local.Addr().Unmap().Is4() {
		req.Family = unix.AF_INET
	}
	req.ID.Cookie = [2]uint32{noCookie, noCookie}
	binary.BigEndian.PutUint16(req.ID.LocalPort[:], local.Port())
	binary.BigEndian.PutUint16(req.ID.RemotePort[:], remote.Port())
	copy(req.ID.Local[:], local.Addr().Unmap().AsSlice())
	copy(req.ID.Remote[:], remote.Addr().Unmap().AsSlice())

	query(req, make([]byte, answerSize), func(s Socket) { socket, found = s, true })
	return socket, found
}

// dump visits the TCP and UDP sockets on a local port, or with zero on any.
func dump(port uint16, visit func(Socket)) { dumpStates(port, allStates, visit) }

// dumpStates is dump for the sockets whose states are among some bits.
func dumpStates(port uint16, states uint32, visit func(Socket)) {
	buffer := make([]byte, dumpSize)
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		for _, protocol := range []uint8{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
			req := diagRequest{Header: unix.NlMsghdr{Flags: unix.NLM_F_DUMP}, Family: family, Protocol: protocol, States: states}
			binary.BigEndian.PutUint16(req.ID.LocalPort[:], port)
			query(req, buffer, visit)
		}
	}
}

// query sends one request, and visits each socket of the answer.
func query(req diagRequest, buffer []byte, visit func(Socket)) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return
	}
	defer unix.Close(fd)

	req.Header.Len = uint32(binary.Size(req))
	req.Header.Type = unix.SOCK_DIAG_BY_FAMILY
	req.Header.Flags |= unix.NLM_F_REQUEST
	packet, _ := binary.Append(nil, binary.NativeEndian, req) // The type has a fixed size.
	if _, err := unix.Write(fd, packet); err != nil {
		return
	}

	// The kernel queues each datagram before the call that leads to it returns, so an empty queue is the end.
	for {
		n, _, err := unix.Recvfrom(fd, buffer, unix.MSG_DONTWAIT)
		if err != nil {
			return
		}
		messages, _ := syscall.ParseNetlinkMessage(buffer[:n])
		for _, message := range messages {
			var answer diagAnswer
			_, err := binary.Decode(message.Data, binary.NativeEndian, &answer)
			if err != nil || message.Header.Type != unix.SOCK_DIAG_BY_FAMILY {
				return
			}
			visit(answer.socket())
		}
	}
}
