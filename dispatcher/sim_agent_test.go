package dispatcher

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
	"muster/store"
)

const (
	simNodeTimeout = 5 * time.Second
	// leaderWaitTimeout is how long an agent holds tasks back for word from the
	// leader: for a set after its own start, or for a decision on an alloc.
	leaderWaitTimeout = 30 * time.Second
)

// simAgent does what package nodeagent does, as far as a leader can tell.
type simAgent struct {
	*sim
	name string
	info *pb.NodeInfo
	// A partition holds up what the agent sends, and what is sent to it, until these times.
	sendBlockedUntil    time.Time
	receiveBlockedUntil time.Time

	// These are on disk or with the keeper, and so outlast the agent's process.
	allocs []*simAlloc
	specs  map[versionID]*pb.JobSpec
	stamp  *pb.SetStamp
	images store.Set[string] // those that it has pulled ahead
	lease  time.Time         // when the agent asked for the last lease that it was granted

	// These belong to the agent's process.
	alive           bool
	generation      int // counts its starts and ends, so that the timers of one process end with it
	holdStartsUntil time.Time
	pulls           map[string]*pb.PullStatus // by id

	// These belong to the session.
	session        *simSession // nil if there is none
	lastHeard      time.Time
	lastUpdate     uint64 // the number of the last update received
	unsent         map[string]*pb.Status
	reportInFlight bool
}

func newSimAgent(s *sim, name string, memory uint32) *simAgent {
	var features []string
	if !s.oneIn(5) { // The others stand for an older build.
		features = []string{pb.PullAhead}
	}
	return &simAgent{
		images: store.Set[string]{},
		sim:    s,
		name:   name,
		specs:  map[versionID]*pb.JobSpec{},
		info: &pb.NodeInfo{
			Datacenter:  "dc1",
			Drivers:     []string{"raw_exec", "docker"},
			Features:    features,
			Capacity:    &pb.Resources{Cpu: 100_000, Memory: memory},
			HostVolumes: map[string]*pb.HostVolume{"data": {Path: "/data"}},
			Timeout:     durationpb.New(simNodeTimeout),
		},
	}
}

// setTimer schedules an event that is dropped if the agent starts or ends first.
func (a *simAgent) setTimer(d time.Duration, run func()) {
	generation := a.generation
	a.after(d, func() {
		if a.generation == generation {
			run()
		}
	})
}

func (a *simAgent) start() {
	a.tracef("%s starts", a.name)
	a.alive = true
	a.pulls = map[string]*pb.PullStatus{}
	a.generation++
	a.holdStartsUntil = a.now.Add(leaderWaitTimeout)
	a.setTimer(leaderWaitTimeout, a.advance)
	a.advance()
	a.tick()
}

// stop ends the agent's process, and leaves the tasks running.
func (a *simAgent) stop() {
	a.hangUp()
	a.alive = false
	a.generation++
}

// powerOff ends the agent and its tasks, with no word to the leader.
func (a *simAgent) powerOff() {
	a.session = nil
	a.lease = time.Time{}
	a.stop()
	for _, alloc := range a.allocs {
		if alloc.running && alloc.spec.Batch() {
			alloc.outcome = pb.Status_lost
		}
		alloc.clearProcess()
		alloc.backingOff = false
	}
}

// partition blocks both directions until a time.
func (a *simAgent) partition(until time.Time) {
	a.sendBlockedUntil = until
	a.receiveBlockedUntil = until
}

func (a *simAgent) partitioned() bool {
	return a.sendBlockedUntil.After(a.now) || a.receiveBlockedUntil.After(a.now)
}

// tick keeps a session open, and sends a heartbeat on it.
func (a *simAgent) tick() {
	if a.session != nil && a.now.Sub(a.lastHeard) >= simNodeTimeout*3/5 {
		a.hangUp()
	}
	if a.session == nil {
		a.dial()
	}
	a.sendHeartbeat()
	a.setTimer(simNodeTimeout/5, a.tick)
}

func (a *simAgent) sendHeartbeat() {
	session := a.session
	if session == nil {
		return
	}
	var lease time.Time
	needsLease := func(alloc *simAlloc) bool { return !alloc.ended() && alloc.leaseLength() > 0 }
	if slices.ContainsFunc(a.allocs, needsLease) {
		lease = a.now
	}
	session.toLeader(func() { session.onHeartbeat(lease) })
}

// dial opens a session, if there is a leader and the agent can reach it.
func (a *simAgent) dial() {
	if a.leader == nil || a.partitioned() {
		return
	}
	session := &simSession{sim: a.sim, server: a.leader, agent: a}
	a.session = session
	a.lastHeard = a.now
	a.lastUpdate = 0
	a.unsent = map[string]*pb.Status{}
	a.reportInFlight = true

	hello := &pb.Hello{Info: a.info}
	opening := map[string]*pb.Status{}
	for _, alloc := range a.allocs {
		hello.Kept = append(hello.Kept, alloc.Alloc)
		if alloc.lastStatus != nil && !alloc.finished() {
			opening[alloc.Alloc] = alloc.lastStatus
		}
	}
	session.toLeader(func() { session.onHello(hello) })
	session.toLeader(func() { session.onReport(opening, true) })
}

func (a *simAgent) hangUp() {
	if session := a.session; session != nil {
		session.toLeader(func() { session.end(errors.New("the agent hung up")) })
	}
	a.session = nil
}

// sendReport sends the unsent statuses, unless a report is still to be committed.
func (a *simAgent) sendReport() {
	if a.session == nil || a.reportInFlight || len(a.unsent) == 0 {
		return
	}
	session, statuses := a.session, a.unsent
	a.unsent = map[string]*pb.Status{}
	a.reportInFlight = true
	session.toLeader(func() { session.onReport(statuses, false) })
}

func (a *simAgent) onCommitted() {
	a.reportInFlight = false
	a.sendReport()
}

// onHeartbeat takes the answer to a heartbeat, which grants a lease unless that is zero.
func (a *simAgent) onHeartbeat(lease time.Time) {
	if lease.IsZero() {
		return
	}
	a.enforceLease() // A late renewal does not save what should have stopped.
	a.lease = lease
	a.at(lease.Add(simLeaseLength), a.enforceLease) // This timer is the keeper's, and needs no agent.

	waiting := func(alloc *simAlloc) bool { return !alloc.ended() && !alloc.running }
	if slices.ContainsFunc(a.allocs, waiting) {
		a.advance()
	}
}

// enforceLease stops the allocs that may run no longer without a new lease.
func (a *simAgent) enforceLease() {
	for _, alloc := range a.allocs {
		if alloc.ended() || !alloc.Claimed {
			continue
		}
		if length := alloc.leaseLength(); length > 0 && a.now.Sub(a.lease) >= length {
			alloc.leaseExpired = true
			a.kill(alloc)
		}
	}
}

// findAlloc returns the first alloc that matches, or nil.
func (a *simAgent) findAlloc(matches func(*simAlloc) bool) *simAlloc {
	if i := slices.IndexFunc(a.allocs, matches); i >= 0 {
		return a.allocs[i]
	}
	return nil
}

func (a *simAgent) allocByID(id string) *simAlloc {
	return a.findAlloc(func(alloc *simAlloc) bool { return alloc.Alloc == id })
}

// onUpdate applies and acknowledges an update. It hangs up at a gap, or at an older set.
func (a *simAgent) onUpdate(update *pb.SetUpdate) {
	a.lastUpdate++
	if update.Number != a.lastUpdate || update.Stamp.Before(a.stamp) {
		a.hangUp()
		return
	}
	if update.More {
		a.fatalf("a set this small came in chunks")
	}
	a.stamp = update.Stamp
	a.holdStartsUntil = a.now
	a.applyUpdate(update)

	session := a.session
	session.toLeader(func() { session.onApplied(update.Number) })
	a.advance()
}

func (a *simAgent) applyUpdate(update *pb.SetUpdate) {
	for _, v := range update.Versions {
		a.specs[versionID{jobID: v.JobId, number: v.Version}] = v.Spec
	}

	// A full set releases every alloc, apart from those that it puts back below.
	fullSet := update.Number == 1
	for _, alloc := range a.allocs {
		if fullSet || slices.Contains(update.Remove, alloc.Alloc) || slices.Contains(update.Forget, alloc.Alloc) {
			alloc.released = true
		}
	}

	// The leader's order is a map's, so it is sorted for the seed to replay.
	byID := func(x, y *pb.Assignment) int { return cmp.Compare(x.Alloc, y.Alloc) }
	for _, assignment := range slices.SortedFunc(slices.Values(update.Put), byID) {
		alloc := a.allocByID(assignment.Alloc)
		if alloc == nil {
			alloc = &simAlloc{}
			a.allocs = append(a.allocs, alloc)
		}
		alloc.Assignment = assignment
		alloc.released = false
		alloc.spec = a.specs[alloc.versionID()]
		if alloc.spec == nil {
			a.fatalf("%s was sent alloc %s without its version", a.name, assignment.Alloc)
		}
	}

	a.allocs = slices.DeleteFunc(a.allocs, (*simAlloc).finished)
	maps.DeleteFunc(a.specs, func(id versionID, _ *pb.JobSpec) bool {
		return a.findAlloc(func(alloc *simAlloc) bool { return alloc.versionID() == id }) == nil
	})
}

// advance moves each alloc as far as it can go now, and reports what is new.
func (a *simAgent) advance() {
	if !a.alive {
		return
	}
	a.enforceLease()
	for _, alloc := range a.allocs {
		a.advanceAlloc(alloc)
		status := alloc.status()
		if status == nil || proto.Equal(status, alloc.lastStatus) {
			continue
		}
		alloc.lastStatus = status
		if a.session != nil {
			a.unsent[alloc.Alloc] = status
		}
	}
	a.sendReport()
}
