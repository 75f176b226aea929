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

// nomad is the peer that rows are measured beside, when NOMAD_BIN names its
// binary. Each node is a server and a client, with default timers.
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

// launchNomad does not wait for the cluster to be up.
func launchNomad(b *testing.B, nodes int) *nomad {
	b.Helper()
	b.ReportMetric(0, "ns/op")
	if found := nomadCgroups(); len(found) > 0 {
		b.Skipf("%s exists, so this host may run a Nomad of its own", found[0])
	}
	b.Cleanup(func() { expect.Eventually(b, "Nomad's cgroups to empty", removeNomadCgroups) })
	n := &nomad{b: b}
	for range nodes {
		n.hosts, n.dirs = append(n.hosts, rig.NewHost()), append(n.dirs, rig.TempDir(b))
	}
	for i, host := range n.hosts {
		peers, _ := json.Marshal(slices.Delete(slices.Clone(n.hosts), i, i+1))
		cmd := exec.Command("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", // so its tasks and mounts end with it
			os.Getenv("NOMAD_BIN"), "agent", "-config", rig.File(b, "agent.hcl", fmt.Sprintf(nomadConfig, host, n.dirs[i], nodes, peers)))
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
		return n.call(http.MethodGet, "nodes", nil, &list) == nil && len(list) == nodes &&
			!slices.ContainsFunc(list, func(node struct{ Status string }) bool { return node.Status != "ready" })
	})
	return n
}

func nomadCgroups() []string {
	v1, _ := filepath.Glob("/sys/fs/cgroup/*/nomad")
	v2, _ := filepath.Glob("/sys/fs/cgroup/nomad.slice")
	return append(v1, v2...)
}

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
		_ = os.Remove(dir) // one that still holds a process is tried again
	}
	return len(dirs) == 0
}

func (n *nomad) call(method, path string, body []byte, into any) error {
	req, err := http.NewRequestWithContext(n.b.Context(), method, "http://"+n.hosts[0]+":4646/v1/"+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := (&http.Client{Transport: direct}).Do(req)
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

var direct = &http.Transport{}

// submit has the file parsed before the clock starts, which Muster's time includes.
func (n *nomad) submit(j job) (began time.Time) {
	n.b.Helper()
	j.group, j.task = j.group+"\nephemeral_disk { size = 10 }", j.task+"\nlogs {\nmax_files = 1\nmax_file_size = 1\n}"
	file, _ := json.Marshal(map[string]string{"JobHCL": j.String()})
	expect.Eventually(n.b, "Nomad to take "+j.name, func() bool {
		var parsed json.RawMessage
		if n.call(http.MethodPost, "jobs/parse", file, &parsed) != nil {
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
		return n.call(http.MethodGet, "job/"+name+"/allocations", nil, &allocs) == nil &&
			!slices.ContainsFunc(allocs, func(a struct{ ClientStatus string }) bool {
				return a.ClientStatus == "pending" || a.ClientStatus == "running"
			})
	})
}

func (n *nomad) awaitDeployed(name string) {
	n.b.Helper()
	expect.Eventually(n.b, "the deployment of "+name, func() bool {
		var deployment struct{ Status string }
		return n.call(http.MethodGet, "job/"+name+"/deployment", nil, &deployment) == nil && deployment.Status == "successful"
	})
}

func (n *nomad) pids() (pids []int) {
	for _, agent := range n.agents {
		pids = append(pids, rig.Descendants(agent.Pid())...)
	}
	return pids
}

// logBytes counts blocks, as the file grows by sparse leaps.
func (n *nomad) logBytes() int {
	var stat syscall.Stat_t
	expect.NoError(n.b, syscall.Stat(filepath.Join(n.dirs[0], "data", "server", "raft", "raft.db"), &stat))
	return int(stat.Blocks) * 512
}
