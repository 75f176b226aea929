package drivertest

import (
	"fmt"
	"net"
	"testing"

	"muster/internal/testing/rig"
)

// The advertised address is on no interface, and no packet can leave the engine's namespace to look for it.
func TestPortsArePublishedWhereANodeBehindNATListens(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	e.Start()
	for _, story := range []struct {
		advertise  string
		everywhere bool
	}{
		{advertise: "198.51.100.7"},
		{advertise: "localhost"},
		{advertise: "198.51.100.7", everywhere: true},
	} {
		c := e.Cluster(0)
		n := c.Next("--advertise", story.advertise)
		if story.everywhere {
			n.Flags = append(n.Flags, "--listen", "0.0.0.0:7470")
		}
		n.Start()

		for mode, config := range map[string]string{"host": `ports = ["http"]`, "bridge": ""} {
			network := fmt.Sprintf("network {\nmode = %q\nport \"http\" {\nto = 80\n}\n}", mode)
			j := runService(t, c, network, task{driver: docker, config: config, script: httpScript("80", mode)})
			host, port, _ := net.SplitHostPort(j.awaitRunning().Ports["http"])
			if got := httpGet(t, c, net.JoinHostPort(n.Host, port)); got != mode || host != story.advertise {
				t.Errorf("the port is listed at %s, and answers %q", host, got)
			}

			conn, err := e.Dial(t.Context(), "tcp", net.JoinHostPort("127.0.0.1", port))
			if err == nil {
				conn.Close()
			}
			if open := err == nil; open != story.everywhere {
				t.Errorf("with %+v in %s mode, the port is open at another address: %t", story, mode, open)
			}
			j.stop()
		}
	}
}
