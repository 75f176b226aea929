package chaos

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// meshed is a service on the private network, with a cluster port. Its copies keep calling each other by name.
var meshed = job{
	name:       "meshed",
	disconnect: lostSoon,
	group: quickReschedule + `
		network {
			mode = "bridge"
			port "public" {
				static  = 8080
				to      = 80
				publish = "cluster"
			}
		}
		service {
			name = "meshed"
			port = 80
		}`,
	scripts: []string{"for i in $(seq 3600); do getent hosts meshed; sleep 1; done >/dev/null"},
}

// checkNetwork checks that each copy of meshed has an address of its own, that all reach
// each other, and that no link or rule for one is left once the job has been stopped.
func (s *scenario) checkNetwork() {
	live := s.live(meshed.name)
	instances := await(s.t, "an instance for each copy", func() []*pb.Instance {
		return callUntilAnswered(s, "the instances", func(ctx context.Context, c pb.ControlClient) (*pb.GetServiceResponse, error) {
			return c.GetService(ctx, &pb.GetServiceRequest{Name: meshed.name})
		}).Instances
	}, func(instances []*pb.Instance) bool { return len(instances) == len(live) })
	holders := map[string]string{}
	for _, instance := range instances {
		if other := holders[instance.PrivateAddress]; other != "" || instance.PrivateAddress == "" {
			s.t.Errorf("alloc %s has the address %q, as has %q", instance.Alloc, instance.PrivateAddress, other)
		}
		holders[instance.PrivateAddress] = instance.Alloc
	}

	for _, process := range live {
		rig.SocketsOf(s.t, process.pid).Serve("0.0.0.0:80", func(conn net.Conn) { fmt.Fprint(conn, process.alloc) })
	}
	for _, process := range live {
		for address, alloc := range holders {
			s.awaitAnswer(rig.SocketsOf(s.t, process.pid), address+":80", alloc)
		}
	}
	for _, n := range s.Nodes {
		s.awaitAnswer(n.Sockets(), n.Host+":8080", slices.Collect(maps.Values(holders))...)
	}

	s.run([]string{"stop", meshed.name})
	for _, n := range s.Nodes {
		await(s.t, "the rules of "+n.Name+" to be empty", func() []string { return s.leftOfAllocs(n) }, func(left []string) bool { return len(left) == 0 })
	}
}

// awaitAnswer waits until a connection is answered by one of some allocs.
func (s *scenario) awaitAnswer(from rig.Sockets, address string, allocs ...string) {
	s.t.Helper()
	await(s.t, "an answer from "+address, func() string {
		conn, err := from.Dial("tcp", address, 2*time.Second)
		if err != nil {
			return err.Error()
		}
		defer conn.Close()
		expect.NoError(s.t, conn.SetDeadline(time.Now().Add(2*time.Second)))
		answer, _ := io.ReadAll(conn) // What is missing shows.
		return string(answer)
	}, func(answer string) bool { return slices.Contains(allocs, answer) })
}

// leftOfAllocs returns the links, rules, namespaces and addresses that a node has for allocs, services and ports.
func (s *scenario) leftOfAllocs(n *rig.Node) []string {
	script := `nft list ruleset; nsenter --net="$0/router" sh -c 'ip link; nft list ruleset'; ls "$0"`
	var left []string
	for line := range strings.Lines(n.Beside(exec.Command("sh", "-c", script, n.Dir+"/network")).Wait().Stdout) {
		if strings.Contains(line, "alloc") || strings.Contains(line, "elements") || strings.Contains(line, "8080") {
			left = append(left, line)
		}
	}
	var state pb.NetworkState
	content, err := os.ReadFile(n.Dir + "/network/state.json")
	expect.NoError(s.t, errors.Join(err, protojson.Unmarshal(content, &state)))
	return slices.AppendSeq(left, maps.Keys(state.Attachments))
}
