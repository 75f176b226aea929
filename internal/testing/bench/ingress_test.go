package bench

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

const (
	ingressClients = 64
	ingressRounds  = 15
	ingressRound   = time.Second
	measuredHost   = "shop.test"
)

// entrance is one way to the instance.
type entrance struct {
	name, address string
	hasTLS        bool
	pid           int // of the proxy, if there is one

	rates, tails, memory []float64
}

// converse sends one request after another over a connection, until a time, and returns how long each took.
func (e *entrance) converse(until time.Time) (times []time.Duration, err error) {
	conn, err := net.Dial("tcp", e.address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if e.hasTLS {
		conn = tls.Client(conn, &tls.Config{ServerName: measuredHost, InsecureSkipVerify: true})
	}
	request, answers := []byte("GET /?short HTTP/1.1\r\nHost: "+measuredHost+"\r\nUser-Agent: bench\r\n\r\n"), bufio.NewReader(conn)
	for len(times) == 0 || time.Now().Before(until) {
		began := time.Now()
		if _, err := conn.Write(request); err != nil {
			return nil, err
		}
		response, err := http.ReadResponse(answers, nil)
		if err != nil {
			return nil, err
		}
		_, err = io.Copy(io.Discard, response.Body)
		response.Body.Close()
		if err != nil || response.StatusCode != http.StatusOK {
			return nil, fmt.Errorf("%s: %s, %w", e.name, response.Status, err)
		}
		times = append(times, time.Since(began))
	}
	return times, nil
}

func (e *entrance) measureRound(b *testing.B) {
	times := make([][]time.Duration, ingressClients)
	until := time.Now().Add(ingressRound)
	var clients sync.WaitGroup
	for i := range times {
		clients.Go(func() {
			var err error
			if times[i], err = e.converse(until); err != nil {
				b.Error(err)
			}
		})
	}
	clients.Wait()
	all := slices.Concat(times...)
	e.rates = append(e.rates, float64(len(all))/ingressRound.Seconds())
	e.tails = append(e.tails, milliseconds(quantile(all, 0.99)))
	e.memory = append(e.memory, pssBytes(e.pid)/(1<<20))
}

// siteJob returns a job with one instance, and routes for some hosts.
func siteJob(b *testing.B, tlsMode string, hosts []string) string {
	var blocks string
	for some := range slices.Chunk(hosts, 100) {
		blocks += fmt.Sprintf("ingress {\ntls = %q\nhosts = [\"%s\"]\n}\n", tlsMode, strings.Join(some, `", "`))
	}
	return fmt.Sprintf(`job "shop" {
group "app" {
update { min_healthy_time = "0s" }
network {
port "http" {}
}
service {
port = "http"
%s}
task "main" {
driver = "raw_exec"
%s
}
}
}`, blocks, rig.SiteConfig(b))
}

// startTraefik has Traefik lead the same hosts to an instance.
func startTraefik(b *testing.B, hosts []string, instance string, hasTLS bool) *entrance {
	program, err := exec.LookPath("traefik")
	expect.SkipUnless(b, err == nil, "traefik")
	var routes strings.Builder
	fmt.Fprintf(&routes, "[[http.services.shop.loadBalancer.servers]]\nurl = \"http://%s\"\n", instance)
	for i, host := range hosts {
		fmt.Fprintf(&routes, "[http.routers.r%d]\nrule = \"Host(`%s`)\"\nservice = \"shop\"\n", i, host)
		if hasTLS {
			fmt.Fprintf(&routes, "[http.routers.r%d.tls]\n", i)
		}
	}
	address := rig.NewHost() + ":7490"
	cmd := exec.Command(program, "--global.checkNewVersion=false", "--global.sendAnonymousUsage=false",
		"--entryPoints.web.address="+address, "--providers.file.filename="+rig.File(b, "routes.toml", routes.String()))
	cmd.Dir = rig.TempDir(b)
	cmd.Env = []string{}
	return &entrance{name: "traefik", address: address, hasTLS: hasTLS, pid: rig.Spawn(b, cmd).Pid()}
}

// BenchmarkIngress measures Muster's ingress, Traefik and no proxy in turns, in front of one instance. Each figure is the median of the rounds.
func BenchmarkIngress(b *testing.B) {
	for _, trial := range []struct {
		routes int
		tls    string
	}{{routes: 1, tls: "off"}, {routes: 1, tls: "auto"}, {routes: 10_000, tls: "off"}} {
		b.Run(fmt.Sprintf("routes=%d/tls=%s", trial.routes, trial.tls), func(b *testing.B) {
			hosts := []string{measuredHost}
			for i := 1; i < trial.routes; i++ {
				hosts = append(hosts, fmt.Sprintf("site-%d.test", i))
			}
			muster := &entrance{name: "muster", address: rig.NewHost() + ":7490", hasTLS: trial.tls != "off"}
			flag := "--ingress-http"
			if muster.hasTLS {
				flag = "--ingress-https"
			}
			c := rig.Start(b, 1, flag, muster.address)
			c.Submit(siteJob(b, trial.tls, hosts)).Exits(0)
			muster.pid = c.Nodes[0].Proxies()[0]
			instance := c.AwaitRunning("shop", 1)[0].Ports["http"]
			compareEntrances(b, muster, startTraefik(b, hosts, instance, muster.hasTLS), &entrance{name: "direct", address: instance})
		})
	}
}

func compareEntrances(b *testing.B, entrances ...*entrance) {
	for _, e := range entrances {
		expect.Eventually(b, "an answer through "+e.name, func() bool {
			_, err := e.converse(time.Now())
			return err == nil
		})
	}
	for range ingressRounds {
		for _, e := range entrances {
			e.measureRound(b)
		}
	}
	median := func(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
	for _, e := range entrances {
		b.ReportMetric(median(e.rates), e.name+"-requests/s")
		b.ReportMetric(median(e.tails), e.name+"-p99-ms")
		if e.pid != 0 {
			b.ReportMetric(median(e.memory), e.name+"-MiB")
		}
	}
}
