package drivertest

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

const httpPort = "network {\nport \"http\" {}\n}\n"

// checkedService returns a service that has its job's name, with a check of that type. settings go in the service.
func checkedService(checkType, settings string) string {
	return fmt.Sprintf(`
		service {
			name = "${NOMAD_JOB_NAME}"
			%s
			check {
				type = %q
				interval = "200ms"
				timeout = "20s"
			}
		}
		`, settings, checkType)
}

const onHTTPPort = `port = "http"`

// untilTold returns a script that waits for a call of tell.
func untilTold(word string) string {
	return "until [ -e $NOMAD_ALLOC_DIR/" + word + " ]; do sleep 0.1; done; "
}

// tell lets a task go on that waits in untilTold. The task may end before the command that tells it does.
func (j *job) tell(task, word string) { j.sh("touch $NOMAD_ALLOC_DIR/"+word, "--task", task) }

// instance returns the one instance of the service that has the job's name.
func (j *job) instance() *pb.Instance {
	j.t.Helper()
	var service pb.GetServiceResponse
	j.Read(&service, "service", "info", j.name)
	if len(service.Instances) != 1 {
		j.t.Fatalf("the instances are %v", service.Instances)
	}
	return service.Instances[0]
}

func (j *job) awaitHealthy() *pb.Alloc {
	j.t.Helper()
	return j.awaitAlloc("a healthy alloc", func(a *pb.Alloc) bool { return a.Health == pb.Status_healthy })
}

func TestServices(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1, "--host-network", "inner=127.0.0.0/8")
	c.Engine.AddAddress("192.0.2.55")
	for _, driver := range drivers {
		parallel(t, driver.name+"/a sibling that is down", func(t *testing.T) { testSiblingDown(t, c, driver.name) })
		parallel(t, driver.name+"/a port taken before a start", func(t *testing.T) { testPortTakenBeforeStart(t, c, driver.name) })
		parallel(t, driver.name+"/a port taken after a start", func(t *testing.T) { testPortTakenAfterStart(t, c, driver.name) })
		parallel(t, driver.name+"/a static port that is held", func(t *testing.T) { testStaticPortHeld(t, c, driver.name) })
	}
	parallel(t, "a sibling that reads the service", func(t *testing.T) { testSiblingReadsService(t, c) })
	parallel(t, "an address of its own", func(t *testing.T) { testServiceAddress(t, c) })
	parallel(t, "a network of the user's", func(t *testing.T) { testAutoAddressMode(t, c) })
	parallel(t, "a port that leads to no listener", func(t *testing.T) { testProxiedCheck(t, c, "host") })
	parallel(t, "a bridge that leads to no listener", func(t *testing.T) { testProxiedCheck(t, c, "bridge") })
	parallel(t, "a port that a sibling publishes", func(t *testing.T) { testCheckThroughSibling(t, c) })
	parallel(t, "a run whose port is taken", func(t *testing.T) { testRunLosesPort(t, c) })
	parallel(t, "a task that has another program listen", func(t *testing.T) { testDelegatedListener(t, c) })
}

// webTask returns a task that answers on the port "http".
func webTask(driver, settings string) task {
	return task{driver: driver, script: httpScript("$NOMAD_PORT_http", "hello"), config: profileOf(driver).portConfig, settings: settings}
}

func testSiblingDown(t *testing.T, c *rig.Cluster, driver string) {
	j := runService(t, c, httpPort+"restart {\nattempts = 5\ndelay = \"5m\"\ninterval = \"1h\"\n}",
		webTask(driver, checkedService("tcp", onHTTPPort)),
		task{name: "shipper", driver: rawExec, script: untilTold("crash") + "exit 1"})
	j.tell("main", "crash")
	a := j.awaitCause("task shipper: exited with code 1")
	if instance := j.instance(); !instance.Healthy || a.Health == pb.Status_healthy {
		t.Errorf("the instance is %v, and its alloc is %s", instance, a.Health)
	}
	j.stop()
}

// testSiblingReadsService covers a service of a task, and one of the group.
func testSiblingReadsService(t *testing.T, c *rig.Cluster) {
	reader := task{name: "app", driver: rawExec, script: `echo "db=[$DB]"; ` + idleScript, settings: `
		template {
			destination = "local/env"
			env = true
			splay = "0s"
			data = "{{ range nomadService (env \"NOMAD_JOB_NAME\") }}DB={{ .Address }}:{{ .Port }}{{ end }}"
		}`}
	service := checkedService("tcp", onHTTPPort)
	for _, j := range []*job{
		newJob(t, c, "service", httpPort, webTask(rawExec, service), reader).submitDetached(),
		newJob(t, c, "service", httpPort+service, webTask(rawExec, ""), reader).submitDetached(),
	} {
		j.awaitLog("db=[" + j.awaitRunning().Ports["http"] + "]")
		if a := j.awaitHealthy(); a.Tasks[1].Restarts > 1 {
			t.Errorf("the tasks are %v", a.Tasks)
		}
		j.stop()
	}
}

func testServiceAddress(t *testing.T, c *rig.Cluster) {
	j := runService(t, c, httpPort, task{
		driver: rawExec, script: httpScript("192.0.2.55:$NOMAD_PORT_http", "hello"),
		settings: checkedService("http", onHTTPPort+"\naddress = \"192.0.2.55\""),
	})
	if instance := j.instance(); instance.Address != "192.0.2.55" || !instance.Healthy {
		t.Errorf("the instance is %v", instance)
	}
	j.stop()
}

func testAutoAddressMode(t *testing.T, c *rig.Cluster) {
	subnet := netip.MustParsePrefix("198.51.100.0/24")
	options := client.NetworkCreateOptions{IPAM: &network.IPAM{Config: []network.IPAMConfig{{Subnet: subnet}}}}
	_, err := c.Engine.Client.NetworkCreate(t.Context(), "own", options)
	expect.NoError(t, err)

	j := runService(t, c, "", task{
		driver: docker, script: httpScript("8080", "hello"), config: `network_mode = "own"`, settings: checkedService("tcp", "port = 8080"),
	})
	instance := j.instance()
	if !subnet.Contains(netip.MustParseAddr(instance.Address)) || instance.Port != 8080 || !instance.Healthy {
		t.Errorf("the instance is %v", instance)
	}
	j.stop()
}

// testProxiedCheck publishes a port on loopback, where the engine's proxy accepts every connection.
func testProxiedCheck(t *testing.T, c *rig.Cluster, mode string) {
	group := fmt.Sprintf("network {\nmode = %q\nport \"http\" {\nto = 80\nhost_network = \"inner\"\n}\n}", mode)
	server := task{driver: docker, script: "trap exit TERM; busybox httpd -f -p 127.0.0.1:80 & " +
		"until wget -S 127.0.0.1 2>&1 | grep -q HTTP/; do sleep 0.1; done; echo private; " + untilTold("open") +
		"kill $!; wait; busybox nc -ll -p 80 -e true & wait"}
	if mode == "host" {
		server.config = `ports = ["http"]`
	}
	j := newJob(t, c, "service", group+checkedService("tcp", onHTTPPort), server).submitDetached()
	j.awaitLog("private")
	j.awaitCause("'s own address")
	if j.instance().Healthy {
		t.Error("it is healthy, and listens only on its own loopback")
	}

	// This server closes each connection at once, as the proxy does when it has nothing behind it.
	j.tell("main", "open")
	j.awaitHealthy()
	j.stop()
}

// testCheckThroughSibling has a task checked at the port of a proxy that starts after it.
func testCheckThroughSibling(t *testing.T, c *rig.Cluster) {
	group := fmt.Sprintf("network {\nport \"http\" { static = %d }\n}\n", nextStaticPort())
	app := task{driver: rawExec, script: idleScript, settings: checkedService("tcp", onHTTPPort)}
	proxy := webTask(docker, "lifecycle {\nhook = \"poststart\"\nsidecar = true\n}")
	proxy.name = "proxy"
	j := newJob(t, c, "service", group, app, proxy).submitDetached()
	j.awaitHealthy()
	j.stop()
}

func TestChecksOnANodeThatCannotDialItsOwnAddress(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	e.Start()
	for name, flags := range map[string][]string{"one address": nil, "every address": {"--listen", "0.0.0.0:7470"}} {
		c := e.Cluster(0)
		c.Next(append(flags, "--advertise", "203.0.113.9")...).Start()
		// The two nodes share their ports, so they take turns.
		t.Run("listening on "+name, func(t *testing.T) {
			for _, driver := range drivers {
				server := webTask(driver.name, checkedService("tcp", onHTTPPort))
				server.script = untilTold("listen") + server.script
				j := newJob(t, c, "service", httpPort, server).submitDetached()
				j.awaitCause("check ")
				j.tell("main", "listen")
				j.awaitHealthy()
				if instance := j.instance(); instance.Address != "203.0.113.9" {
					t.Errorf("the instance is %v", instance)
				}
				j.stop()
			}
		})
	}
}
