package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestAGroupWithPeersReachesOnlyThoseAndOnlyThoseReachIt(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 2)
	start := func(name, node, peers string) resident {
		r := place(t, w, privateJob{name: name, node: node, network: peers, group: servicePort(name, 80, "")})[0]
		greet(r.Sockets, "0.0.0.0:80", name)
		return r
	}
	proxy := start("proxy", "a", "")
	api := start("api", "b", `peers = ["proxy/app", "db/*"]`)
	db := start("db", "a", `peers = ["api/app"]`)
	bystander := start("bystander", "b", "")

	for _, way := range [][2]resident{{proxy, api}, {api, proxy}, {api, db}, {db, api}, {db, db}, {bystander, proxy}} {
		from, to := way[0], way[1]
		expect.Contains(t, greeting(from.Sockets, "tcp", from.lookUp(to.job.name)+":80"), to.job.name+" greets")
	}
	for _, way := range [][2]resident{{proxy, db}, {db, proxy}, {bystander, api}, {bystander, db}, {api, bystander}} {
		from, to := way[0], way[1]
		if address := from.lookUp(to.job.name); address != "" {
			t.Errorf("%s can look %s up", from.job.name, to.job.name)
		}
		wantNoGreeting(t, from.Sockets, to.address()+":80")
	}
	wantNoGreeting(t, bystander.Sockets, api.lookUp("db")+":80")
}

func TestAGroupWithNoOutboundAccessReachesAndLooksUpOnlyThePrivateNetwork(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1)
	a, outsider := w.Nodes[0], w.NewNode()
	greet(outsider.Sockets(), "0.0.0.0:80", "the world")
	greet(a.Sockets(), "0.0.0.0:80", "the host")
	open := place(t, w, privateJob{name: "open", group: servicePort("open", 80, "")})[0]
	greet(open.Sockets, "0.0.0.0:80", "open")
	enclosed := place(t, w, privateJob{name: "enclosed", network: "outbound = false\nport \"http\" {\nstatic = 8080\n}"})[0]
	greet(enclosed.Sockets, "0.0.0.0:8080", "enclosed")

	for _, address := range []string{outsider.Host + ":80", a.Host + ":80"} {
		expect.Contains(t, greeting(open.Sockets, "tcp", address), "greets")
		expect.Contains(t, greeting(enclosed.Sockets, "tcp", address), "connection refused")
	}
	expect.Contains(t, greeting(enclosed.Sockets, "tcp", enclosed.lookUp("open")+":80"), "open greets")
	expect.Contains(t, greeting(outsider.Sockets(), "tcp", a.Host+":8080"), "enclosed greets")
	// The host has no name server in reach, so a query that is passed on fails.
	enclosed.run("busybox nslookup -type=a outside.example.").Exits(1, "NXDOMAIN")
	open.run("busybox nslookup -type=a outside.example.").Exits(1, "SERVFAIL")
}

func TestAConfinedNamespaceCannotGetRoundTheWallsThroughTheHost(t *testing.T) {
	t.Parallel()
	w := rig.StartNetworkWithEngines(t, 1)
	a := w.Nodes[0]
	db := place(t, w, privateJob{name: "db", network: "port \"p\" {\nstatic = 7000\n}", group: servicePort("db", 80, `address_mode = "alloc"`)})[0]
	greet(db.Sockets, "0.0.0.0:80", "db")
	greet(db.Sockets, "0.0.0.0:7000", "db")
	ways := []string{db.address() + ":80", db.lookUp("db") + ":80", db.address() + ":7000"}

	token := tokenFor(w.Cluster, "operator", "--namespace", "tenant")
	submit := func(text string) rig.Result {
		cmd := rig.Command(t, "run", rig.File(t, "job.hcl", text))
		cmd.Env = append(cmd.Env, "MUSTER_TOKEN="+token, "MUSTER_ADDR="+a.Address())
		return a.Beside(cmd).Wait()
	}
	for _, driver := range []string{"exec", "docker"} {
		submit(strings.Replace(privateJob{name: driver, namespace: "tenant", driver: driver}.String(), `"bridge"`, `"host"`, 1)).Exits(0)
		var status pb.JobStatus
		w.Read(&status, "status", "--namespace", "tenant", driver)
		from := rig.SocketsOf(t, int(rig.Running(&status)[0].Tasks[0].Pid))
		expect.Contains(t, greeting(from, "tcp", a.Host+":7000"), "db greets")
		for _, address := range ways {
			wantNoGreeting(t, from, address)
		}
	}

	// Nor does the agent connect there on its behalf.
	check := fmt.Sprintf("address = %q\ncheck {\ntype = \"tcp\"\ninterval = \"1s\"\ntimeout = \"1s\"\non_update = \"ignore\"\n}", db.address())
	submit(privateJob{name: "prober", namespace: "tenant", group: servicePort("prober", 80, check)}.String()).Exits(0)
	expect.Eventually(t, "the check to fail", func() bool {
		var status pb.JobStatus
		w.Read(&status, "status", "--namespace", "tenant", "prober")
		checks := rig.Running(&status)[0].Checks
		return len(checks) == 1 && !checks[0].Passing && checks[0].Output != ""
	})
}

func TestANodeThatIsOutOfTouchCannotReachTheNextHolderOfAnAddress(t *testing.T) {
	t.Parallel()
	w := rig.StartNetwork(t, 1)
	a := w.Nodes[0]
	b := w.Add("--join", tokenFor(w.Cluster, "worker"))
	w.Submit(privateJob{name: "neighbour", node: a.Name}.String()).Exits(0)
	first := place(t, w, privateJob{name: "first", node: a.Name, group: servicePort("first", 80, "")})[0]
	greet(first.Sockets, "0.0.0.0:80", "first")
	client := place(t, w, privateJob{name: "client", node: b.Name})[0]
	address := client.lookUp("first.all.muster")
	expect.Contains(t, greeting(client.Sockets, "tcp", address+":80"), "first greets")

	b.Stop()
	w.Run("stop", "first").Exits(0)
	// This stands for the 250 allocs after which the address would come round again.
	a.Stop()
	var state pb.NetworkState
	content, err := os.ReadFile(a.Dir + "/network/state.json")
	expect.NoError(t, errors.Join(err, protojson.Unmarshal(content, &state)))
	state.LastAddress = netip.MustParseAddr(address).Prev().String()
	expect.NoError(t, os.WriteFile(a.Dir+"/network/state.json", []byte(protojson.Format(&state)), 0o600))
	a.Start()

	next := place(t, w, privateJob{name: "next", namespace: "strangers", node: a.Name, group: servicePort("next", 80, "")})[0]
	greet(next.Sockets, "0.0.0.0:80", "next")
	expect.Contains(t, next.address(), address)
	wantNoGreeting(t, client.Sockets, address+":80")

	b.Start()
	friend := place(t, w, privateJob{name: "friend", namespace: "strangers", node: b.Name})[0]
	awaitGreeting(t, friend.Sockets, "tcp", friend.lookUp("next")+":80", "next greets")
	wantNoGreeting(t, client.Sockets, address+":80")
}
