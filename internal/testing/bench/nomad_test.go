package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// nomad is a Nomad cluster, which is measured too when NOMAD_BIN names its binary. Each node is a server
// and a client, with default timers.
type nomad struct {
	b      *testing.B
	hosts  []string
	dirs   []string
	agents []*rig.Process
}

// nomadConfig lifts the limits on capacity, and turns off all that would call
// out: the update check, the probes for clouds, and Consul, Vault and Docker.
const nomadConfig = `
name                 = "%[1]s"
bind_addr            = "%[1]s"
data_dir             = "%[2]s/data"
disable_update_check = true
advertise {
  http = "%[1]s"
  rpc  = "%[1]s"
  serf = "%[1]s"
}
server {
  enabled          = true
  bootstrap_expect = %[3]d
  server_join { retry_join = %[4]s }
}
client {
  enabled           = true
  network_interface = "lo"
  cpu_total_compute = 1000000
  memory_total_mb   = 1000000
  gc_max_allocs     = 10000
  options = {
    "driver.allowlist"     = "raw_exec"
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
  }
}
consul {
  address          = "unix://%[2]s/absent"
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
plugin "docker" {
  config { endpoint = "unix://%[2]s/absent" }
}
plugin "raw_exec" {
  config { enabled = true }
}
`

// launchNomad starts the agents, and does not wait for the cluster to be up.
func launchNomad(b *testing.B, nodes int) *nomad {
	b.Helper()
	b.ReportMetric(0, "ns/op")
	if found := nomadCgroups(); len(found) > 0 {
		b.Skipf("%s exists, so this host may run a Nomad of its own", found[0])
	}
	b.Cleanup(func() { expect.Eventually(b, "Nomad's cgroups to empty", removeNomadCgroups) })
	n := &nomad{b: b}
	for range nodes {
		n.hosts = append(n.hosts, rig.NewHost())
		n.dirs = append(n.dirs, rig.TempDir(b))
	}
	for i, host := range n.hosts {
		peers, _ := json.Marshal(slices.Delete(slices.Clone(n.hosts), i, i+1))
		config := rig.File(b, "agent.hcl", fmt.Sprintf(nomadConfig, host, n.dirs[i], nodes, peers))
		// In namespaces of its own, the agent's tasks and mounts end with it.
		cmd := exec.Command("unshare", "--pid", "--fork", "--kill-child", "--mount-proc",
			os.Getenv("NOMAD_BIN"), "agent", "-config", config)
		cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + n.dirs[i]}
		n.agents = append(n.agents, rig.Spawn(b, cmd))
	}
	return n
}

func startNomad(b *testing.B, nodes int) *nomad {
	b.Helper()
	n := launchNomad(b, nodes)
	expect.Eventually(b, "Nomad's nodes", func() bool {
		var list []struct{ Status string }
		err := n.call(http.MethodGet, "nodes", nil, &list)
		notReady := func(node struct{ Status string }) bool { return node.Status != "ready" }
		return err == nil && len(list) == nodes && !slices.ContainsFunc(list, notReady)
	})
	return n
}

func nomadCgroups() []string {
	v1, _ := filepath.Glob("/sys/fs/cgroup/*/nomad")
	v2, _ := filepath.Glob("/sys/fs/cgroup/nomad.slice")
	return append(v1, v2...)
}

// removeNomadCgroups removes what it can, and reports whether there was nothing left to remove.
func removeNomadCgroups() (gone bool) {
	var dirs []string
	for _, top := range nomadCgroups() {
		_ = filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil
		})
	}
	for _, dir := range slices.Backward(dirs) {
		_ = os.Remove(dir) // If it still holds a process, the caller tries again.
	}
	return len(dirs) == 0
}

func (n *nomad) call(method, path string, body []byte, into any) error {
	req, err := http.NewRequestWithContext(n.b.Context(), method, "http://"+n.hosts[0]+":4646/v1/"+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := (&http.Client{Transport: noProxyTransport}).Do(req)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s %s: %s: %s", method, path, response.Status, text)
	}
	return json.Unmarshal(text, into)
}

var noProxyTransport = &http.Transport{}

// submit has the file parsed before the clock starts, although Muster's time includes parsing.
func (n *nomad) submit(j job) (began time.Time) {
	n.b.Helper()
	j.group += "\nephemeral_disk { size = 10 }"
	j.task += "\nlogs {\nmax_files = 1\nmax_file_size = 1\n}"
	file, _ := json.Marshal(map[string]string{"JobHCL": j.String()})
	expect.Eventually(n.b, "Nomad to take "+j.name, func() bool {
		var parsed json.RawMessage
		if err := n.call(http.MethodPost, "jobs/parse", file, &parsed); err != nil {
			return false
		}
		began = time.Now()
		return n.call(http.MethodPut, "jobs", fmt.Appendf(nil, `{"Job": %s}`, parsed), &struct{}{}) == nil
	})
	return began
}

func (n *nomad) stop(name string) {
	n.b.Helper()
	expect.NoError(n.b, n.call(http.MethodDelete, "job/"+name, nil, &struct{}{}))
	expect.Eventually(n.b, name+" to stop", func() bool {
		var allocs []struct{ ClientStatus string }
		err := n.call(http.MethodGet, "job/"+name+"/allocations", nil, &allocs)
		live := func(a struct{ ClientStatus string }) bool {
			return a.ClientStatus == "pending" || a.ClientStatus == "running"
		}
		return err == nil && !slices.ContainsFunc(allocs, live)
	})
}

func (n *nomad) awaitDeployed(name string) {
	n.b.Helper()
	expect.Eventually(n.b, "the deployment of "+name, func() bool {
		var deployment struct{ Status string }
		err := n.call(http.MethodGet, "job/"+name+"/deployment", nil, &deployment)
		return err == nil && deployment.Status == "successful"
	})
}

func (n *nomad) pids() (pids []int) {
	for _, agent := range n.agents {
		pids = append(pids, rig.Descendants(agent.Pid())...)
	}
	return pids
}

// logBytes counts the blocks in use, because the file is sparse and grows in large steps.
func (n *nomad) logBytes() int {
	var stat syscall.Stat_t
	expect.NoError(n.b, syscall.Stat(filepath.Join(n.dirs[0], "data", "server", "raft", "raft.db"), &stat))
	return int(stat.Blocks) * 512
}
