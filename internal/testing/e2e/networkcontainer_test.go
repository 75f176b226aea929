package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/moby/client"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// These tests put containers on the private network. Each host has a Docker engine, with that engine's firewall rules.

func TestContainersAndProcessesReachRedisOnAnotherHostBesideDockersRules(t *testing.T) {
	t.Parallel()
	w := rig.StartNetworkWithEngines(t, 2, requireProgram(t, "redis-cli"), requireProgram(t, "redis-check-rdb"))
	a, b := w.Node("a"), w.Node("b")
	inHost(b, "iptables --policy FORWARD DROP; iptables --list-rules").Exits(0, "DOCKER")
	db := redisJob(t, "")
	db.node, db.driver = a.Name, "docker"
	db.network = "hostname = \"primary\"\nport \"redis\" {\nstatic = 7000\nto = 6379\n}"
	server := place(t, w, db)[0]

	const payload = "a-value-that-nobody-may-overhear"
	showedPayload := captureLink(t, b, payload)
	container := privateJob{name: "container", node: b.Name, driver: "docker"}
	inside := place(t, w, container)[0]
	process := privateJob{name: "process", node: b.Name}
	w.Submit(process.String()).Exits(0)
	redis(t, w, container, "db", "set", "key", payload).Exits(0, "OK")
	redis(t, w, process, "db", "get", "key").Exits(0, payload)
	if showedPayload() {
		t.Error("the link between the hosts has shown the payload")
	}

	// Its published port, its outbound access and its own name are as on the engine's bridge.
	redis(t, w, container, a.Host, "-p", "7000", "ping").Exits(0, "PONG")
	server.run("hostname; hostname -i; cat /etc/hosts").Exits(0, "primary", "10.68.", "localhost")
	w.Submit(w.Run("inspect", "db").Exits(0).Stdout).Exits(0, "unchanged")

	// Docker's named networks are as closed to it as to any other container.
	b.Sockets().Run("ip link add br-0123456789ab up type veth peer name eth1 netns " + a.Sockets().Path() + "; ip address add 198.51.100.1/24 dev br-0123456789ab")
	a.Sockets().Run("ip address add 198.51.100.2/24 dev eth1; ip link set eth1 up")
	greet(a.Sockets(), "198.51.100.2:80", "a container")
	expect.Contains(t, greeting(b.Sockets(), "tcp", "198.51.100.2:80"), "greets")
	wantNoGreeting(t, inside.Sockets, "198.51.100.2:80")

	// Its names outlive the agent.
	b.Stop()
	ping := fmt.Sprintf("nsenter --target %d --net --mount --root %s -h db ping", inside.alloc.Tasks[0].Pid, requireProgram(t, "redis-cli"))
	inHost(b, ping).Exits(0, "PONG")
	inHost(b, strings.Replace(ping, "-h db", "-h 0.db.default.all.muster", 1)).Exits(0, "PONG")

	b.Beside(b.Command("shutdown")).Wait().Exits(0)
	for _, c := range b.Engine().Containers() {
		if c.State == "running" {
			t.Errorf("after a shutdown, %s runs", c.Names)
		}
	}
}

func TestAContainerAndAProcessShareOneNetworkAndGetItBackAfterTheEngine(t *testing.T) {
	t.Parallel()
	w := rig.StartNetworkWithEngines(t, 1)
	engine := w.Nodes[0].Engine()
	mixed := privateJob{name: "mixed", group: servicePort("web", 80, "check {\ntype = \"tcp\"\ninterval = \"1s\"\n}") + fmt.Sprintf(`task "web" {
		driver = "docker"
		kill_signal = "SIGKILL"
		config {
			image = %q
			command = "sh"
			args = ["-c", "echo served > /tmp/index.html; exec httpd -f -h /tmp"]
		}
	}`, rig.Image)}
	w.Submit(mixed.String()).Exits(0)
	fetches := func() bool {
		script := "timeout 10 busybox wget -qO- http://127.0.0.1/ http://web/"
		return w.Run("exec", "--task", "main", "mixed", "--", "sh", "-c", script).Stdout == "served\nserved\n"
	}
	if !fetches() {
		t.Fatal("the process does not reach the container on its loopback and by name")
	}

	pause := "muster-" + w.AwaitRunning("mixed", 1)[0].Id
	_, err := engine.Client.ContainerKill(t.Context(), pause, client.ContainerKillOptions{})
	expect.NoError(t, err)
	w.AwaitJob("mixed", "a restart of both tasks", func(s *pb.JobStatus) bool {
		running := rig.Running(s)
		return len(running) == 1 && running[0].Tasks[0].Restarts > 0 && running[0].Tasks[1].Restarts > 0
	})
	expect.Eventually(t, "the two to share a network again", fetches)

	w.Run("stop", "mixed").Exits(0)
	expect.Eventually(t, "the containers to go", func() bool { return len(engine.Containers()) == 0 })
}

func TestWithoutRootABridgeGroupOfContainersRunsAndOneThatNeedsTheNetworkIsToldWhyNot(t *testing.T) {
	t.Parallel()
	const nobody = 65534
	engine := rig.NewEngine(t)
	engine.Flags = []string{"--group", fmt.Sprint(nobody)}
	engine.Start()
	engine.OpenToAll()
	c := rig.Empty(t)
	c.Engine = engine
	n := c.Next()
	n.User = &syscall.Credential{Uid: nobody, Gid: nobody}
	expect.NoError(t, os.Chown(n.Dir, nobody, nobody))
	n.Start()

	web := privateJob{
		name: "web", driver: "docker", script: "echo served > /tmp/index.html; exec httpd -f -h /tmp",
		network: "port \"http\" {\nstatic = 8080\nto = 80\n}", group: servicePort("web", 80, "check {\ntype = \"tcp\"\ninterval = \"1s\"\n}"),
	}
	c.Submit(web.String()).Exits(0)
	inHost(n, "busybox wget -qO- http://"+n.Host+":8080/").Exits(0, "served")

	web.name, web.network, web.group = "open", "", servicePort("open", 80, `open_to = ["partners"]`)
	c.Submit(web.String(), "--detach")
	const lack = "it needs an agent that runs as root"
	expect.Eventually(t, "the cause", func() bool { return strings.Contains(c.Run("why", "open").Stdout, lack) })
	c.Run("network", "status").Exits(0, lack)
}

func TestContainersOnTheEnginesBridgeResolveNamesWhileTheAgentIsDown(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1, "--dns", "127.0.0.1:8600")
	n := c.Nodes[0]
	text := privateJob{name: "web", driver: "docker", network: `port "http" {}`, group: "service {\nname = \"web\"\nport = \"http\"\n}"}.String()
	c.Submit(strings.Replace(text, `"bridge"`, `"host"`, 1)).Exits(0)
	lookUp := fmt.Sprintf("nsenter --target %d --net --mount --root nslookup -type=a web.service.muster", c.AwaitRunning("web", 1)[0].Tasks[0].Pid)
	inHost(n, lookUp).Exits(0, n.Host)
	n.Agent.Kill()
	inHost(n, lookUp).Exits(0, n.Host)

	n.Start()
	n.Beside(n.Command("shutdown")).Wait().Exits(0)
	if left := inHost(n, "ss -uln").Exits(0).Stdout; strings.Contains(left, ":53 ") {
		t.Errorf("after a shutdown, something still serves DNS:\n%s", left)
	}
}
