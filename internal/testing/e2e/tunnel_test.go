package e2e

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// tunnelsOf returns the state of each of a node's tunnels, by the peer's name.
func tunnelsOf(w *rig.Network, n *rig.Node) map[string]pb.Tunnel_State {
	var status pb.GetNetworkResponse
	w.Read(&status, "network", "status", n.Name)
	states := map[string]pb.Tunnel_State{}
	for _, tunnel := range status.Nodes[0].Tunnels {
		states[tunnel.Peer] = tunnel.State
	}
	return states
}

func TestABlockedUDPPortIsAProblemThatNamesBothNodesAndThePort(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	a, b := w.Nodes[0], w.Nodes[1]
	b.Sockets().Run("nft 'add table ip wall; add chain ip wall in { type filter hook input priority 0; udp dport 7460 drop; }'")
	greet(place(t, w, privateJob{name: "db", node: b.Name, group: servicePort("db", 80, "")})[0].Sockets, "0.0.0.0:80", "db")
	client := place(t, w, privateJob{name: "client", node: a.Name})[0]
	address := client.lookUp("db") + ":80"

	var list pb.ListProblemsResponse
	expect.Eventually(t, "both ends to notice, and one problem", func() bool {
		bothSilent := tunnelsOf(w, a)[b.Name] == pb.Tunnel_silent && tunnelsOf(w, b)[a.Name] == pb.Tunnel_silent
		expect.NoError(t, protojson.Unmarshal([]byte(w.Run("problems", "--json").Stdout), &list))
		return bothSilent && len(list.Problems) == 1
	})
	expect.Contains(t, list.Problems[0].Cause, "a (UDP port 7460 at "+a.Host, "b (UDP port 7460 at "+b.Host)
	w.Run("network", "status").Exits(0, "silent", "let UDP through")

	b.Sockets().Run("nft delete table ip wall")
	awaitGreeting(t, client.Sockets, "tcp", address, "db greets")
	expect.Eventually(t, "the problem to end", func() bool { return w.Run("problems").Code == 0 && tunnelsOf(w, a)[b.Name] == pb.Tunnel_up })
}

func TestANodeWhoseUDPPortIsTakenUsesASpareOneAlsoAfterItsHelperEnds(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	b := w.Node("b")
	b.Sockets().ServeUDP("0.0.0.0:7460", func(net.Addr) string { return "" })
	greet(place(t, w, privateJob{name: "db", node: b.Name, group: servicePort("db", 80, "")})[0].Sockets, "0.0.0.0:80", "db")
	client := place(t, w, privateJob{name: "client", node: "a"})[0]
	address := client.lookUp("db") + ":80"
	awaitGreeting(t, client.Sockets, "tcp", address, "db greets")

	isHelper := func(pid int) bool {
		command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		return strings.Contains(string(command), "network-helper")
	}
	children := rig.Descendants(b.Agent.Pid())
	helper := children[slices.IndexFunc(children, isHelper)]
	expect.NoError(t, syscall.Kill(helper, syscall.SIGKILL))
	expect.Eventually(t, "the helper's end", func() bool { return !rig.Alive(helper) })
	awaitGreeting(t, client.Sockets, "tcp", address, "db greets")
}

func TestATunnelToANodeThatHasComeBackEmptyIsIdleAndNoProblem(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1)
	a, b := w.Nodes[0], w.Add("--join", tokenFor(w.Cluster, "worker"))
	w.Submit(privateJob{name: "db", node: b.Name, group: servicePort("db", 80, "")}.String()).Exits(0)
	place(t, w, privateJob{name: "client", node: a.Name})[0].lookUp("db")
	expect.Eventually(t, "the tunnel", func() bool { return tunnelsOf(w, a)[b.Name] == pb.Tunnel_up })

	w.Run("stop", "db").Exits(0)
	b.Stop()
	b.Start()
	w.AwaitConnected(b)
	// This tunnel is made after all that, so its state is as new as the other's.
	c := w.Add("--join", tokenFor(w.Cluster, "worker"))
	w.Submit(privateJob{name: "db", node: c.Name, group: servicePort("db", 80, "")}.String()).Exits(0)
	expect.Eventually(t, "the first to be idle", func() bool {
		tunnels := tunnelsOf(w, a)
		return tunnels[c.Name] == pb.Tunnel_up && tunnels[b.Name] == pb.Tunnel_idle
	})
}

func TestPublishedPortsFollowANodeToItsNewAddress(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1)
	b := w.Add("--join", tokenFor(w.Cluster, "worker"))
	greet(place(t, w, privateJob{name: "web", node: b.Name, network: "port \"p\" {\nstatic = 8080\n}"})[0].Sockets, "0.0.0.0:8080", "web")
	b.Stop()
	b.Host = "192.0.2.102"
	b.Sockets().Run("ip address flush dev eth0; ip address add " + b.Host + "/24 dev eth0")
	b.Start()
	awaitGreeting(t, w.Node("a").Sockets(), "tcp", b.Host+":8080", "web greets")
}

// wantBulk checks that a megabyte goes to a service and comes back.
func wantBulk(t *testing.T, from resident, service string) {
	t.Helper()
	conn, err := from.Dial("tcp", from.lookUp(service)+":7", expect.Timeout)
	expect.NoError(t, err)
	defer conn.Close()
	expect.NoError(t, conn.SetDeadline(time.Now().Add(expect.Timeout)))
	const size = 1 << 20
	go func() { _, _ = conn.Write(make([]byte, size)) }() // The reader sees a failure.
	_, err = io.CopyN(io.Discard, conn, size)
	expect.NoError(t, err)
}

func TestTheTunnelCarriesBulkBothWaysBehindNATAndOverANarrowPath(t *testing.T) {
	t.Parallel()
	for name, path := range map[string]rig.Path{
		"that drops in silence": {MTU: 1400, Silent: true},
		"that says so":          {MTU: 1280},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := rig.StartNetwork(t, 1)
			w.AddBehindNAT(path, "--join", tokenFor(w.Cluster, "worker"))
			var ends []resident
			for _, n := range w.Nodes {
				r := place(t, w, privateJob{name: "on-" + n.Name, node: n.Name, group: servicePort("on-"+n.Name, 7, "")})[0]
				r.Serve("0.0.0.0:7", func(conn net.Conn) { _, _ = io.Copy(conn, conn) })
				ends = append(ends, r)
			}
			// The first to call is the node that cannot reach the other.
			wantBulk(t, ends[0], "on-b")
			wantBulk(t, ends[1], "on-a")
		})
	}
}

func TestNewConnectionsAvoidADeadNodeAndARemovedOneLosesItsTunnel(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1)
	a := w.Nodes[0]
	b := w.Add("--join", tokenFor(w.Cluster, "worker"), "--node-timeout", "2s")
	db := privateJob{name: "db", count: 2, group: servicePort("db", 80, "") + "constraint {\ndistinct_hosts = true\n}"}
	instances := place(t, w, db)
	for _, r := range instances {
		greet(r.Sockets, "0.0.0.0:80", r.alloc.NodeName)
	}
	local, remote := instances[0], instances[1]
	service, localAddress := local.lookUp("db")+":80", local.address()+":80"
	remote.lookUp("db")
	awaitGreeting(t, local.Sockets, "tcp", service, "b greets")

	b.Agent.Kill()
	heal := w.Isolate(b)
	expect.Eventually(t, "the instance to go", func() bool { return len(strings.Fields(local.run("getent hosts db.all.muster").Stdout)) == 2 })
	for range 20 {
		expect.Contains(t, greeting(local.Sockets, "tcp", service), "a greets")
	}

	// Its task runs on, and still has the keys and the rules that it had.
	heal()
	awaitGreeting(t, remote.Sockets, "tcp", localAddress, "a greets")
	w.Run("node", "remove", "--force", b.Name).Exits(0)
	expect.Eventually(t, "the tunnel to go", func() bool { return len(tunnelsOf(w, a)) == 0 })
	wantNoGreeting(t, remote.Sockets, localAddress)

	b.Beside(b.Command("shutdown")).Wait().Exits(0)
	wantNothingLeft(t, b)
}

// wantNothingLeft checks that a host has no link, rule, port or mount of the private network.
func wantNothingLeft(t *testing.T, n *rig.Node) {
	t.Helper()
	left := inHost(n, "ip link; nft list ruleset; ss -Huln").Exits(0).Stdout
	mounts, err := os.ReadFile("/proc/self/mounts")
	expect.NoError(t, err)
	if strings.Contains(left, "muster") || strings.Contains(left, "UNCONN") || strings.Contains(string(mounts), n.Dir+"/") {
		t.Errorf("something is left on %s, which has:\n%s", n.Name, left)
	}
}

func TestAServiceOnTheHostsNetworkIsReachedByNameAtItsOwnPort(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	w.Submit(job{
		name: "web", script: "echo served > $NOMAD_TASK_DIR/index.html; exec busybox httpd -f -p $NOMAD_ADDR_http -h $NOMAD_TASK_DIR", count: 2,
		group: "network {\nport \"http\" {\nto = 80\n}\n}\nservice {\nname = \"web\"\nport = \"http\"\ncheck {\ntype = \"tcp\"\ninterval = \"1s\"\n}\n}",
	}.String()).Exits(0)
	client := place(t, w, privateJob{name: "client"})[0]
	client.run("for i in $(seq 10); do timeout 10 busybox wget -qO- http://web/ || exit; done").Exits(0, "served")
}

func TestANodeHoldsOnlyTheServicesThatItsTasksUse(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	var services string
	for i := range 50 {
		services += servicePort(fmt.Sprint("service-", i), 8000+i, "")
	}
	w.Submit(privateJob{name: "many", node: "a", group: services}.String()).Exits(0)
	client := place(t, w, privateJob{name: "client", node: "b"})[0]
	held := func() []string {
		var state pb.NetworkState
		content, err := os.ReadFile(w.Node("b").Dir + "/network/state.json")
		expect.NoError(t, errors.Join(err, protojson.Unmarshal(content, &state)))
		return slices.Sorted(maps.Keys(state.Services))
	}
	client.lookUp("service-3")
	client.lookUp("service-7")
	expect.Eventually(t, "two services", func() bool { return slices.Equal(held(), []string{"default/service-3", "default/service-7"}) })
	w.Run("stop", "client").Exits(0)
	expect.Eventually(t, "no service", func() bool { return len(held()) == 0 })
}

func TestDevHasThePrivateNetworkAndLeavesNoLinkOrRule(t *testing.T) {
	t.Parallel()
	host := rig.StartNetwork(t, 0).NewNode()
	web := privateJob{
		name: "web", count: 3, group: servicePort("web", 80, ""),
		script: "echo ${node.unique.name} > /local/index.html; busybox httpd -p 80 -h /local; " +
			"for i in $(seq 3000); do echo reached $(timeout 10 busybox wget -qO- http://web/) from $(cat /local/index.html); sleep 0.05; done",
	}
	cmd := rig.Command(t, "dev", "--nodes", "3", rig.File(t, "web.hcl", web.String()))
	cmd.Env = append(cmd.Env, "TMPDIR="+host.Dir)
	dev := host.Beside(cmd)
	expect.Eventually(t, "a request across nodes", func() bool { return strings.Contains(dev.Stdout(), "reached node-3 from node-1") })
	dev.Signal(syscall.SIGINT)
	dev.Wait().Exits(0)
	wantNothingLeft(t, host)
}
