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
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/internal/base/datadir"
	"muster/internal/base/unixsock"
	"muster/pb"
)

// connected adapts a command that needs a cluster.
func connected(run func(*invocation, *client) error) func(*invocation) error {
	return func(in *invocation) error {
		c, err := in.connect()
		if err != nil {
			return err
		}
		defer c.close()
		return run(in, c)
	}
}

func (in *invocation) connect() (*client, error) {
	text, addresses := os.Getenv("MUSTER_TOKEN"), strings.FieldsFunc(os.Getenv("MUSTER_ADDR"), func(r rune) bool { return r == ',' || r == ' ' })
	if text != "" {
		if in.String("data-dir") != os.Getenv("MUSTER_DATA_DIR") {
			in.say("warning: MUSTER_TOKEN is set and says which cluster is meant, so --data-dir is not used")
		}
		return dialWithToken(text, addresses)
	} else if len(addresses) > 0 {
		return nil, exitf(exitUsage, "MUSTER_ADDR needs MUSTER_TOKEN; make one on a member with `muster token create --role operator`")
	}
	dir, err := in.findNode()
	if err != nil {
		return nil, err
	}
	return dial(dir)
}

// findNode returns the data directory of the node that commands are for.
func (in *invocation) findNode() (string, error) {
	dir, given := in.dataDir(), in.String("data-dir") != ""
	err := in.knock(dir)
	if err == nil {
		return dir, nil
	}
	if errors.Is(err, fs.ErrPermission) {
		return "", fmt.Errorf("the agent in %s takes commands only from its own user; use sudo", dir)
	}
	if info, err := os.Stat(dir); given && (err != nil || !info.IsDir()) { // an agent there would found a second cluster
		return "", fmt.Errorf("no agent is running in %s, and there is no such directory; give the --data-dir that the agent has", dir)
	} else if given {
		return "", fmt.Errorf("no agent is running in %s; start one with `muster agent --data-dir %[1]s`", dir)
	}
	var running []string
	for _, dev := range datadir.DevClusters() {
		if node := devNodeDir(dev, 1); in.knock(node) == nil {
			running = append(running, node)
		}
	}
	switch _, system := os.Stat(datadir.System); {
	case len(running) == 1:
		return running[0], nil
	case len(running) > 1:
		return "", exitf(exitUsage, "several `muster dev` clusters are running; pick one, as in --data-dir %s", running[0])
	case system == nil && dir != datadir.System:
		return "", fmt.Errorf("no agent is running in %s; for the one in %s, use sudo", dir, datadir.System)
	}
	return "", fmt.Errorf("no agent is running in %s; start one with `muster agent`, try `muster dev`, or name another with --data-dir%s",
		dir, when(in.command.name != "etcd-env", "; for a cluster elsewhere, set MUSTER_TOKEN"))
}

func devNodeDir(dev string, n int) string { return filepath.Join(dev, fmt.Sprintf("node-%d", n)) }

func (in *invocation) knock(dir string) error {
	conn, err := unixsock.Dial(in.ctx, datadir.Socket(dir))
	if err == nil {
		conn.Close()
	}
	return err
}

func dialOptions(connectPatience time.Duration) []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.5, MaxDelay: 200 * time.Millisecond},
			MinConnectTimeout: connectPatience,
		}),
	}
}

func dial(dir string) (*client, error) {
	conn, err := unixsock.NewClient(datadir.Socket(dir), dialOptions(patience)...)
	c := &client{dir: dir, conns: []*grpc.ClientConn{conn}, header: []string{caller.UserHeader, userName()}}
	c.ControlClient = pb.NewControlClient(c)
	return c, err
}

func dialWithToken(text string, addresses []string) (*client, error) {
	t, err := token.Parse(text)
	if err == nil {
		text, err = token.Format(t) // without the spaces and quotes that it may have picked up
	}
	if err != nil {
		return nil, exitf(exitUsage, "MUSTER_TOKEN: %v", err)
	}
	if len(addresses) == 0 {
		addresses = t.Addresses
	}
	c := &client{header: []string{caller.TokenHeader, "Bearer " + text}}
	c.ControlClient = pb.NewControlClient(c)
	for _, address := range addresses {
		address = strings.TrimSuffix(strings.TrimPrefix(strings.TrimPrefix(address, "https://"), "http://"), "/")
		if _, _, err := net.SplitHostPort(address); err != nil {
			address = net.JoinHostPort(strings.Trim(address, "[]"), defaultPort)
		}
		conn, err := grpc.NewClient("passthrough:///"+address, append(dialOptions(2*time.Second),
			grpc.WithTransportCredentials(credentials.NewTLS(pki.PinnedTLS(t.CaHash))),
			grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: patience}))...)
		if err != nil || !hasPort(address) {
			return nil, exitf(exitUsage, "MUSTER_ADDR: %q is not HOST:PORT, as in a member's --listen", address)
		}
		c.conns = append(c.conns, conn)
	}
	return c, nil
}

func userName() string {
	if name := cmp.Or(os.Getenv("SUDO_USER"), os.Getenv("USER")); name != "" {
		return name
	}
	if u, err := user.Current(); err == nil {
		return u.Username
	}
	return ""
}
