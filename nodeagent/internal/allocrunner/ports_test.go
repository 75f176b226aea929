package allocrunner

import (
	"sync"
	"testing"
	"time"

	"muster/nodeagent/internal/hostport"
	"muster/pb"
)

// fakePorts is a host on which other programs hold some ports.
type fakePorts struct{ held sync.Map }

func (p *fakePorts) Free(port uint16) bool { return len(p.Sockets(port)) == 0 }

func (p *fakePorts) Sockets(port uint16) []hostport.Socket {
	if _, held := p.held.Load(port); held {
		return []hostport.Socket{{Inode: uint32(port)}}
	}
	return nil
}

const testPort uint16 = 20080

// allocWithPort returns an alloc with the dynamic port "http", and a function that has another program take or free that.
func (n *node) allocWithPort(jobType string, group ...string) (alloc *Alloc, setHeld func(bool)) {
	alloc = n.alloc(jobType, append(group, block("network", `port "http" {}`))...)
	alloc.Placed.Ports = map[string]uint32{"http": uint32(testPort)}
	ports := n.config.Ports.(*fakePorts)
	return alloc, func(held bool) {
		if held {
			ports.held.Store(testPort, true)
		} else {
			ports.held.Delete(testPort)
		}
	}
}

func (r *run) wantDeclined() {
	r.node.t.Helper()
	r.wantState(pb.Status_stopped, "another program holds port 20080 (http)")
	if !r.status().Declined() {
		r.node.t.Fatalf("it is not declined: %v", r.status())
	}
}

func TestAnAllocWithAHeldPortIsDeclinedBeforeItsClaim(t *testing.T) {
	test(t, func(n *node) {
		alloc, setHeld := n.allocWithPort("batch", task("main"), task("cleanup", block("lifecycle", `hook = "poststop"`)))
		alloc.Placed.Claim = true
		setHeld(true)
		r := n.start(alloc)
		r.wantDeclined()
		n.wantCalls("start")
		if r.status().Claimed {
			n.t.Error("it has made its claim")
		}
	})
}

func TestAPortThatIsTakenBetweenAttemptsIsNotHandedOut(t *testing.T) {
	test(t, func(n *node) {
		alloc, setHeld := n.allocWithPort("service", restartAfterOneSecond, task("main"))
		r := n.start(alloc)
		r.exit("main", 1)
		setHeld(true)
		n.advance(2 * time.Second)
		r.wantDeclined()
		n.wantCalls("start", "main#1")
	})
}

func TestWorkThatMayStartOnlyOnceIsNotRepeatedForAPort(t *testing.T) {
	test(t, func(n *node) {
		once := block("restart", "attempts = 0") + "\n" + block("reschedule", "attempts = 0", "unlimited = false")
		alloc, setHeld := n.allocWithPort("batch", once, task("main"))
		r := n.start(alloc)
		setHeld(true)
		r.exit("main", 1)
		r.wantState(pb.Status_failed, "another program holds port 20080 (http): exited with code 1")
	})
}

func TestASlotIsNotDeclinedInATightLoop(t *testing.T) {
	test(t, func(n *node) {
		alloc, setHeld := n.allocWithPort("service", task("main"))
		setHeld(true)
		for range quickDeclines {
			n.start(alloc).wantDeclined()
		}
		for _, delay := range []time.Duration{time.Second, 2 * time.Second, 4 * time.Second} {
			r := n.start(alloc)
			n.advance(delay - 1)
			r.wantState(pb.Status_pending, "waiting to try another")
			n.advance(1)
			r.wantDeclined()
		}

		r := n.start(alloc)
		setHeld(false)
		n.advance(8 * time.Second)
		r.wantState(pb.Status_running)
	})
}

func TestAPortThatADaemonHoldsForOneTaskDoesNotKeepAnotherFromStarting(t *testing.T) {
	test(t, func(n *node) {
		alloc, setHeld := n.allocWithPort("service", restartAfterOneSecond, task("main"), task("other"))
		r := n.start(alloc)
		r.loop.call(n.t.Context(), func() { r.group.ports.setListener("http", listenerState{delegated: true}) })
		setHeld(true)
		r.exit("other", 1)
		n.advance(2 * time.Second)
		r.wantState(pb.Status_running)
		if restarts := r.status().Tasks[1].Restarts; restarts != 1 {
			n.t.Errorf("the other task has been restarted %d times", restarts)
		}
	})
}
