package drivertest

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// inspectContainer returns the engine's account of a task's container, or with no task of the alloc's pause container.
func inspectContainer(t *testing.T, c *rig.Cluster, a *pb.Alloc, task string) container.InspectResponse {
	t.Helper()
	for _, found := range c.In(t).Engine.Containers() {
		if found.Labels["muster.alloc"] == a.Id && found.Labels["muster.task"] == task && found.State == container.StateRunning {
			result, err := c.Engine.Client.ContainerInspect(t.Context(), found.ID, client.ContainerInspectOptions{})
			expect.NoError(t, err)
			return result.Container
		}
	}
	t.Fatalf("alloc %s has no container for %q", a.Id, task)
	return container.InspectResponse{}
}

func awaitNoContainers(t *testing.T, c *rig.Cluster, a *pb.Alloc) {
	t.Helper()
	expect.Eventually(t, "the containers to go", func() bool {
		ofAlloc := func(s container.Summary) bool { return s.Labels["muster.alloc"] == a.Id }
		return !slices.ContainsFunc(c.In(t).Engine.Containers(), ofAlloc)
	})
}

// cgroupScript prints a cgroup's setting inside a container, by its name in version 1 or 2.
func cgroupScript(v1, v2 string) string { return "cat /sys/fs/cgroup/" + v1 + " /sys/fs/cgroup/" + v2 }

func TestDockerSettings(t *testing.T) {
	t.Parallel()
	volume := rig.TempDir(t)
	c := rig.StartWithEngine(t, 1, "--allow", "privileged,host-paths",
		"--host-volume", "store="+volume, "--host-volume", "library="+volume+":ro",
		"--host-network", "inner=127.0.0.0/8", "--dns", "127.0.0.1:8600")
	parallel(t, "of the process", func(t *testing.T) { testProcessSettings(t, c) })
	parallel(t, "of the image", func(t *testing.T) { testImageSettings(t, c) })
	parallel(t, "of privileges", func(t *testing.T) { testPrivilegeSettings(t, c) })
	parallel(t, "of mounts", func(t *testing.T) { testMountSettings(t, c, volume) })
	parallel(t, "of the network", func(t *testing.T) { testNetworkSettings(t, c) })
	parallel(t, "of a bridge group", func(t *testing.T) { testBridge(t, c) })
	parallel(t, "of logging", func(t *testing.T) { testLoggingSettings(t, c) })
	parallel(t, "that the engine refuses", func(t *testing.T) {
		run := func(config string) rig.Result {
			return runBatch(t, c, "", task{driver: docker, script: "true", config: config})
		}
		run(`runtime = "absent"`).Exits(125, "cannot start the container", "absent")
		run(`storage_opt = { absent = "1" }`).Exits(125, "cannot start the container")
	})
}

func testProcessSettings(t *testing.T, c *rig.Cluster) {
	j := runService(t, c, "", task{driver: docker, settings: "resources {\ncpu = 5000\nmemory = 32\nmemory_max = 48\n}", config: `
		entrypoint = ["sh", "-c"]
		command = "echo $0 $1; exec sleep 900"
		args = ["first", "${NOMAD_TASK_NAME}"]
		work_dir = "/etc"
		init = true
		interactive = true
		labels = { team = "of ${NOMAD_GROUP_NAME}", "muster.task" = "taken" }
		readonly_rootfs = true
		cap_add = ["net_admin"]
		cap_drop = ["all"]
		security_opt = ["no-new-privileges"]
		group_add = ["4242"]
		ipc_mode = "private"
		sysctl = { "net.core.somaxconn" = "1234" }
		ulimit { nofile = "100:200" }
		shm_size = 3145728
		pids_limit = 77
		cpu_hard_limit = true
		cpu_cfs_period = 200000
		cpuset_cpus = "0"
		oom_score_adj = 321
	`})
	quota := 200_000 * 5000 / (100_000 / runtime.NumCPU())
	j.expectOutputs(map[string]string{
		"pwd":                                            "/etc\n",
		"cat /proc/1/cmdline":                            "docker-init",
		"ls -l /proc/1/fd/0":                             "pipe:",
		"touch /new":                                     "Read-only",
		"grep CapEff /proc/self/status":                  "0000000000001000",
		"grep NoNewPrivs /proc/self/status":              "1",
		"id -G":                                          "4242",
		"cat /proc/sys/net/core/somaxconn":               "1234",
		"df -k /dev/shm":                                 " 3072 ",
		"grep Cpus_allowed_list /proc/1/status":          "\t0\n",
		"cat /proc/1/oom_score_adj":                      "321",
		cgroupScript("pids/pids.max", "pids.max"):        "77\n",
		cgroupScript("cpu/cpu.cfs_quota_us", "cpu.max"):  fmt.Sprint(quota),
		cgroupScript("cpu/cpu.cfs_period_us", "cpu.max"): "200000",
		cgroupScript("memory/memory.limit_in_bytes", "memory.max"): fmt.Sprint(48 << 20),
		// The task's own limit: in some versions of runc, that of an exec races with runc's raising its own.
		"grep 'open files' /proc/1/limits | tr -s ' '": " 100 200 ",
	})
	a := j.awaitRunning()
	got := inspectContainer(t, c, a, "main")
	if got.Config.Labels["team"] != "of app" || got.Config.Labels["muster.job"] != j.name || got.HostConfig.CPUShares != 5000 ||
		got.HostConfig.MemoryReservation != 32<<20 || got.HostConfig.IpcMode != "private" {
		t.Errorf("the container has %+v and %+v", got.Config, got.HostConfig)
	}
	j.awaitLog("first main")
	j.stop()
	awaitNoContainers(t, c, a)
}

func testImageSettings(t *testing.T, c *rig.Cluster) {
	const image = rig.RegistryAddress + "/own:1"
	base, err := c.Engine.Client.ContainerCreate(t.Context(), client.ContainerCreateOptions{Config: &container.Config{
		Image: rig.Image, User: "nobody", Env: []string{"PATH=/bin:/own"}, StopSignal: "SIGUSR1",
		Healthcheck: &container.HealthConfig{Test: []string{"CMD", "false"}},
		Cmd: []string{"sh", "-c", `trap 'echo its own signal; exit' USR1
			echo $(id -u) $PATH > /secrets/who; cat /secrets/who; sleep 900 & wait`},
	}})
	expect.NoError(t, err)
	_, err = c.Engine.Client.ContainerCommit(t.Context(), base.ID, client.ContainerCommitOptions{Reference: image})
	expect.NoError(t, err)
	j := runService(t, c, "", task{driver: docker, image: image, config: "healthchecks {\ndisable = true\n}"})
	j.awaitLog("65534 /bin:/own\n")
	if health := inspectContainer(t, c, j.awaitRunning(), "main").State.Health; health != nil {
		t.Errorf("the image's check runs: %+v", health)
	}
	j.stop()
	expect.Contains(t, j.logs(), "its own signal")
}

func testPrivilegeSettings(t *testing.T, c *rig.Cluster) {
	j := runService(t, c, "", task{driver: docker, script: idleScript, config: `
		pid_mode = "host"
		ipc_mode = "host"
		uts_mode = "host"
		userns_mode = "host"
	`}, task{name: "device", driver: docker, script: idleScript, config: `
		devices = [{ host_path = "/dev/zero", container_path = "/dev/nothing", cgroup_permissions = "r" }]
	`})
	want := map[string]string{}
	for _, kind := range []string{"pid", "ipc", "uts", "user"} {
		want["readlink /proc/self/ns/"+kind] = ownNamespace(t, kind)
	}
	j.expectOutputs(want, "--task", "main")
	j.expectOutputs(map[string]string{"head -c 5 /dev/nothing | wc -c": "5"}, "--task", "device")
	j.sh("true").Exits(2, "has the tasks", "pick one with --task")
	if host := inspectContainer(t, c, j.awaitRunning(), "main").HostConfig; host.UsernsMode != "host" {
		t.Errorf("the container has %+v", host)
	}
	j.stop()

	// Where root itself lacks a capability, the engine refuses to give a container all of them.
	r := runBatch(t, c, "", task{driver: docker, config: "privileged = true", script: "grep Seccomp: /proc/self/status"})
	if r.Stdout != "Seccomp:\t0\n" && !strings.Contains(r.Stderr, "unable to apply caps") {
		t.Errorf("a privileged container: %+v", r)
	}
}

func testMountSettings(t *testing.T, c *rig.Cluster, volume string) {
	host, bound := rig.TempDir(t), rig.TempDir(t)
	expect.NoError(t, os.WriteFile(filepath.Join(host, "file"), []byte("of the host"), 0o644))
	const group = `
		volume "a" {
			type = "host"
			source = "store"
		}
		volume "b" {
			type = "host"
			source = "library"
			read_only = true
		}`
	j := runService(t, c, group, task{
		driver: docker, script: idleScript,
		settings: `
			template {
				data = "rendered"
				destination = "local/app.conf"
			}
			volume_mount {
				volume = "a"
				destination = "/store"
			}
			volume_mount {
				volume = "b"
				destination = "library"
			}`,
		config: fmt.Sprintf(`
			volumes = ["local/app.conf:/etc/app.conf:ro", "local/made:/made:Z", "%[1]s/new:/new"]
			mount {
				type = "bind"
				source = %[1]q
				target = "/host"
				readonly = true
				bind_options { propagation = "rslave" }
			}
			mount {
				type = "tmpfs"
				target = "/scratch"
				tmpfs_options {
					size = 2097152
					mode = 448
				}
			}
			mount {
				type = "volume"
				source = "kept"
				target = "/kept"
				volume_options {
					no_copy = true
					labels { owner = "us" }
					driver_config {
						name = "local"
						options = { type = "none", o = "bind", device = %[2]q }
					}
				}
			}`, host, bound),
	})
	j.expectOutputs(map[string]string{
		"cat /etc/app.conf":                      "rendered",
		"echo > /etc/app.conf":                   "Read-only",
		"echo both > /made/x; cat /local/made/x": "both",
		"echo out > /new/x; cat /host/new/x":     "out",
		"cat /host/file":                         "of the host",
		"touch /host/x":                          "Read-only",
		"grep ' /host ' /proc/self/mountinfo":    "master:",
		"df -k /scratch":                         " 2048 ",
		"stat -c %a /scratch":                    "700",
		"echo stored > /store/x; cat /library/x": "stored",
		"touch /library/y":                       "Read-only",
		"echo lasting > /kept/x; cat /kept/x":    "lasting",
	})
	a := j.awaitRunning()
	given := inspectContainer(t, c, a, "main").HostConfig
	expect.Contains(t, strings.Join(given.Binds, " "), ":/made:rw,Z")
	if !slices.ContainsFunc(given.Mounts, func(m mount.Mount) bool { return m.VolumeOptions != nil && m.VolumeOptions.NoCopy }) {
		t.Error("no_copy has not reached the engine")
	}
	j.stop()
	awaitNoContainers(t, c, a)
	kept, err := c.Engine.Client.VolumeInspect(t.Context(), "kept", client.VolumeInspectOptions{})
	if err != nil || kept.Volume.Labels["owner"] != "us" {
		t.Errorf("the named volume is %+v, %v", kept.Volume, err)
	}
	for _, dir := range []string{volume, bound} {
		_, err := os.Stat(filepath.Join(dir, "x"))
		expect.NoError(t, err)
	}

	// The engine would follow the link that the first attempt leaves.
	runBatch(t, c, "restart {\nattempts = 1\ndelay = \"0s\"\n}\nreschedule {\nattempts = 0\nunlimited = false\n}", task{
		driver: docker,
		config: `volumes = ["local/a/b:/b"]`,
		script: fmt.Sprintf("ls /b; mv /local/a /local/old; mkdir /local/a; ln -s %s /local/a/b; exit 1", host),
	}).Exits(125, "the mount at /b: local/a/b cannot be used")
}

func testNetworkSettings(t *testing.T, c *rig.Cluster) {
	subnets := &network.IPAM{Config: []network.IPAMConfig{
		{Subnet: netip.MustParsePrefix("198.51.100.0/24")},
		{Subnet: netip.MustParsePrefix("2001:db8::/64")},
	}}
	_, err := c.Engine.Client.NetworkCreate(t.Context(), "own", client.NetworkCreateOptions{EnableIPv6: new(true), IPAM: subnets})
	expect.NoError(t, err)
	j := runService(t, c, `
		network {
			port "http" { to = 80 }
			port "old" {}
			port "inner" {
				to = 80
				host_network = "inner"
			}
			dns {
				servers = ["127.0.0.9"]
				options = ["ndots:3"]
			}
		}`,
		task{driver: docker, script: httpScript("80", "$NOMAD_PORT_http/$NOMAD_IP_inner"), config: `
			ports = ["http", "inner"]
			port_map { old = 80 }
			hostname = "box-${NOMAD_ALLOC_INDEX}"
			mac_address = "02:42:ac:11:00:99"
			dns_servers = ["127.0.0.8"]
			dns_search_domains = ["inside.test"]
			extra_hosts = ["friend:192.0.2.77"]`},
		task{name: "named", driver: docker, script: idleScript, config: `
			network_mode = "own"
			network_aliases = ["nickname"]
			ipv4_address = "198.51.100.44"
			ipv6_address = "2001:db8::44"`},
		task{name: "hosted", driver: docker, script: idleScript, config: `network_mode = "host"`},
		task{name: "alone", driver: docker, script: idleScript, config: `network_mode = "none"`})
	a := j.awaitRunning()
	for _, port := range []string{"http", "old", "inner"} {
		got := httpGet(t, c, a.Ports[port])
		onLoopback := strings.HasPrefix(a.Ports[port], "127.")
		if got != "80/127.0.0.1" || onLoopback != (port == "inner") {
			t.Errorf("port %s at %s answers %q", port, a.Ports[port], got)
		}
	}
	if ports := inspectContainer(t, c, a, "main").NetworkSettings.Ports; len(ports[network.MustParsePort("80/udp")]) != 3 {
		t.Errorf("it publishes %v", ports)
	}
	j.expectOutputs(map[string]string{
		"hostname":                         "box-0",
		"cat /sys/class/net/eth0/address":  "02:42:ac:11:00:99",
		"grep nameserver /etc/resolv.conf": "127.0.0.8",
		"grep search /etc/resolv.conf":     "inside.test",
		"grep options /etc/resolv.conf":    "ndots:3",
		"grep friend /etc/hosts":           "192.0.2.77",
	}, "--task", "main")
	j.expectOutputs(map[string]string{"ip -6 address": "2001:db8::44", "nslookup -type=a nickname.": "198.51.100.44"}, "--task", "named")
	j.expectOutputs(map[string]string{"ip address": c.Nodes[0].Host}, "--task", "hosted")
	j.expectOutputs(map[string]string{"echo [$(ip -o -4 address | wc -l)]": "[1]"}, "--task", "alone")
	j.stop()
}

func testBridge(t *testing.T, c *rig.Cluster) {
	j := runService(t, c, `
		network {
			mode = "bridge"
			hostname = "shared"
			port "http" { to = 8080 }
		}
		service {
			name = "bridged"
			port = "http"
			check {
				type = "http"
				path = "/"
				address_mode = "alloc"
				interval = "1s"
				timeout = "5s"
			}
		}`,
		task{driver: docker, script: httpScript("$NOMAD_PORT_http", "over the bridge"), config: `extra_hosts = ["friend:192.0.2.77"]`},
		task{name: "peer", driver: docker, script: idleScript, config: `dns_search_domains = ["service.muster"]`})
	a := j.awaitRunning()
	if got := httpGet(t, c, a.Ports["http"]); got != "over the bridge" {
		t.Errorf("the port answers %q", got)
	}
	j.expectOutputs(map[string]string{
		"wget -qO- 127.0.0.1:8080": "over the bridge", "hostname": "shared", "grep friend /etc/hosts": "192.0.2.77",
		"ip address": a.Tasks[0].Address + "/", "grep search /etc/resolv.conf": "service.muster",
	}, "--task", "peer")
	expect.Eventually(t, "the node's DNS to answer a container", func() bool {
		return strings.Contains(j.sh("nslookup -type=a bridged.service.consul.", "--task", "peer").Stdout, c.Nodes[0].Host)
	})

	// The namespace outlasts a task's restart, and the tasks get a new one if it goes.
	pause := inspectContainer(t, c, a, "")
	restarted := func(a *pb.Alloc, i int, n uint32) bool { return a.Tasks[i].Restarts == n && a.Tasks[i].Pid != 0 }
	j.sh("kill 1", "--task", "main")
	j.awaitAlloc("a restart", func(a *pb.Alloc) bool { return restarted(a, 0, 1) && restarted(a, 1, 0) })
	if now := inspectContainer(t, c, a, ""); now.ID != pause.ID {
		t.Error("the pause container was replaced")
	}
	_, err := c.Engine.Client.ContainerKill(t.Context(), pause.ID, client.ContainerKillOptions{})
	expect.NoError(t, err)
	j.awaitAlloc("a new network", func(a *pb.Alloc) bool { return restarted(a, 0, 2) && restarted(a, 1, 1) })
	httpGet(t, c, a.Ports["http"])
	j.stop()
	awaitNoContainers(t, c, a)
}

func testLoggingSettings(t *testing.T, c *rig.Cluster) {
	const long = `head -c 40000 /dev/zero | tr '\0' x; echo; `
	line := strings.Repeat("x", 40000)
	r := runBatch(t, c, "", task{driver: docker, config: "tty = true", script: long + "[ -t 1 ] && echo terminal >&2"}).Exits(0)
	if r.Stdout != line+"\r\nterminal\r\n" {
		t.Errorf("with a terminal, it printed %d bytes that end in %q", len(r.Stdout), r.Stdout[max(0, len(r.Stdout)-60):])
	}

	j := runService(t, c, "", task{
		driver: docker,
		script: "echo read back; " + idleScript,
		config: "logging {\ntype = \"local\"\nconfig {\nmax-size = \"1m\"\n}\n}",
	})
	j.awaitLog("read back\n")
	if got := inspectContainer(t, c, j.awaitRunning(), "main").HostConfig.LogConfig; got.Type != "local" || got.Config["max-size"] != "1m" {
		t.Errorf("the container logs with %v", got)
	}
	j.stop()
	runBatch(t, c, "", task{driver: docker, script: "echo unread", config: "logging {\ntype = \"none\"\n}"}).Exits(0)

	// The output is rotated as any task's is.
	j = newJob(t, c, "batch", "", task{
		driver:   docker,
		settings: "logs {\nmax_files = 2\nmax_file_size = 1\n}",
		script:   "for i in $(seq 70); do " + long + "sleep 0.01; done; echo last",
	}).submitDetached()
	a := j.awaitAlloc("its end", func(a *pb.Alloc) bool { return a.State == pb.Alloc_complete })
	files, _ := filepath.Glob(filepath.Join(c.Nodes[0].Dir, "allocs", a.Id, "alloc", "logs", "main.stdout.*"))
	if len(files) != 2 || !strings.HasSuffix(files[1], ".2") || !strings.HasSuffix(j.logs(), "x\nlast\n") {
		t.Errorf("the logs are %v", files)
	}
}
