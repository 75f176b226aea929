package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"muster/internal/base/freeport"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// addDNSNode adds a node that serves DNS, and returns the address at which it does.
func addDNSNode(t *testing.T, c *rig.Cluster) (address string) {
	address, err := freeport.Pair()
	expect.NoError(t, err)
	c.Add("--dns", address)
	return address
}

// srvPorts returns the ports in a name's SRV records, in order.
func srvPorts(t *testing.T, server, name string) (ports []uint32) {
	t.Helper()
	client := dns.Client{Timeout: expect.Timeout}
	reply, _, err := client.Exchange(new(dns.Msg).SetQuestion(name+".", dns.TypeSRV), server)
	expect.NoError(t, err)
	for _, record := range reply.Answer {
		ports = append(ports, uint32(record.(*dns.SRV).Port))
	}
	slices.Sort(ports)
	return ports
}

// awaitPorts waits until a name has n SRV records, and returns their ports.
func awaitPorts(t *testing.T, server, name string, n int) (ports []uint32) {
	t.Helper()
	expect.Eventually(t, fmt.Sprintf("%d instances of %s", n, name), func() bool {
		ports = srvPorts(t, server, name)
		return len(ports) == n
	})
	return ports
}

func TestDiscoveryFollowsHealth(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	dir := rig.TempDir(t)
	server := addDNSNode(t, c)
	c.Submit(job{name: "web", count: 2, script: sleep, group: `
		network {
			port "http" {}
		}
		service {
			name = "${NOMAD_JOB_NAME}"
			port = "http"
			tags = ["n${NOMAD_ALLOC_INDEX}"]
			meta { node = "${node.unique.name}" }
			weights { passing = 7 }
			check {
				type     = "script"
				command  = "test"
				args     = ["!", "-e", "` + dir + `/sick${NOMAD_ALLOC_INDEX}"]
				interval = "20ms"
			}
		}
		service {
			name     = "outside"
			provider = "nomad"
			address  = "192.0.2.1"
			port     = "5432"
		}`}.String()).Exits(0)

	both := awaitPorts(t, server, "web.service.consul", 2)
	for _, i := range instancesOf(c, "web") {
		onItsNode := i.Address == c.Node(i.NodeName).Host && slices.Contains(both, i.Port) && i.Meta["node"] == i.NodeName
		asDeclared := i.Job == "web" && i.Namespace == "default" && i.Datacenter == "dc1" && i.Weight == 7
		if !i.Healthy || !onItsNode || !asDeclared {
			t.Errorf("an instance is %v", i)
		}
	}
	c.Run("service", "info", "outside").Exits(0, "192.0.2.1:5432")
	c.Run("service", "info", "wbe").Exits(1, `did you mean "web"?`)

	expect.NoError(t, os.WriteFile(dir+"/sick0", nil, 0o644))
	left := awaitPorts(t, server, "web.service.muster", 1)
	if !slices.Equal(left, srvPorts(t, server, "n1.web.service.muster")) {
		t.Errorf("port %d is left, which is not that of the healthy instance", left)
	}
	c.Run("service", "list").Exits(0, "1 of 2", "n0, n1")
	c.Run("service", "info", "web").Exits(0, "unhealthy", "does not pass")

	c.Nodes[0].Crash()
	expect.Eventually(t, "the loss of the leader", func() bool {
		return strings.Contains(c.Nodes[1].Agent.Stderr(), "no session with the leader")
	})
	if ports := srvPorts(t, server, "web.service.muster"); len(ports) != 1 {
		t.Errorf("with no leader, DNS has the ports %d", ports)
	}
}

func TestCanariesHaveTheirOwnTagsUntilTheyArePromoted(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	web := job{
		name:   "web",
		script: sleep,
		update: "canary = 1",
		group:  "service {\nname = \"web\"\ntags = [\"live\"]\ncanary_tags = [\"trial\"]\ncanary_meta { k = \"new\" }\n}",
	}
	tags := func() (all []string) {
		for _, i := range instancesOf(c, "web") {
			all = append(all, i.Tags[0]+i.Meta["k"])
		}
		return slices.Sorted(slices.Values(all))
	}
	c.Submit(web.String()).Exits(0)
	web.script += "1"
	c.Submit(web.String()).Exits(4)
	expect.Contains(t, fmt.Sprint(tags()), "[live trialnew]")
	c.Run("promote", "web").Exits(0)
	expect.Contains(t, fmt.Sprint(tags()), "[live]")
	c.Run("stop", "web").Exits(0)
	c.Run("service", "list").Exits(0, "There are no services")
}

// The task asks the cluster about itself at the moment at which it is told to stop.
func TestAnInstanceLeavesBeforeItIsStopped(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	dir := rig.TempDir(t)
	ask := fmt.Sprintf("%s service info web --data-dir %s >/dev/null 2>&1; echo $? >> %s/found", rig.Binary(t), c.Nodes[0].Dir, dir)
	script := "trap '" + ask + "; exit' TERM; echo >> " + dir + "/up; sleep 900 & wait"
	c.Submit(job{name: "web", script: script, task: `
		kill_signal  = "SIGTERM"
		kill_timeout = "30s"
		service {
			name = "web"
			check {
				type     = "script"
				command  = "test"
				args     = ["-e", "` + dir + `/found", "-o", "!", "-e", "` + dir + `/sick"]
				interval = "20ms"
				check_restart {
					limit = 1
					grace = "0s"
				}
			}
		}`}.String()).Exits(0)
	expect.Eventually(t, "the first trap", func() bool { return len(linesIn(dir+"/up")) == 1 })
	expect.NoError(t, os.WriteFile(dir+"/sick", nil, 0o644))
	expect.Eventually(t, "the second trap", func() bool { return len(linesIn(dir+"/up")) == 2 })
	expect.Eventually(t, "its return to discovery", func() bool { return c.Run("service", "info", "web").Code == 0 })
	c.Run("stop", "web").Exits(0)
	expect.Contains(t, fmt.Sprint(linesIn(dir+"/found")), "[1 1]")
}

func TestServicesAndTheirInstancesComeInPages(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	const services = "service { name = \"web\" }\nservice { name = \"api\" }"
	c.Submit(job{name: "web", script: sleep, count: 3, group: services}.String()).Exits(0)
	api := c.Nodes[0].Control()

	var names, ids []string
	for token, first := "", true; first || token != ""; first = false {
		page, err := api.ListServices(t.Context(), &pb.ListServicesRequest{PageSize: 1, PageToken: token})
		expect.NoError(t, err)
		names = append(names, page.Services[0].Name)
		token = page.NextPageToken
	}
	for token, first := "", true; first || token != ""; first = false {
		page, err := api.GetService(t.Context(), &pb.GetServiceRequest{Name: "web", PageSize: 1, PageToken: token})
		expect.NoError(t, err)
		ids = append(ids, page.Instances[0].Id)
		token = page.NextPageToken
	}
	if !slices.Equal(names, []string{"api", "web"}) || len(slices.Compact(ids)) != 3 || !slices.IsSorted(ids) {
		t.Errorf("the pages had the services %v, and the instances %v", names, ids)
	}
}
