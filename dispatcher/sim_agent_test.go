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
)

const (
	simTimeout  = 5 * time.Second
	killTimeout = 2 * time.Second
	// rebootPatience is how long an agent that has just started waits for a set.
	rebootPatience = 30 * time.Second
)

// simAgent does what package nodeagent does, as far as a leader can tell.
type simAgent struct {
	*sim
	name string
	info *pb.NodeInfo
	// What it sends, and what is sent to it, is held up until these times.
	muteUntil, deafUntil time.Time

	// On disk, or with the keeper.
	copies []*simCopy
	specs  map[versionID]*pb.JobSpec
	stamp  *pb.SetStamp
	lease  time.Time

	alive     bool
	lives     int       // counts its starts and ends, so that the timers of one life die with it
	settledAt time.Time // it starts no task before this

	// Of the session.
	conn     *simConn
	heard    time.Time
	number   uint64
	unsent   map[string]*pb.Status
	inFlight bool
}

// simCopy is an alloc on its node.
type simCopy struct {
	*pb.Assignment
	spec                       *pb.JobSpec
	released, cutOff, claiming bool

	running, dying bool
	process        int // counts its starts
	since          time.Time
	health         pb.Status_Health
	end            pb.Status_State
	reported       *pb.Status
	undecidedSince time.Time

	input    int  // the value that it was started with
	passing  bool // its check
	restart  *pb.InputRestart
	bouncing bool // it is being stopped to start again
	resting  bool // it has crashed, and waits to start again
}

func (c *simCopy) group() *pb.Group { return c.spec.Group(c.Placed.Group) }
func (c *simCopy) command() string  { return c.group().Tasks[0].GetRawExec().Command }
func (c *simCopy) ending() bool     { return c.Stop || c.released || c.cutOff }
func (c *simCopy) tether() time.Duration {
	return c.group().Disconnect.GetStopOnClientAfter().AsDuration()
}

func newSimAgent(s *sim, name string, memory uint32) *simAgent {
	return &simAgent{sim: s, name: name, specs: map[versionID]*pb.JobSpec{}, info: &pb.NodeInfo{
		HostVolumes: map[string]*pb.HostVolume{"data": {Path: "/data"}},
		Datacenter:  "dc1", Drivers: []string{"raw_exec"}, Capacity: &pb.Resources{Cpu: 100_000, Memory: memory}, Timeout: durationpb.New(simTimeout),
	}}
}

func (a *simAgent) later(d time.Duration, do func()) {
	life := a.lives
	a.after(d, func() {
		if a.lives == life {
			do()
		}
	})
}

func (a *simAgent) start() {
	a.say("%s starts", a.name)
	a.alive, a.settledAt = true, a.now.Add(rebootPatience)
	a.lives++
	a.later(rebootPatience, a.advance)
	a.advance()
	a.pulse()
}

// die leaves the tasks running.
func (a *simAgent) die() {
	a.hangUp()
	a.alive = false
	a.lives++
}

func (a *simAgent) powerOff() {
	a.conn, a.lease = nil, time.Time{}
	a.die()
	for _, c := range a.copies {
		if c.running && c.spec.Batch() {
			c.end = pb.Status_lost
		}
		c.running, c.dying, c.passing, c.bouncing, c.resting = false, false, false, false, false
	}
}

func (a *simAgent) pulse() {
	if a.conn != nil && a.now.Sub(a.heard) >= simTimeout*3/5 {
		a.hangUp()
	}
	if a.conn == nil {
		a.dial()
	}
	a.beat()
	a.later(simTimeout/5, a.pulse)
}

func (a *simAgent) beat() {
	var lease time.Time
	if slices.ContainsFunc(a.copies, func(c *simCopy) bool { return c.end == 0 && c.tether() > 0 }) {
		lease = a.now
	}
	if conn := a.conn; conn != nil {
		conn.toLeader(func() { conn.onHeartbeat(lease) })
	}
}

func (a *simAgent) dial() {
	if a.leader == nil || a.muteUntil.After(a.now) || a.deafUntil.After(a.now) {
		return
	}
	conn, hello := &simConn{simLeader: a.leader, agent: a}, &pb.Hello{Info: a.info}
	a.conn, a.heard, a.number, a.unsent, a.inFlight = conn, a.now, 0, map[string]*pb.Status{}, true
	opening := map[string]*pb.Status{}
	for _, c := range a.copies {
		if hello.Kept = append(hello.Kept, c.Alloc); c.reported != nil && (!c.released || c.end == 0) {
			opening[c.Alloc] = c.reported
		}
	}
	conn.toLeader(func() { conn.onHello(hello) })
	conn.toLeader(func() { conn.onReport(opening, true) })
}

func (a *simAgent) hangUp() {
	if conn := a.conn; conn != nil {
		conn.toLeader(func() { conn.endByLeader(errors.New("the agent hung up")) })
	}
	a.conn = nil
}

func (a *simAgent) onCommitted() {
	a.inFlight = false
	a.report()
}

func (a *simAgent) report() {
	if conn, statuses := a.conn, a.unsent; conn != nil && !a.inFlight && len(statuses) > 0 {
		a.unsent, a.inFlight = map[string]*pb.Status{}, true
		conn.toLeader(func() { conn.onReport(statuses, false) })
	}
}

// renew takes the answer to a heartbeat, which is a lease unless it is zero.
func (a *simAgent) renew(lease time.Time) {
	if lease.IsZero() {
		return
	}
	a.checkTethers()
	a.lease = lease
	a.at(lease.Add(simTether), a.checkTethers) // the keeper's timer, which needs no agent
	if slices.ContainsFunc(a.copies, func(c *simCopy) bool { return c.end == 0 && !c.running }) {
		a.advance()
	}
}

func (a *simAgent) checkTethers() {
	for _, c := range a.copies {
		if c.end == 0 && c.Claimed && c.tether() > 0 && a.now.Sub(a.lease) >= c.tether() {
			c.cutOff = true
			a.kill(c)
		}
	}
}

func (a *simAgent) find(id string) *simCopy {
	if i := slices.IndexFunc(a.copies, func(c *simCopy) bool { return c.Alloc == id }); i >= 0 {
		return a.copies[i]
	}
	return nil
}

func (a *simAgent) onUpdate(u *pb.SetUpdate) {
	if a.number++; u.Number != a.number || u.Stamp.Before(a.stamp) {
		a.hangUp()
		return
	}
	if u.More {
		a.fail("a set this small came in chunks")
	}
	a.stamp, a.settledAt = u.Stamp, a.now
	for _, v := range u.Versions {
		a.specs[versionID{v.JobId, v.Version}] = v.Spec
	}
	for _, c := range a.copies {
		c.released = c.released || u.Number == 1 || slices.Contains(u.Remove, c.Alloc) || slices.Contains(u.Forget, c.Alloc)
	}
	for _, put := range slices.SortedFunc(slices.Values(u.Put), func(a, b *pb.Assignment) int { return cmp.Compare(a.Alloc, b.Alloc) }) {
		c := a.find(put.Alloc)
		if c == nil {
			c = &simCopy{}
			a.copies = append(a.copies, c)
		}
		if c.Assignment, c.released, c.spec = put, false, a.specs[versionID{put.Placed.JobId, put.Version}]; c.spec == nil {
			a.fail("%s was sent alloc %s without its version", a.name, put.Alloc)
		}
	}
	a.copies = slices.DeleteFunc(a.copies, func(c *simCopy) bool { return c.released && c.end != 0 })
	needed := func(key versionID) bool {
		return slices.ContainsFunc(a.copies, func(c *simCopy) bool { return key == versionID{c.Placed.JobId, c.Version} })
	}
	maps.DeleteFunc(a.specs, func(key versionID, _ *pb.JobSpec) bool { return !needed(key) })

	conn := a.conn
	conn.toLeader(func() { conn.roster.hear(conn.link, u.Number, a.now) })
	a.advance()
}

// advance moves each copy as far as it can go now, and reports what is new.
func (a *simAgent) advance() {
	if !a.alive {
		return
	}
	a.checkTethers()
	for _, c := range a.copies {
		switch {
		case c.end != 0:
		case c.ending() && c.running:
			a.kill(c)
		case c.ending():
			c.end = pb.Status_stopped
		case c.running:
			a.followInput(c)
		case !c.resting && !a.awaitsDecision(c) && a.hasLeave(c):
			a.run(c)
		}
		if status := c.status(); status != nil && !proto.Equal(status, c.reported) {
			if c.reported = status; a.conn != nil {
				a.unsent[c.Alloc] = status
			}
		}
	}
	a.report()
}

// followInput asks for a turn to restart a service whose input has changed, and takes it.
func (a *simAgent) followInput(c *simCopy) {
	asked := c.restart.GetCause() != ""
	switch changed := c.input != a.inputs[c.spec.Name]; {
	case c.spec.Batch() || c.dying:
	case asked && c.RestartGranted >= c.restart.Number:
		c.restart = &pb.InputRestart{Number: c.restart.Number, Recovering: true}
		c.health, c.bouncing = pb.Status_undecided, true
		a.kill(c)
	case a.conn != nil && changed && !asked:
		c.restart = &pb.InputRestart{Number: max(c.restart.GetNumber(), c.RestartGranted) + 1, Cause: "changed", Recovering: c.restart.GetRecovering()}
	case a.conn != nil && !changed && asked:
		c.withdraw()
	}
}

func (c *simCopy) withdraw() {
	if c.restart != nil {
		c.restart = &pb.InputRestart{Number: c.restart.Number, Recovering: c.restart.Recovering}
	}
}

func (a *simAgent) awaitsDecision(c *simCopy) bool {
	if !c.Undecided {
		c.undecidedSince = time.Time{}
		return false
	}
	if c.undecidedSince.IsZero() {
		c.undecidedSince = a.now
		a.after(rebootPatience, a.advance)
	}
	return a.now.Sub(c.undecidedSince) < rebootPatience
}

// stumble has a task crash, and start again by its restart policy.
func (a *simAgent) stumble(c *simCopy) {
	a.say("%s on %s crashes", c, a.name)
	c.running, c.passing, c.resting = false, false, true
	c.withdraw()
	a.after(a.between(time.Second, 15*time.Second), func() {
		c.resting = false
		a.advance()
	})
	a.advance()
}

func (a *simAgent) hasLeave(c *simCopy) bool {
	used, leaving := c.Placed.Memory, false
	for _, other := range a.copies {
		if other.running || other.resting && other.end == 0 {
			used, leaving = used+other.Placed.Memory, leaving || other.ending()
		}
	}
	if a.settledAt.After(a.now) || leaving && used > a.info.Capacity.Memory || !c.Claimed && c.tether() > 0 && a.now.Sub(a.lease) >= c.tether()/2 {
		return false
	}
	c.claiming = c.Placed.Claim
	return c.Claimed || !c.Placed.Claim
}

func (a *simAgent) run(c *simCopy) {
	a.say("%s runs %s", a.name, c)
	c.running, c.since, c.input = true, a.now, a.inputs[c.spec.Name]
	c.withdraw()
	c.process++
	a.checkStart(a, c)
	if c.spec.Batch() {
		result := pick(a.sim, pb.Status_complete, pb.Status_complete, pb.Status_complete, pb.Status_failed)
		a.whileRunning(c, a.between(100*time.Millisecond, 15*time.Second), func() { a.exit(c, result) })
		return
	}
	a.whileRunning(c, a.between(0, 2*time.Second), func() {
		if c.command() == "crash" {
			a.exit(c, pb.Status_failed)
			return
		} else if c.dying {
			return
		}
		c.passing = c.command() != "sick" && c.input >= 0
		if c.passing {
			c.health = pb.Status_healthy
			if c.restart != nil {
				c.restart = &pb.InputRestart{Number: c.restart.Number, Cause: c.restart.Cause}
			}
		} else if c.health == pb.Status_undecided {
			c.health = pb.Status_unhealthy
		}
		a.advance()
	})
}

func (a *simAgent) whileRunning(c *simCopy, d time.Duration, do func()) {
	process := c.process
	a.after(d, func() {
		if c.running && c.process == process {
			do()
		}
	})
}

func (a *simAgent) kill(c *simCopy) {
	if c.running && !c.dying {
		c.dying = true
		a.whileRunning(c, a.between(0, killTimeout), func() { a.exit(c, pb.Status_stopped) })
	}
}

func (a *simAgent) exit(c *simCopy, how pb.Status_State) {
	a.say("%s on %s has ended as %s", c, a.name, how)
	if c.bouncing && how == pb.Status_stopped {
		how = pb.Status_no_state
	}
	c.running, c.dying, c.passing, c.bouncing, c.end = false, false, false, false, how
	c.withdraw()
	a.advance()
}

// status returns nil when there is no news.
func (c *simCopy) status() *pb.Status {
	state := cmp.Or(c.end, pb.Status_pending)
	if c.running {
		state = pb.Status_running
	}
	if c.end == 0 && (c.Stop || c.released || c.reported == nil && !c.running && !c.claiming) {
		return nil
	}
	task := &pb.TaskStatus{Name: "t", State: pb.TaskStatus_State(pb.TaskStatus_State_value[state.String()]), Since: pb.Time(c.since)}
	status := &pb.Status{
		State: state, Version: c.Version, Health: c.health, Claimed: c.claiming || c.Claimed, Tasks: []*pb.TaskStatus{task}, InputRestart: c.restart,
	}
	if c.spec.Batch() {
		status.Started = pb.Time(c.since)
	} else {
		status.Checks = []*pb.CheckStatus{{Name: "c", Passing: c.passing}}
	}
	if c.resting && c.end == 0 {
		task.State = pb.TaskStatus_restarting
	}
	return status
}
