package job

import (
	"cmp"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// This file holds the policies by which tasks are restarted and allocs are replaced.

const (
	defaultMinHealthyTime  = 10 * time.Second
	defaultHealthyDeadline = 5 * time.Minute
)

func (s scope) completePolicies(g *pb.Group) {
	if !s.spec.Batch() && s.isMentioned("max_run_duration") {
		s.refuseUnlessBatch("max_run_duration")
	}
	if s.hasEffect("update") {
		s.completeUpdate(g)
	}
	if s.hasEffect("migrate") {
		m := ensure(&g.Migrate)
		s.child("migrate", m).completeMigrate(m)
	}

	reschedules := s.hasEffect("reschedule")
	askedToReschedule := g.Reschedule != nil
	r := ensure(&g.Reschedule)
	if reschedules {
		s.child("reschedule", r).completeReschedule(r)
	}
	s.completeDisconnect(g, askedToReschedule)
}

func (s scope) completeUpdate(g *pb.Group) {
	paced := g.Update != nil
	u := ensure(&g.Update)
	update := s.child("update", u)
	update.dropIneffective("stagger")

	// A system job that does not ask for a pace is updated all at once, because
	// one node at a time would take days on a large cluster.
	if paced || !s.spec.PerNode() {
		setDefault(update, "max_parallel", &u.MaxParallel, 1)
	}
	if paced && s.spec.PerNode() {
		defaultDuration(&u.Stagger, 30*time.Second)
	}
	u.HealthCheck = cmp.Or(u.HealthCheck, pb.Update_checks)
	defaultDuration(&u.MinHealthyTime, defaultMinHealthyTime)
	defaultDuration(&u.HealthyDeadline, defaultHealthyDeadline)
	defaultDuration(&u.ProgressDeadline, 10*time.Minute)

	if update.checkHealthyDeadline(u) && update.checkProgressDeadline(u) {
		update.completeCanary(u)
	}
}

// checkHealthyDeadline reports whether an alloc has time to become healthy.
func (s scope) checkHealthyDeadline(p pb.HealthPolicy) bool {
	wait := p.GetMinHealthyTime().AsDuration()
	if wait >= p.GetHealthyDeadline().AsDuration() {
		s.errorf("healthy_deadline", "no alloc could ever be healthy: healthy_deadline must be longer than min_healthy_time (%s)",
			textfmt.Duration(wait))
		return false
	}
	return true
}

// checkProgressDeadline reports whether a deployment has time to make progress. Zero is no deadline.
func (s scope) checkProgressDeadline(u *pb.Update) bool {
	wait, deadline := u.MinHealthyTime.AsDuration(), u.ProgressDeadline.AsDuration()
	if deadline > 0 && wait >= deadline {
		s.errorf("progress_deadline", "no deployment could ever succeed: progress_deadline must be longer than min_healthy_time (%s)",
			textfmt.Duration(wait))
		return false
	}
	return true
}

func (s scope) completeCanary(u *pb.Update) {
	systemCanary := s.spec.PerNode() && u.Canary > 0
	switch {
	case systemCanary && u.AutoPromote:
		s.warnf("canary", "canary has no effect in a system job: the first max_parallel nodes must be healthy before the rest follow")
		dropCanary(u)
	case systemCanary:
		s.errorf("canary", "Muster does not have canaries for system jobs; pace the rollout with max_parallel")
	case u.AutoPromote && u.Canary == 0:
		s.warnf("auto_promote", "auto_promote has no effect: there is no canary")
	}
}

func dropCanary(u *pb.Update) {
	u.Canary = 0
	u.AutoPromote = false
}

func (s scope) completeMigrate(m *pb.Migrate) {
	m.MaxParallel = cmp.Or(m.MaxParallel, 1)
	m.HealthCheck = cmp.Or(m.HealthCheck, pb.Update_checks)
	defaultDuration(&m.MinHealthyTime, defaultMinHealthyTime)
	defaultDuration(&m.HealthyDeadline, defaultHealthyDeadline)
	s.checkHealthyDeadline(m)
}

func (s scope) completeReschedule(r *pb.Reschedule) {
	countsAttempts := s.isMentioned("attempts")
	switch {
	case s.spec.Batch():
		setDefault(s, "attempts", &r.Attempts, 1)
		defaultDuration(&r.Interval, 24*time.Hour)
		defaultDuration(&r.Delay, 5*time.Second)
		r.DelayFunction = cmp.Or(r.DelayFunction, pb.Reschedule_constant)
	case s.spec.PerNode():
		// The delays are short, because no other node can stand in meanwhile.
		defaultDuration(&r.Delay, 5*time.Second)
		defaultDuration(&r.MaxDelay, 5*time.Minute)
	}
	defaultDuration(&r.Delay, 30*time.Second)
	defaultDuration(&r.MaxDelay, time.Hour)
	r.DelayFunction = cmp.Or(r.DelayFunction, pb.Reschedule_exponential)

	// Whoever counts attempts means them to run out, unless they also mention unlimited.
	limited := countsAttempts && !s.isMentioned("unlimited")
	setDefault(s, "unlimited", &r.Unlimited, !s.spec.Batch() && !limited)

	ownAttempts := countsAttempts && !s.setting("attempts").Inherited
	switch {
	case r.Unlimited && r.Attempts > 0 && ownAttempts:
		s.warnf("attempts", "attempts has no effect: unlimited is true")
	case !r.Unlimited && r.Attempts > 0 && r.Interval.AsDuration() == 0:
		s.errorf("attempts", `attempts are counted within an interval; add one, such as interval = "1h"`)
	case r.DelayFunction != pb.Reschedule_constant && r.MaxDelay.AsDuration() < r.Delay.AsDuration():
		s.errorf("max_delay", "max_delay must be at least delay (%s)", textfmt.Duration(r.Delay.AsDuration()))
	}
}

func (s scope) completeRestart(r *pb.Restart) {
	if s.spec.Batch() {
		setDefault(s, "attempts", &r.Attempts, 3)
		defaultDuration(&r.Interval, 24*time.Hour)
	} else {
		setDefault(s, "attempts", &r.Attempts, 2)
		defaultDuration(&r.Interval, 30*time.Minute)
	}
	defaultDuration(&r.Delay, 15*time.Second)
	r.Mode = cmp.Or(r.Mode, pb.Restart_fail)
}

// completeDisconnect decides what becomes of a group's allocs when their node
// falls silent. Its scope is the group.
func (s scope) completeDisconnect(g *pb.Group, askedToReschedule bool) {
	d := ensure(&g.Disconnect)
	disconnect := s.child("disconnect", d)
	waits := disconnect.isMentioned("lost_after")
	stops := disconnect.isMentioned("stop_on_client_after")
	saysReplace := disconnect.isMentioned("replace")
	saysReconcile := disconnect.isMentioned("reconcile")

	data := g.Data()
	defaultDuration(&d.LostAfter, 2*time.Minute)
	d.Reconcile = cmp.Or(d.Reconcile, defaultReconcile(data != ""))
	// A short loss of the network must not start a second database. And batch work
	// that is lost may have been done, so it is tried again only if the job asks.
	mayRunAgain := !s.spec.Batch() || askedToReschedule
	setDefault(disconnect, "replace", &d.Replace, data == "" && mayRunAgain)

	heldByData := data != "" && !saysReplace
	hasCanary := g.Update.GetCanary() > 0
	keepsReplacement := d.Reconcile == pb.Disconnect_keep_replacement
	neverTwoCopies := s.spec.Type != pb.JobSpec_service || stops
	switch {
	case waits && stops:
		disconnect.errorf("stop_on_client_after",
			"this stops the tasks of a node that is cut off, and %s waits for them to come back; keep one of the two",
			disconnect.place("lost_after"))
	case heldByData && keepsReplacement:
		disconnect.errorf("reconcile",
			"there is no replacement to keep, as the group has data on its node (%s); to have one, add replace = true", data)
	case heldByData && !stops && hasCanary:
		s.warnf(self, "canary has no effect: it would be a second copy, and the group has data on its node (%s); "+
			"to allow one, add disconnect { replace = true }", data)
		dropCanary(g.Update)
	case saysReplace && !d.Replace && keepsReplacement:
		disconnect.errorf("reconcile", "there is no replacement to keep, as %s forbids one; remove reconcile",
			disconnect.place("replace"))
	case s.spec.Type == pb.JobSpec_sysbatch && d.Replace:
		disconnect.errorf("replace", "no other node can stand in for one that a sysbatch job has lost; remove this")
	case g.Exclusive() && hasCanary:
		field := "replace"
		if stops {
			field = "stop_on_client_after"
		}
		disconnect.errorf(field, "this forbids two copies of one slot, and a canary is a second copy; "+
			"remove canary from the update block")
	case saysReconcile && neverTwoCopies:
		disconnect.warnf("reconcile", "reconcile has no effect: this group never has two copies to choose between")
	}
}

func defaultReconcile(hasData bool) pb.Disconnect_Reconcile {
	if hasData {
		return pb.Disconnect_keep_original
	}
	return pb.Disconnect_best_score
}
