package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/keepalive"

	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/internal/base/datadir"
	"muster/internal/base/unixsock"
)

const (
	defaultPort = "7460"
	// passthroughScheme has gRPC dial an address as it is, with no resolver of its own.
	passthroughScheme = "passthrough:///"
	// memberConnectTimeout is short, so that there is time left to try other members.
	memberConnectTimeout = 2 * time.Second
)

// connect returns a client of the cluster that MUSTER_TOKEN names, or else of
// the node on this machine.
func (in *invocation) connect() (*client, error) {
	addresses := splitNames(os.Getenv("MUSTER_ADDR"))
	if tokenText := os.Getenv("MUSTER_TOKEN"); tokenText != "" {
		if in.String("data-dir") != os.Getenv("MUSTER_DATA_DIR") {
			in.warnf("MUSTER_TOKEN is set and says which cluster is meant, so --data-dir is not used")
		}
		return dialMembers(tokenText, addresses)
	}
	if len(addresses) > 0 {
		return nil, exitf(exitUsage,
			"MUSTER_ADDR needs MUSTER_TOKEN; make one on a member with `muster token create --role operator`")
	}

	dir, err := in.findLocalNode()
	if err != nil {
		return nil, err
	}
	return dialLocalNode(dir)
}

// findLocalNode returns the data directory of the running node that the command
// is for. Without --data-dir, that may also be a `muster dev` cluster.
func (in *invocation) findLocalNode() (string, error) {
	dir := in.dataDir()
	err := in.probeSocket(dir)
	if err == nil {
		return dir, nil
	}
	if errors.Is(err, fs.ErrPermission) {
		return "", fmt.Errorf("the agent in %s takes commands only from its own user; use sudo", dir)
	}

	if in.String("data-dir") != "" {
		// The path may be mistyped, and an agent that is started there would found a second cluster.
		if info, err := os.Stat(dir); err != nil || !info.IsDir() {
			return "", fmt.Errorf("no agent is running in %s, and there is no such directory; "+
				"give the --data-dir that the agent has", dir)
		}
		return "", fmt.Errorf("no agent is running in %s; start one with `muster agent --data-dir %[1]s`", dir)
	}

	devNodes := in.runningDevNodes()
	if len(devNodes) == 1 {
		return devNodes[0], nil
	}
	if len(devNodes) > 1 {
		return "", exitf(exitUsage, "several `muster dev` clusters are running; pick one, as in --data-dir %s", devNodes[0])
	}

	if _, err := os.Stat(datadir.System); err == nil && dir != datadir.System {
		return "", fmt.Errorf("no agent is running in %s; for the one in %s, use sudo", dir, datadir.System)
	}
	worksWithToken := in.command.name != "etcd-env"
	return "", fmt.Errorf("no agent is running in %s; start one with `muster agent`, try `muster dev`, "+
		"or name another with --data-dir%s", dir, textIf(worksWithToken, "; for a cluster elsewhere, set MUSTER_TOKEN"))
}

// runningDevNodes returns the data directory of the first node of each `muster dev` cluster that is up.
func (in *invocation) runningDevNodes() []string {
	var dirs []string
	for _, root := range datadir.DevClusters() {
		if dir := devNodeDir(root, 1); in.probeSocket(dir) == nil {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// devNodeDir returns the data directory of a `muster dev` cluster's node. Nodes count from 1.
func devNodeDir(root string, n int) string { return filepath.Join(root, fmt.Sprintf("node-%d", n)) }

// probeSocket returns nil if an agent listens in the data directory.
func (in *invocation) probeSocket(dir string) error {
	conn, err := unixsock.Dial(in.ctx, datadir.SocketPath(dir))
	if err != nil {
		return err
	}
	conn.Close()
	return nil
}

func dialOptions(connectTimeout time.Duration) []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.5, MaxDelay: 200 * time.Millisecond},
			MinConnectTimeout: connectTimeout,
		}),
	}
}

// dialLocalNode connects to the socket in a node's data directory.
func dialLocalNode(dir string) (*client, error) {
	conn, err := unixsock.NewClient(datadir.SocketPath(dir), dialOptions(leaderTimeout)...)
	if err != nil {
		return nil, err
	}
	c := newClient(caller.UserHeader, userName())
	c.dataDir = dir
	c.conns = []*grpc.ClientConn{conn}
	return c, nil
}

// dialMembers connects with a token to the given addresses, or to those in the
// token if there are none.
func dialMembers(tokenText string, addresses []string) (*client, error) {
	parsed, err := token.Parse(tokenText)
	if err != nil {
		return nil, exitf(exitUsage, "MUSTER_TOKEN: %v", err)
	}
	// Formatting it again drops the spaces and quotes that it may have picked up.
	tokenText, err = token.Format(parsed)
	if err != nil {
		return nil, exitf(exitUsage, "MUSTER_TOKEN: %v", err)
	}
	if len(addresses) == 0 {
		addresses = parsed.Addresses
	}

	options := append(dialOptions(memberConnectTimeout),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: leaderTimeout}),
	)
	c := newClient(caller.TokenHeader, "Bearer "+tokenText)
	for _, address := range addresses {
		address = memberAddress(address)
		tlsOptions := pki.DialOptions(pki.PinnedTLS(parsed.CaHash))
		conn, err := grpc.NewClient(passthroughScheme+address, append(tlsOptions, options...)...)
		if err != nil || !hasPort(address) {
			return nil, exitf(exitUsage, "MUSTER_ADDR: %q is not HOST:PORT, as in a member's --listen", address)
		}
		c.conns = append(c.conns, conn)
	}
	return c, nil
}

// memberAddress turns a URL or a bare host into HOST:PORT.
func memberAddress(text string) string {
	text = strings.TrimPrefix(text, "https://")
	text = strings.TrimPrefix(text, "http://")
	text = strings.TrimSuffix(text, "/")
	if _, _, err := net.SplitHostPort(text); err != nil {
		return net.JoinHostPort(strings.Trim(text, "[]"), defaultPort)
	}
	return text
}

// userName returns the name under which changes through the socket are recorded.
func userName() string {
	if name := cmp.Or(os.Getenv("SUDO_USER"), os.Getenv("USER")); name != "" {
		return name
	}
	if u, err := user.Current(); err == nil {
		return u.Username
	}
	return ""
}
