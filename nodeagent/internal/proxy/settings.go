package proxy

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"muster/nodeagent/internal/helper"
)

// HelperCommand is the hidden command that the proxy runs.
const HelperCommand = "ingress-proxy"

// stopGrace is how long a proxy that is told to end has for the requests that are under way.
const stopGrace = 10 * time.Second

// Settings is how a node's ingress is set up. The zero value is none.
type Settings struct {
	// HTTP and HTTPS are each HOST:PORT, or empty.
	HTTP, HTTPS string
	// Trusted are the proxies in front of it, whose forwarding headers are passed on.
	Trusted []netip.Prefix
	// AccessLog is the path of a file, or empty for none.
	AccessLog string
}

// IsOn reports whether the node has an ingress.
func (s Settings) IsOn() bool { return s.HTTP != "" || s.HTTPS != "" }

// checkAfter finds what would keep a proxy from starting, while that with the old settings still serves.
func (s Settings) checkAfter(old Settings) error {
	portOf := func(address string) string { return address[strings.LastIndex(address, ":")+1:] }
	for _, address := range []string{s.HTTP, s.HTTPS} {
		if port := portOf(address); address == "" || port == portOf(old.HTTP) || port == portOf(old.HTTPS) {
			continue
		}
		socket, err := net.Listen("tcp", address)
		if err != nil {
			return err
		}
		// A child that is just being started may hold a copy of the socket, which closing it would leave listening.
		err = errors.Join(stopListening(socket.(*net.TCPListener)), socket.Close())
		if err != nil {
			return err
		}
	}
	if s.AccessLog == "" {
		return nil
	}
	return checkAccessLog(s.AccessLog)
}

// setup is all that a proxy is started with.
type setup struct {
	Settings
	Node string
	// HasNetwork says that the node can reach the private network.
	HasNetwork bool
}

// layout is the directory that holds the ingress's files.
type layout string

func layoutIn(dataDir string) layout { return layout(filepath.Join(dataDir, "ingress")) }

func (l layout) dataDir() string { return filepath.Dir(string(l)) }

func (l layout) process() helper.Process {
	return helper.Process(filepath.Join(string(l), "proxy.lock"))
}

func (l layout) socket() string { return filepath.Join(string(l), "feed.sock") }

func (l layout) setupFile() string { return filepath.Join(string(l), "setup.json") }

func (l layout) tableFile() string { return filepath.Join(string(l), "table") }

// readSetup also returns the file's text.
func (l layout) readSetup() (s setup, text []byte, err error) {
	if text, err = os.ReadFile(l.setupFile()); err == nil {
		err = json.Unmarshal(text, &s)
	}
	return s, text, err
}

// buildID tells this process's binary from any other.
func buildID() string {
	file, err := os.Stat("/proc/self/exe")
	if err != nil {
		return ""
	}
	return fmt.Sprint(file.Sys().(*syscall.Stat_t).Ino, "-", file.ModTime().UnixNano())
}

// Stop ends a node's proxy, if it has one.
func Stop(dataDir string) { layoutIn(dataDir).process().StopWithin(stopGrace) }

// Erase is Stop, and also deletes the routes and the certificates that the node has kept.
func Erase(dataDir string) error {
	Stop(dataDir)
	return os.RemoveAll(string(layoutIn(dataDir)))
}
