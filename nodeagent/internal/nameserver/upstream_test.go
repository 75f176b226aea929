package nameserver

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"muster/internal/testing/expect"
)

func TestAQueryThatMayBeFromResolvedIsNotSentBackToIt(t *testing.T) {
	file := func(content string) string {
		path := filepath.Join(t.TempDir(), "resolv.conf")
		expect.NoError(t, os.WriteFile(path, []byte(content), 0o644))
		return path
	}
	stub, uplinks := file("nameserver 127.0.0.53\n"), file("nameserver 192.0.2.1\nnameserver 127.0.0.54\n")
	for name, c := range map[string]struct{ client, resolvConf, uplinks, want string }{
		"from the host":    {client: "127.0.0.1", resolvConf: stub, uplinks: uplinks, want: "[192.0.2.1:53]"},
		"with no uplinks":  {client: "::1", resolvConf: stub, uplinks: file("# No DNS servers known.\n"), want: "[]"},
		"from a container": {client: "203.0.113.9", resolvConf: stub, uplinks: uplinks, want: "[127.0.0.53:53]"},
		"with no stub":     {client: "127.0.0.1", resolvConf: file("nameserver 127.0.0.11\n"), uplinks: uplinks, want: "[127.0.0.11:53]"},
	} {
		if got := fmt.Sprint(upstreamsFor(netip.MustParseAddr(c.client), c.resolvConf, c.uplinks)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
