package e2e

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// This file has what the tests of the private network share.

// privateJob is a job with one bridge group. Its task runs with exec, unless driver says otherwise.
type privateJob struct {
	name, namespace, node, script string
	count                         int
	driver, network, group        string
}

func (j privateJob) String() string {
	settings := fmt.Sprintf("namespace = %q\n", cmp.Or(j.namespace, "default"))
	if j.node != "" {
		settings += fmt.Sprintf("constraint {\nattribute = \"${node.unique.name}\"\noperator = \"regexp\"\nvalue = \"^(%s)$\"\n}", j.node)
	}
	group := fmt.Sprintf("network {\nmode = \"bridge\"\n%s\n}\n%s", j.network, j.group)
	text := job{name: j.name, script: cmp.Or(j.script, sleep), count: j.count, job: settings, group: group}.String()
	if j.driver == "docker" {
		text = strings.Replace(text, "config {\ncommand", fmt.Sprintf("config {\nimage = %q\ninit = false\ncommand", rig.Image), 1)
		text = strings.Replace(text, `driver = "raw_exec"`, "driver = \"raw_exec\"\nkill_signal = \"SIGKILL\"", 1)
	}
	return strings.Replace(text, `driver = "raw_exec"`, "driver = "+strconv.Quote(cmp.Or(j.driver, "exec")), 1)
}

// resident is a running alloc, in whose network the test opens sockets.
type resident struct {
	rig.Sockets
	t     *testing.T
	w     *rig.Network
	job   privateJob
	alloc *pb.Alloc
}

// place runs a job, and returns its allocs in the order of their nodes' names.
func place(t *testing.T, w *rig.Network, j privateJob) []resident {
	t.Helper()
	w.Submit(j.String()).Exits(0)
	var status pb.JobStatus
	w.Read(&status, "status", "--namespace", cmp.Or(j.namespace, "default"), j.name)
	var residents []resident
	for _, a := range rig.Running(&status) {
		residents = append(residents, resident{Sockets: rig.SocketsOf(t, int(a.Tasks[0].Pid)), t: t, w: w, job: j, alloc: a})
	}
	slices.SortFunc(residents, func(a, b resident) int { return strings.Compare(a.alloc.NodeName, b.alloc.NodeName) })
	return residents
}

// run runs a script in the alloc's task.
func (r resident) run(script string) rig.Result {
	r.t.Helper()
	return r.w.Run("exec", "--namespace", cmp.Or(r.job.namespace, "default"), r.alloc.Id, "--", "sh", "-c", script)
}

// lookUp returns the first address of a name, as a process task sees it, or "" if it has none.
func (r resident) lookUp(name string) string {
	r.t.Helper()
	address, _, _ := strings.Cut(r.run("getent ahostsv4 "+name).Stdout, " ")
	return address
}

func (r resident) address() string {
	r.t.Helper()
	return strings.Fields(r.run("hostname -I").Exits(0).Stdout)[0]
}

// greet has a server tell each client, over TCP and UDP, its own name and the client's address.
func greet(s rig.Sockets, address, name string) {
	greeting := func(from net.Addr) string {
		host, _, _ := net.SplitHostPort(from.String())
		return name + " greets " + host
	}
	s.ServeUDP(address, greeting)
	s.Serve(address, func(conn net.Conn) { fmt.Fprint(conn, greeting(conn.RemoteAddr())) })
}

// greeting returns what a server says, or why it has not been reached. The time allows for TCP's second try.
func greeting(from rig.Sockets, network, address string) string {
	const timeout = 2500 * time.Millisecond
	conn, err := from.Dial(network, address, timeout)
	if err != nil {
		return err.Error()
	}
	defer conn.Close()
	return greetingOn(conn, timeout)
}

func greetingOn(conn net.Conn, timeout time.Duration) string {
	err := conn.SetDeadline(time.Now().Add(timeout))
	if _, isUDP := conn.(*net.UDPConn); isUDP {
		_, err = io.WriteString(conn, "hello")
	}
	buffer, n := make([]byte, 100), 0
	if err == nil {
		n, err = conn.Read(buffer)
	}
	if err != nil {
		return err.Error()
	}
	return string(buffer[:n])
}

func awaitGreeting(t *testing.T, from rig.Sockets, network, address, want string) {
	t.Helper()
	var got string
	defer func() {
		if !strings.Contains(got, want) {
			t.Logf("the last answer: %s", got)
		}
	}()
	expect.Eventually(t, fmt.Sprintf("%q from %s over %s", want, address, network), func() bool {
		got = greeting(from, network, address)
		return strings.Contains(got, want)
	})
}

func wantNoGreeting(t *testing.T, from rig.Sockets, address string) {
	t.Helper()
	if got := greeting(from, "tcp", address); strings.Contains(got, "greets") {
		t.Errorf("%s has been reached: %s", address, got)
	}
}

// inHost runs a script on a node's own network.
func inHost(n *rig.Node, script string) rig.Result {
	return n.Beside(exec.Command("sh", "-ec", script)).Wait()
}

// servicePort is a service block with that name, on a port that is not published.
func servicePort(name string, port int, more string) string {
	return fmt.Sprintf("service {\nname = %q\nport = %d\n%s\n}\n", name, port, more)
}
