package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// fetchPage returns the body of a response with status 200, and an error for any other.
func fetchPage(client *http.Client, url string) (string, error) {
	response, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %s", response.Status, body)
	}
	return string(body), err
}

func TestTheProxyExampleLosesNoRequestInARollout(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 2)
	run := func(message string) {
		c.Run("run", "../../../examples/proxy.hcl", "--var", "image="+rig.Image, "--var", "message="+message).Exits(0)
	}
	c.Run("var", "put", "nomad/jobs/shop", `password=it's "open-sesame"`).Exits(0)
	run("before")
	var url string
	for _, a := range c.AwaitRunning("shop", 4) {
		if strings.Contains(a.Slot, "proxy") {
			url = "http://" + c.Node(a.NodeName).Host + ":8080/"
		}
	}
	client := c.Engine.HTTP()
	shows := func(message string) func() bool {
		return func() bool {
			text, _ := fetchPage(client, url)
			return strings.HasPrefix(text, message) && strings.Contains(text, "has 18 characters")
		}
	}
	expect.Eventually(t, "the first page", shows("before"))

	ctx, stop := context.WithCancel(t.Context())
	var load sync.WaitGroup
	defer load.Wait()
	defer stop()
	for range 2 {
		load.Go(func() {
			served := 0
			ticks := time.Tick(10 * time.Millisecond)
			for ctx.Err() == nil {
				if text, err := fetchPage(client, url); err != nil || !strings.Contains(text, "has 18 characters") {
					t.Errorf("request %d was lost: %q, %v", served+1, text, err)
					return
				}
				served++
				<-ticks
			}
			t.Logf("one client was served %d times", served)
		})
	}
	run("after")
	if !shows("after")() {
		t.Error("the rollout is over, and the page is not the new one")
	}
	stop()
	wantOnlyInSecrets(t, c, "open-sesame")
}

func TestContainersFindServicesByName(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1, "--dns", "127.0.0.1:8600")
	container := func(script, group string) string {
		index := templateBlock("local/page", "{{ keyOrDefault `nomad/jobs/web/page` `one` }}\n", `change_mode = "noop"`)
		config := fmt.Sprintf(`config {
image = %q
init = true
volumes = ["local/page:/www/index.html"]
command = "sh"
args = ["-c", %q]
}`, rig.Image, script)
		return strings.Replace(job{name: "web", group: group, task: index}.with(config), "raw_exec", "docker", 1)
	}
	c.Submit(container("httpd -p 80 -h /www; while :; do wget -qO- http://web.service.consul./; sleep 0.1; done", `
		service {
			name         = "web"
			port         = "80"
			address_mode = "driver"
		}`)).Exits(0)
	prints := func(text string) {
		expect.Eventually(t, "the page "+text, func() bool {
			return strings.Contains(c.Run("logs", "web", "--raw").Stdout, text+"\n")
		})
	}
	prints("one")
	if i := instancesOf(c, "web")[0]; i.Address == c.Nodes[0].Host || i.Port != 80 {
		t.Errorf("the instance is not at its container's address: %v", i)
	}

	c.Nodes[0].Stop()
	c.Nodes[0].Start()
	c.AwaitConnected(c.Nodes[0])
	c.Run("var", "put", "nomad/jobs/web", "page=two").Exits(0)
	prints("two")
}
