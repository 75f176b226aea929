package bench

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"
	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// These measure the private network. Both ends of each connection are in the benchmark's process, in the namespaces of two idle tasks.

const (
	// pathRounds is how many times each path is measured, in turn with the others.
	pathRounds = 7
	bulkTime   = time.Second
	roundTrips = 5000
)

// bridgeJob returns a job on one node, with a group for each of the bodies.
func bridgeJob(name, node, script string, groups ...string) string {
	text := fmt.Sprintf("job %q {\nconstraint {\nattribute = \"${node.unique.name}\"\nvalue = %q\n}\n", name, node)
	for i, body := range groups {
		text += fmt.Sprintf(`group "g%d" {
			network { mode = "bridge" }
			update { min_healthy_time = "0s" }
			%s
			task "t" {
				driver = "raw_exec"
				config {
					command = "sh"
					args    = ["-c", %q]
				}
			}
		}
		`, i, body, script)
	}
	return text + "}\n"
}

const idleScript = "exec sleep 3600"

func serviceOn(name string, port int) string {
	return fmt.Sprintf("service {\nname = %q\nport = %d\n}\n", name, port)
}

// startBridged runs a job with one idle alloc, which offers a service of its name.
func startBridged(b *testing.B, w *rig.Network, name, node string) rig.Sockets {
	w.Submit(bridgeJob(name, node, idleScript, serviceOn(name, 7))).Exits(0)
	return rig.SocketsOf(b, int(w.AwaitRunning(name, 1)[0].Tasks[0].Pid))
}

// lookUp returns the address of a name, as the job called client sees it.
func lookUp(w *rig.Network, name string) string {
	return strings.Fields(w.Run("exec", "client", "--", "getent", "hosts", name).Exits(0).Stdout)[0]
}

// path is a way from a client to a server, and what has been measured of it.
type path struct {
	name           string
	client, server rig.Sockets
	host           string
	gigabits       []float64
	trips          []time.Duration
}

func (p *path) serve() {
	p.server.Serve("0.0.0.0:7", func(conn net.Conn) { _, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}) })
	p.server.Serve("0.0.0.0:9", func(conn net.Conn) {
		buffer := make([]byte, 128<<10)
		for err := error(nil); err == nil; {
			_, err = conn.Read(buffer)
		}
	})
}

func (p *path) measure(b *testing.B) {
	conn, err := p.client.Dial("tcp", p.host+":9", expect.Timeout)
	expect.NoError(b, err)
	buffer, sent, began := make([]byte, 128<<10), 0, time.Now()
	for time.Since(began) < bulkTime {
		n, err := conn.Write(buffer)
		expect.NoError(b, err)
		sent += n
	}
	// The server closes once it has read everything.
	expect.NoError(b, conn.(*net.TCPConn).CloseWrite())
	_, err = io.ReadAll(conn)
	p.gigabits = append(p.gigabits, float64(sent)*8/time.Since(began).Seconds()/1e9)
	expect.NoError(b, errors.Join(err, conn.Close()))

	conn, err = p.client.Dial("tcp", p.host+":7", expect.Timeout)
	expect.NoError(b, err)
	defer conn.Close()
	for range roundTrips {
		began := time.Now()
		if _, err = conn.Write(buffer[:1]); err == nil {
			_, err = conn.Read(buffer[:1])
		}
		p.trips = append(p.trips, time.Since(began))
		if err != nil {
			b.Fatal(err)
		}
	}
}

// swarmPaths makes a swarm of two hosts, with three containers on an overlay network, which is not encrypted.
func swarmPaths(b *testing.B) []*path {
	ctx, w := b.Context(), rig.StartNetworkWithEngines(b, 0)
	manager, worker := w.NewNode("--join", ""), w.NewNode("--join", "")
	docker := manager.Engine().Client
	_, err := docker.SwarmInit(ctx, client.SwarmInitOptions{ListenAddr: manager.Host, AdvertiseAddr: manager.Host})
	expect.NoError(b, err)
	swarm, err := docker.SwarmInspect(ctx, client.SwarmInspectOptions{})
	expect.NoError(b, err)
	_, err = worker.Engine().Client.SwarmJoin(ctx, client.SwarmJoinOptions{
		ListenAddr: worker.Host, AdvertiseAddr: worker.Host, RemoteAddrs: []string{manager.Host}, JoinToken: swarm.Swarm.JoinTokens.Worker,
	})
	expect.NoError(b, err)
	_, err = docker.NetworkCreate(ctx, "mesh", client.NetworkCreateOptions{Driver: "overlay", Attachable: true})
	expect.NoError(b, err)

	start := func(n *rig.Node) (rig.Sockets, string) {
		docker := n.Engine().Client
		created, err := docker.ContainerCreate(ctx, client.ContainerCreateOptions{
			Config:     &container.Config{Image: rig.Image, Cmd: []string{"sleep", "3600"}},
			HostConfig: &container.HostConfig{NetworkMode: "mesh"},
		})
		expect.NoError(b, err)
		_, err = docker.ContainerStart(ctx, created.ID, client.ContainerStartOptions{})
		expect.NoError(b, err)
		found, err := docker.ContainerInspect(ctx, created.ID, client.ContainerInspectOptions{})
		expect.NoError(b, err)
		return rig.SocketsOf(b, found.Container.State.Pid), found.Container.NetworkSettings.Networks["mesh"].IPAddress.String()
	}
	from, _ := start(manager)
	near, far := &path{name: "swarm-one-host", client: from}, &path{name: "swarm-two-hosts", client: from}
	near.server, near.host = start(manager)
	far.server, far.host = start(worker)
	return []*path{near, far}
}

// BenchmarkNetworkPaths measures one TCP stream, and the round trip of one byte. The plain bridge is also the link between the hosts.
func BenchmarkNetworkPaths(b *testing.B) {
	w := rig.StartNetwork(b, 2)
	from := startBridged(b, w, "client", "a")
	near, far := startBridged(b, w, "near", "a"), startBridged(b, w, "far", "b")
	plain := rig.StartNetwork(b, 0)
	left, right := plain.NewNode("--join", ""), plain.NewNode("--join", "")
	paths := append([]*path{
		{name: "bridge", client: left.Sockets(), server: right.Sockets(), host: right.Host},
		{name: "muster-one-host", client: from, server: near, host: lookUp(w, "near")},
		{name: "muster-two-hosts", client: from, server: far, host: lookUp(w, "far")},
	}, swarmPaths(b)...)

	for _, p := range paths {
		p.serve()
	}
	for range pathRounds {
		for _, p := range paths {
			p.measure(b)
		}
	}
	for _, p := range paths {
		b.ReportMetric(slices.Sorted(slices.Values(p.gigabits))[pathRounds/2], p.name+"-Gbit/s")
		b.ReportMetric(1000*milliseconds(quantile(p.trips, 0.5)), p.name+"-µs")
	}
}

// BenchmarkNetworkChange times how long after a call to stop a job another node leads no more connections to its instance.
func BenchmarkNetworkChange(b *testing.B) {
	w := rig.StartNetwork(b, 3)
	others := w.Others(w.Leader())
	from := startBridged(b, w, "client", others[0].Name)
	// The server is there for a while after it has been told to stop, so it is the rules that refuse.
	server := bridgeJob("server", others[1].Name, "exec busybox httpd -f -p 80", serviceOn("server", 80)+`shutdown_delay = "500ms"`)
	api, random := w.Leader().Control(), newRandom()
	var delays []time.Duration
	for range 100 {
		w.Submit(server).Exits(0)
		address := lookUp(w, "server") + ":80"
		connects := func() bool {
			conn, err := from.Dial("tcp", address, time.Second)
			return err == nil && conn.Close() == nil
		}
		expect.Eventually(b, "the server", connects)
		sleepUpTo(random, 50*time.Millisecond)

		delays = append(delays, timeOf(func() {
			_, err := api.StopJob(b.Context(), &pb.StopJobRequest{Job: &pb.JobRef{Name: "server"}})
			expect.NoError(b, err)
			for connects() {
				time.Sleep(time.Millisecond)
			}
		}))
		w.AwaitJob("server", "its end", func(s *pb.JobStatus) bool { return s.Job.AllocsLive == 0 })
	}
	b.ReportMetric(milliseconds(quantile(delays, 0.5)), "p50-ms")
	b.ReportMetric(milliseconds(quantile(delays, 1)), "max-ms")
}

// BenchmarkNetworkState counts what a worker holds that uses 5 services of 5,000.
func BenchmarkNetworkState(b *testing.B) {
	w := rig.StartNetwork(b, 1)
	worker := w.Add("--join", w.Token("--role", "worker"))
	startBridged(b, w, "client", worker.Name)
	for job := range 50 {
		var services strings.Builder
		for i := range 100 {
			services.WriteString(serviceOn(fmt.Sprintf("service-%d-%d", job, i), 8000+i))
		}
		w.Submit(bridgeJob(fmt.Sprint("job-", job), "a", idleScript, services.String())).Exits(0)
	}
	for job := range 5 {
		lookUp(w, fmt.Sprintf("service-%d-0", job))
	}
	time.Sleep(settleTime)

	var state pb.NetworkState
	content, err := os.ReadFile(worker.Dir + "/network/state.json")
	expect.NoError(b, errors.Join(err, protojson.Unmarshal(content, &state)))
	rules := worker.Beside(exec.Command("nsenter", "--net="+worker.Dir+"/network/router", "nft", "list", "ruleset")).Wait().Exits(0).Stdout
	b.ReportMetric(float64(len(state.Services)), "services-held")
	b.ReportMetric(float64(strings.Count(rules, "chain service-")), "services-in-rules")
	b.ReportMetric(float64(len(state.Peers)), "tunnels")
}
