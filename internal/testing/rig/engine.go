package rig

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"

	"muster/internal/base/textfmt"
	"muster/internal/testing/expect"
)

// Engine is a Docker engine of a test's own, in a network namespace that no
// packet can leave. Its nodes run in that namespace, where containers can reach them.
type Engine struct {
	// Client lets a test use the engine directly.
	Client *client.Client
	// ClientDir is where the nodes look for Docker's config.json.
	ClientDir string
	// Daemon is the latest dockerd.
	Daemon *Process
	// Flags are given to each dockerd.
	Flags []string
	// Programs are paths on this machine that Import adds to an image, with their libraries.
	Programs []string

	tb        testing.TB
	dir       string
	front     string // the DOCKER_HOST of what stands between the nodes and the engine, if anything does
	namespace *namespace
	attached  int // how many nodes use the engine
}

// StartWithEngine is Start for nodes that share an engine, which has Image.
func StartWithEngine(tb testing.TB, n int, flags ...string) *Cluster {
	tb.Helper()
	e := NewEngine(tb)
	e.Start()
	return e.Cluster(n, flags...)
}

// NewEngine returns an engine that has not been started.
func NewEngine(tb testing.TB) *Engine {
	tb.Helper()
	return newEngineIn(tb, newNamespace(tb))
}

func newEngineIn(tb testing.TB, own *namespace) *Engine {
	tb.Helper()
	for _, program := range []string{"dockerd", "busybox", "ip", "nsenter", "unshare"} {
		_, err := exec.LookPath(program)
		expect.SkipUnless(tb, err == nil, "the program "+program)
	}
	e := &Engine{tb: tb, dir: strictTempDir(tb), ClientDir: TempDir(tb), namespace: own}
	e.namespace.run("link set lo up", "ip", "-batch", "-")
	config := fmt.Sprintf(`{"deprecated-key-path": %q}`, e.path("key.json"))
	if version, _ := exec.Command("dockerd", "--version").Output(); !bytes.Contains(version, []byte("version 20.")) {
		config = "{}" // only version 20 has to be kept from writing a key to /etc
	}
	expect.NoError(tb, errors.Join(os.Mkdir(e.path("run"), 0o755), os.WriteFile(e.path("daemon.json"), []byte(config), 0o644)))
	var err error
	e.Client, err = client.New(client.WithHost(e.ownHost()))
	expect.NoError(tb, err)
	tb.Cleanup(e.cleanUp)
	return e
}

// Cluster starts n nodes that use the engine.
func (e *Engine) Cluster(n int, flags ...string) *Cluster {
	e.tb.Helper()
	return (&Cluster{tb: e.tb, Engine: e}).start(n, flags)
}

// attach gives a node the engine, and an address in the engine's namespace.
func (e *Engine) attach(n *Node) {
	e.attached++
	n.engine = e
	n.namespace = e.namespace
	n.Host = fmt.Sprintf("192.0.2.%d", e.attached)
	e.namespace.run(fmt.Sprintf("address add %s/32 dev lo", n.Host), "ip", "-batch", "-")
}

func (e *Engine) path(name string) string { return filepath.Join(e.dir, name) }

func (e *Engine) cgroup() string { return "muster-engine-" + filepath.Base(e.dir) }

func (e *Engine) ownHost() string { return "unix://" + e.path("docker.sock") }

// Host returns the nodes' DOCKER_HOST.
func (e *Engine) Host() string { return cmp.Or(e.front, e.ownHost()) }

// Interpose has nodes that start from now on call handler in place of the engine.
func (e *Engine) Interpose(handler http.Handler) {
	e.tb.Helper()
	listener, err := net.Listen("unix", e.path("front.sock"))
	expect.NoError(e.tb, err)
	e.front = "unix://" + e.path("front.sock")
	e.serve(listener, handler)
}

// Start starts the engine, and waits until it has Image.
func (e *Engine) Start() {
	e.tb.Helper()
	// The previous engine's containerd may be a zombie, which dockerd would wait for.
	_ = os.Remove(e.path("run/docker/containerd/containerd.pid"))
	// With a /run of its own it finds none of the machine's daemons, and keeps its mounts to itself.
	const withOwnRun = `mount --bind "$0" /run && mount --make-rshared / && exec "$@"`
	cmd := e.namespace.enter(exec.Command("unshare", "--mount", "--propagation", "slave", "--", "sh", "-c", withOwnRun, e.path("run"),
		"dockerd", "--host", e.ownHost(), "--config-file", e.path("daemon.json"), "--data-root", e.path("data"), "--exec-root", "/run/docker",
		"--pidfile", e.path("pid"), "--cgroup-parent", "/"+e.cgroup(), "--exec-opt", "native.cgroupdriver=cgroupfs", "--log-level", "warn"))
	cmd.Args = append(cmd.Args, e.Flags...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH")}
	e.Daemon = spawn(e.tb, cmd, syscall.SIGTERM) // on SIGTERM, dockerd ends its containers
	expect.Eventually(e.tb, "the Docker engine to start", func() bool {
		if !e.Daemon.Running() {
			e.tb.Fatalf("the Docker engine exited:\n%s", e.Daemon.Stderr())
		}
		_, err := e.Client.Ping(context.Background(), client.PingOptions{NegotiateAPIVersion: true})
		return err == nil
	})
	if _, err := e.Client.ImageInspect(context.Background(), Image); err != nil {
		e.Import(Image)
	}
}

// Import makes an image of busybox.
func (e *Engine) Import(name string) {
	e.tb.Helper()
	source := client.ImageImportSource{Source: bytes.NewReader(busybox(e.tb, e.Programs...)), SourceName: "-"}
	body, err := e.Client.ImageImport(context.Background(), source, name, client.ImageImportOptions{})
	expect.NoError(e.tb, err)
	defer body.Close()
	_, err = io.Copy(io.Discard, body)
	expect.NoError(e.tb, err)
}

// OpenToAll lets any user reach an engine that runs.
func (e *Engine) OpenToAll() {
	e.tb.Helper()
	expect.NoError(e.tb, errors.Join(os.Chmod(e.dir, 0o711), os.Chmod(e.path("docker.sock"), 0o666), os.Chmod(e.ClientDir, 0o755)))
}

// Stop shuts the engine down, which ends its containers.
func (e *Engine) Stop() {
	e.tb.Helper()
	e.Daemon.Signal(syscall.SIGTERM)
	e.Daemon.Wait()
}

// CutPower kills the engine, its shims and its containers, and leaves only what is on disk.
// A shim that lived on could tell the next engine how its container had ended.
func (e *Engine) CutPower() {
	e.tb.Helper()
	doomed := Descendants(e.Daemon.Pid())
	for _, c := range e.Containers() {
		inspected, _ := e.Client.ContainerInspect(context.Background(), c.ID, client.ContainerInspectOptions{})
		if state := inspected.Container.State; state != nil && state.Running {
			shim := shimOf(e.tb, state.Pid)
			doomed = append(append(doomed, shim), Descendants(shim)...)
		}
	}

	e.Daemon.Kill()
	for _, pid := range doomed {
		_ = syscall.Kill(pid, syscall.SIGKILL) // It may have ended with its parent.
	}
	expect.Eventually(e.tb, "the engine's processes to end", func() bool { return !slices.ContainsFunc(doomed, Alive) })
	expect.NoError(e.tb, errors.Join(os.RemoveAll(e.path("run")), os.Mkdir(e.path("run"), 0o755)))
}

// shimOf returns the parent of a container's first process.
func shimOf(tb testing.TB, pid int) int {
	tb.Helper()
	shim := parentOf(pid)
	if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", shim)); !bytes.HasPrefix(name, []byte("containerd-shim")) {
		tb.Fatalf("the parent of process %d is %d, %q", pid, shim, name)
	}
	return shim
}

// Freeze makes the engine hang. Its containers go on.
func (e *Engine) Freeze() (thaw func()) {
	daemon := e.Daemon
	daemon.Signal(syscall.SIGSTOP)
	thaw = func() { daemon.Signal(syscall.SIGCONT) }
	e.tb.Cleanup(thaw)
	return thaw
}

// Containers returns all that the engine has, running or not.
func (e *Engine) Containers() []container.Summary {
	e.tb.Helper()
	list, err := e.Client.ContainerList(context.Background(), client.ContainerListOptions{All: true})
	expect.NoError(e.tb, err)
	return list.Items
}

// cleanUp removes the containers, stops the engine and removes its cgroups.
func (e *Engine) cleanUp() {
	defer e.Client.Close()
	if e.Daemon == nil {
		return
	}
	if !e.Daemon.Running() { // it may have left containers
		e.Start()
	}
	for _, c := range e.Containers() {
		// This fails for a container whose removal is already under way.
		_, _ = e.Client.ContainerRemove(context.Background(), c.ID, client.ContainerRemoveOptions{Force: true})
	}
	e.Stop()
	if e.tb.Failed() {
		for line := range strings.Lines(e.Daemon.Stderr()) {
			if strings.Contains(line, "level=error") {
				e.tb.Log("the Docker engine:", textfmt.Truncate(strings.TrimSpace(line), 400))
			}
		}
	}
	tops, _ := filepath.Glob("/sys/fs/cgroup/*/" + e.cgroup())
	for _, top := range append(tops, "/sys/fs/cgroup/"+e.cgroup()) {
		var groups []string
		_ = filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				groups = append(groups, path)
			}
			return nil
		})
		for _, group := range slices.Backward(groups) {
			expect.NoError(e.tb, os.Remove(group))
		}
	}
}

// Dial connects to an IP address and port in the engine's namespace.
func (e *Engine) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	return inNamespace(e.namespace, func() (net.Conn, error) { return new(net.Dialer).DialContext(ctx, network, address) })
}

// HTTP returns a client for the engine's namespace.
func (e *Engine) HTTP() *http.Client {
	return &http.Client{Timeout: expect.Timeout, Transport: &http.Transport{DialContext: e.Dial, DisableKeepAlives: true}}
}

// Serve serves at an address in the engine's namespace until the test ends.
func (e *Engine) Serve(address string, handler http.Handler) {
	e.tb.Helper()
	listener, err := inNamespace(e.namespace, func() (net.Listener, error) { return net.Listen("tcp", address) })
	expect.NoError(e.tb, err)
	e.serve(listener, handler)
}

func (e *Engine) serve(listener net.Listener, handler http.Handler) {
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	e.tb.Cleanup(func() { server.Close() })
}
