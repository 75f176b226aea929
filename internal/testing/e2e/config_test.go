package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"muster/internal/testing/rig"
)

func TestFlagsBeatVariablesWhichBeatTheConfigFile(t *testing.T) {
	t.Parallel()
	t.Run("good", func(t *testing.T) {
		c := rig.Start(t, 1)
		n := c.Next()
		config := rig.File(t, "muster.hcl", strings.ReplaceAll(fmt.Sprintf("\ufeff"+`name = "not-this"
listen = %q
join = %q
class = "nor-this"
datacenter = west
memory = 1234
allow = ["raw_exec"]
label = { rack = 7, "owner" = "Zoë" }
log-format = "json"
`, n.Address(), c.Token()), "\n", "\r\n"))
		cmd := n.Command("agent", "--config", config, "--name", n.Name)
		cmd.Env = append(cmd.Env, "MUSTER_NAME=nor-that", "MUSTER_CLASS=big")
		n.Agent = rig.Spawn(t, cmd)
		c.AwaitConnected(n)
		c.Run("node", "status", n.Name).Exits(0, "big", "west", "/1234 MiB", "owner=Zoë rack=7", "raw_exec")
		for line := range strings.Lines(n.Log()) {
			if !json.Valid([]byte(line)) {
				t.Errorf("a line of the log is not JSON: %s", line)
			}
		}
	})
	for text, want := range map[string]string{
		"\ndatacentre = \"x\"":  `muster.hcl:2: there is no setting "datacentre"; did you mean "datacenter"?`,
		"node_timeout = 5":      "muster.hcl:1: node_timeout must be a duration",
		"name = [\"a\", \"b\"]": "muster.hcl:1: name takes one value",
		"server {\n}":           "muster.hcl:1",
		"cpu = 1 + 2":           "not a plain value",
	} {
		rig.NewNode(t, "x").Run("agent", "--config", rig.File(t, "muster.hcl", text)).Exits(2, want)
	}
}
