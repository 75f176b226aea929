package hostport

import (
	"bufio"
	"encoding/binary"
	"net/netip"
	"os"
	"strconv"
	"strings"
)

// ListensInside reports whether anything in the network namespace of a process listens on a TCP
// port, other than on loopback. It is for a container that cannot be dialed from the host.
func ListensInside(pid int, port uint16) bool {
	return tableHasListener(procPath(pid, "net/tcp"), port) || tableHasListener(procPath(pid, "net/tcp6"), port)
}

// tableHasListener reads a table in the format of /proc/net/tcp, in which the listeners come first.
func tableHasListener(path string, port uint16) bool {
	table, err := os.Open(path)
	if err != nil {
		return false
	}
	defer table.Close()

	const localColumn, stateColumn, listening = 1, 3, "0A"
	lines := bufio.NewScanner(table)
	lines.Scan() // The first line has the headings.
	for lines.Scan() {
		columns := strings.Fields(lines.Text())
		if len(columns) <= stateColumn || columns[stateColumn] != listening {
			return false
		}
		if local := parseTableAddress(columns[localColumn]); local.Port() == port && !local.Addr().IsLoopback() {
			return true
		}
	}
	return false
}

// parseTableAddress reads IP:PORT in hex. The IP is printed as 32-bit words of the host's byte order.
func parseTableAddress(text string) netip.AddrPort {
	words, portText, _ := strings.Cut(text, ":")
	var raw []byte
	for ; len(words) >= 8; words = words[8:] {
		word, _ := strconv.ParseUint(words[:8], 16, 32)
		raw = binary.NativeEndian.AppendUint32(raw, uint32(word))
	}
	ip, _ := netip.AddrFromSlice(raw)
	port, _ := strconv.ParseUint(portText, 16, 16)
	return netip.AddrPortFrom(ip.Unmap(), uint16(port))
}
