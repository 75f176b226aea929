package e2e

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"muster/internal/base/loop"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// keepVisiting has each visitor send quick and slow requests, and hold one WebSocket after another, until stop is called. Each failure is the test's.
func keepVisiting(t *testing.T, host string, visitors ...*visitor) (stop func()) {
	post := func(v *visitor, query string) func() error {
		return func() error {
			if r := v.send(http.MethodPost, "https://"+host+"/"+query, "order"); r.echo.Body != "order" {
				return errors.New(r.String())
			}
			return nil
		}
	}
	chat := func(v *visitor) func() error {
		return func() error {
			socket, err := v.openSocket(host)
			if err != nil {
				return err
			}
			defer socket.Close()
			for i := 0; i < 20 && err == nil; i++ {
				time.Sleep(50 * time.Millisecond)
				err = bounce(socket)
			}
			return err
		}
	}

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	var clients sync.WaitGroup
	var visits atomic.Int64
	for _, v := range visitors {
		for kind, visit := range map[string]func() error{
			"HTTP/2": post(v, ""), "HTTP/1.1": post(v.overHTTP1(), ""), "a slow request": post(v, "?wait=1s"), "a WebSocket": chat(v),
		} {
			clients.Go(func() {
				for isWanted := true; isWanted; isWanted = loop.Sleep(ctx, 10*time.Millisecond) {
					if err := visit(); err != nil && t.Context().Err() == nil {
						t.Errorf("%s at %s, after %d visits: %v", kind, time.Now().Format(time.StampMilli), visits.Load(), err)
						return
					}
					visits.Add(1)
				}
			})
		}
	}
	stop = func() {
		cancel()
		clients.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// The instances die at the first signal, and the job has no shutdown_delay.
func TestRolloutsDrainsAndRestartsFailNoRequest(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	visitors := []*visitor{addIngress(t, c), addIngress(t, c)}
	c.AwaitVoters(3)
	c.Submit(shop("one", 3).file(t)).Exits(0)
	for _, v := range visitors {
		v.await("https://shop.test/", "one")
	}
	stop := keepVisiting(t, "shop.test", visitors...)

	c.Submit(shop("two", 3).file(t)).Exits(0)
	c.Run("node", "drain", "b").Exits(0)
	c.Run("node", "undrain", "b").Exits(0)

	socket, err := visitors[0].openSocket("shop.test")
	expect.NoError(t, err)
	for _, n := range c.Nodes {
		n.Stop()
		expect.NoError(t, bounce(socket))
		n.Start()
		c.AwaitConnected(n)
		c.AwaitVoters(3)
	}

	// Under another binary a new proxy takes the ports, and the old one keeps its connections.
	upgraded := visitors[0].node
	old := upgraded.Proxies()
	binary, err := os.ReadFile(rig.Binary(t))
	expect.NoError(t, err)
	upgraded.Stop()
	upgraded.Program = filepath.Join(rig.TempDir(t), "muster")
	syscall.ForkLock.RLock() // A child that held the file open would keep it from being run.
	err = os.WriteFile(upgraded.Program, binary, 0o755)
	syscall.ForkLock.RUnlock()
	expect.NoError(t, err)
	upgraded.Start()
	expect.Eventually(t, "a second proxy", func() bool { return len(upgraded.Proxies()) == 2 })
	c.AwaitConnected(upgraded)
	expect.NoError(t, bounce(socket))
	socket.Close()
	expect.Eventually(t, "the end of the old proxy", func() bool { return !slices.Contains(upgraded.Proxies(), old[0]) })

	c.Run("scale", "shop", "1").Exits(0)
	c.Submit(shop("three", 1).file(t)).Exits(0)
	visitors[0].await("https://shop.test/", "three")
	c.Run("restart", "shop").Exits(0)
	stop()
}

func TestARouteThatIsAddedTakesNoRequestUntilItCanServe(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	v := addIngress(t, c)
	version := func(answer string, routes ...string) string {
		return site{job: job{name: "shop", update: "canary = 1"}, answer: answer, routes: routes}.file(t)
	}
	c.Submit(version("old", hosts("*.shop.test"))).Exits(0)
	v.await("https://www.shop.test/", "old")
	stop := keepVisiting(t, "www.shop.test", v)
	c.Submit(version("new", hosts("*.shop.test", "www.shop.test"))).Exits(4)
	c.Submit(site{job: job{name: "unplaced", job: constraint("node.unique.name", "z")}, routes: []string{hosts("www.shop.test") + `path = "/api"`}}.file(t)).Exits(3)
	v.await("https://www.shop.test/api", "old")
	c.Run("promote", "shop").Exits(0)
	v.await("https://www.shop.test/api", "new")
	stop()
}

func TestARollbackTakesNoHostFromAnotherNamespace(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	broken := newToggle(t)
	version := func(host, healthyAfter string) string {
		return job{
			name: "shop", script: broken.crashesWhileOn() + " # " + host, update: "canary = 0\nauto_revert = true\nmin_healthy_time = \"" + healthyAfter + `"`,
			group: "restart {\nattempts = 0\n}\n" + servicePort("shop", 80, "ingress {\n"+hosts(host)+"}"),
		}.String()
	}
	c.Submit(version("shop.test", "0s")).Exits(0)
	c.Submit(version("moved.test", "4m"), "--detach").Exits(0)
	rival := site{job: job{name: "rival", job: `namespace = "team"`}, routes: []string{hosts("shop.test")}}.file(t)
	expect.Eventually(t, "the host to be free", func() bool { return c.Submit(rival).Code == 0 })
	broken.on()
	expect.Eventually(t, "the refusal", func() bool { return strings.Contains(c.Run("events", "shop").Stdout, "cannot roll back to version") })
}

func TestTheIngressTakesATableOfAnySize(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	v := addIngress(t, c)
	// Together these instances have more hosts than fit in one gRPC message of the usual size.
	large := site{job: job{name: "shop", count: 8, task: "resources {\ncpu = 10\nmemory = 64\n}"}}
	name := func(block, i int) string {
		return fmt.Sprintf("%[3]s.%[3]s.%[3]s.%[1]d-%[2]d.test", block, i, strings.Repeat("x", 63))
	}
	for block := range 30 {
		var names []string
		for i := range 100 {
			names = append(names, name(block, i))
		}
		large.routes = append(large.routes, hosts(names...)+`tls = "off"`)
	}
	c.Submit(large.file(t)).Exits(0)
	v.node.Stop()
	pid := v.node.Proxies()[0]
	expect.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	expect.Eventually(t, "the proxy's end", func() bool { return !rig.Alive(pid) })
	v.node.Start()
	v.await("http://"+name(0, 0), "shop")
}

func TestAnInstanceIsStoppedWhenItsDrainTimeoutHasPassed(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	v := addIngress(t, c)
	c.Submit(site{job: job{name: "shop"}, routes: []string{hosts("shop.test") + `drain_timeout = "1s"`}}.file(t)).Exits(0)
	v.await("https://shop.test/", "shop")
	socket, err := v.openSocket("shop.test")
	expect.NoError(t, err)
	defer socket.Close()
	c.Run("stop", "shop").Exits(0)
	if bounce(socket) == nil {
		t.Error("the instance is still there")
	}
}

func TestTheIngressServesWithNoLeader(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	leader := c.Nodes[0]
	v := addIngress(t, c, "--join", tokenFor(c, "worker"))
	c.Submit(shop("shop", 2).file(t)).Exits(0)
	v.await("https://shop.test/", "shop")
	leader.Agent.Kill()
	v.overHTTP1().want("https://shop.test/", http.StatusOK)

	// A proxy that dies is started again by its agent. If both are gone, the next have the copy on disk.
	killProxy := func() {
		pid := v.node.Proxies()[0]
		expect.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
		expect.Eventually(t, "the proxy's end", func() bool { return !rig.Alive(pid) })
	}
	killProxy()
	v.overHTTP1().await("https://shop.test/", "shop")
	v.node.Stop()
	killProxy()
	v.node.Launch()
	v.overHTTP1().await("https://shop.test/", "shop")

	// Without its flags the node has no ingress.
	leader.Start()
	v.node.Stop()
	v.node.Flags = nil
	v.node.Start()
	expect.Eventually(t, "the proxy's end", func() bool { return len(v.node.Proxies()) == 0 })
}
