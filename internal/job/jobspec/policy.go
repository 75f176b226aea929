package jobspec

import (
	"slices"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// This file reads the blocks that are inherited setting by setting. Each
// function takes them outermost first, with nil for one that is absent.

func present(blocks []*block) []*block {
	return slices.DeleteFunc(blocks, func(b *block) bool { return b == nil })
}

// policies reads what the leader goes by when it replaces the group's allocs.
func (b *block) policies(g *pb.Group, from inherited) {
	spec, ownUpdate, ownMigrate, ownReschedule := from.spec, b.one("update"), b.one("migrate"), b.one("reschedule")
	if spec.Batch() {
		noEffect("a run keeps its version, so there is no rollout", from.update, ownUpdate)
		b.duration("max_run_duration", &g.MaxRunDuration, time.Millisecond)
	} else {
		g.Update = update(spec.PerNode(), from.update, ownUpdate)
		if b.attribute("max_run_duration") != nil {
			b.fail(b.where("max_run_duration"), `max_run_duration is for work that ends; set type = "batch" in the job`)
		}
	}
	if spec.Type == pb.JobSpec_service {
		g.Migrate = migrate(from.migrate, ownMigrate)
	} else {
		noEffect("only the allocs of a service move when a node is drained", from.migrate, ownMigrate)
	}
	if spec.Type == pb.JobSpec_sysbatch {
		g.Reschedule = &pb.Reschedule{}
		noEffect("no other node can stand in; use restart", from.reschedule, ownReschedule)
	} else {
		g.Reschedule = reschedule(spec, from.reschedule, ownReschedule)
	}
	b.disconnect(g, spec, from.reschedule != nil || ownReschedule != nil)
}

// noEffect takes whole blocks that mean nothing in this kind of job, with a warning.
func noEffect(why string, blocks ...*block) {
	for _, b := range present(blocks) {
		b.warn(b.at, "%s has no effect: %s", b.kind, why)
	}
}

var healthChecks = map[string]pb.Update_HealthCheck{"checks": pb.Update_checks, "task_states": pb.Update_task_states}

func migrate(blocks ...*block) *pb.Migrate {
	m := &pb.Migrate{MaxParallel: 1, HealthCheck: pb.Update_checks, MinHealthyTime: seconds(10), HealthyDeadline: seconds(5 * 60)}
	blocks = present(blocks)
	for _, b := range blocks {
		b.number("max_parallel", &m.MaxParallel, 1, MaxCount)
		choice(b, "health_check", &m.HealthCheck, healthChecks)
		b.duration("min_healthy_time", &m.MinHealthyTime, 0)
		b.duration("healthy_deadline", &m.HealthyDeadline, time.Millisecond)
		b.done()
	}
	if wait := m.MinHealthyTime.AsDuration(); wait >= m.HealthyDeadline.AsDuration() {
		b := blocks[len(blocks)-1]
		b.fail(b.where("healthy_deadline"), "no alloc could ever be healthy: healthy_deadline must be longer than min_healthy_time (%s)", textfmt.Duration(wait))
	}
	return m
}

func update(system bool, blocks ...*block) *pb.Update {
	u := &pb.Update{
		MaxParallel: 1, HealthCheck: pb.Update_checks,
		MinHealthyTime: seconds(10), HealthyDeadline: seconds(5 * 60), ProgressDeadline: seconds(10 * 60),
	}
	blocks = present(blocks)
	if len(blocks) == 0 {
		if system {
			u.MaxParallel = 0 // one node at a time would take days on a large cluster
		}
		return u
	}
	if system {
		u.Stagger = seconds(30)
	}
	for _, b := range blocks {
		b.number("max_parallel", &u.MaxParallel, 0, MaxCount)
		choice(b, "health_check", &u.HealthCheck, healthChecks)
		b.duration("min_healthy_time", &u.MinHealthyTime, 0)
		b.duration("healthy_deadline", &u.HealthyDeadline, time.Millisecond)
		b.duration("progress_deadline", &u.ProgressDeadline, 0)
		b.number("canary", &u.Canary, 0, MaxCount)
		b.boolean("auto_promote", &u.AutoPromote)
		b.boolean("auto_revert", &u.AutoRevert)
		if system {
			b.duration("stagger", &u.Stagger, 0)
		} else {
			b.noEffect("stagger", "it paces system jobs, and a service is paced by min_healthy_time")
		}
		b.done()
	}

	b, wait := blocks[len(blocks)-1], u.MinHealthyTime.AsDuration()
	switch progress := u.ProgressDeadline.AsDuration(); {
	case wait >= u.HealthyDeadline.AsDuration():
		b.fail(b.where("healthy_deadline"), "no alloc could ever be healthy: healthy_deadline must be longer than min_healthy_time (%s)", textfmt.Duration(wait))
	case progress > 0 && wait >= progress:
		b.fail(b.where("progress_deadline"), "no deployment could ever succeed: progress_deadline must be longer than min_healthy_time (%s)", textfmt.Duration(wait))
	case system && u.Canary > 0 && u.AutoPromote:
		b.warn(b.where("canary"), "canary has no effect in a system job: the first max_parallel nodes must be healthy before the rest follow")
		u.Canary, u.AutoPromote = 0, false
	case system && u.Canary > 0:
		b.fail(b.where("canary"), "Muster does not have canaries for system jobs; pace the rollout with max_parallel")
	case u.AutoPromote && u.Canary == 0:
		b.warn(b.where("auto_promote"), "auto_promote has no effect: there is no canary")
	}
	return u
}

func reschedule(spec *pb.JobSpec, blocks ...*block) *pb.Reschedule {
	p := &pb.Reschedule{Delay: seconds(30), DelayFunction: pb.Reschedule_exponential, MaxDelay: seconds(3600), Unlimited: true}
	if spec.Batch() {
		p.Attempts, p.Interval, p.Delay, p.DelayFunction, p.Unlimited = 1, seconds(24*3600), seconds(5), pb.Reschedule_constant, false
	} else if spec.PerNode() {
		p.Delay, p.MaxDelay = seconds(5), seconds(300) // no other node can stand in meanwhile
	}
	blocks = present(blocks)
	if len(blocks) == 0 {
		return p
	}
	explicit := false
	for _, b := range blocks {
		b.number("attempts", &p.Attempts, 0, MaxAttempts)
		b.duration("interval", &p.Interval, 0)
		// The floor bounds the rate at which a crash loop can write to the store.
		b.duration("delay", &p.Delay, time.Second)
		b.duration("max_delay", &p.MaxDelay, 0)
		choice(b, "delay_function", &p.DelayFunction, map[string]pb.Reschedule_Function{
			"constant": pb.Reschedule_constant, "exponential": pb.Reschedule_exponential, "fibonacci": pb.Reschedule_fibonacci,
		})
		b.boolean("unlimited", &p.Unlimited)
		explicit = explicit || b.has("unlimited")
		if b.has("attempts") && !explicit {
			p.Unlimited = false // whoever counts attempts means them to run out
		}
		b.done()
	}

	switch b := blocks[len(blocks)-1]; {
	case p.Unlimited && p.Attempts > 0 && b.has("attempts"):
		b.warn(b.where("attempts"), "attempts has no effect: unlimited is true")
	case !p.Unlimited && p.Attempts > 0 && p.Interval.AsDuration() == 0:
		b.fail(b.where("attempts"), `attempts are counted within an interval; add one, such as interval = "1h"`)
	case p.DelayFunction != pb.Reschedule_constant && p.MaxDelay.AsDuration() < p.Delay.AsDuration():
		b.fail(b.where("max_delay"), "max_delay must be at least delay (%s)", textfmt.Duration(p.Delay.AsDuration()))
	}
	return p
}

func restart(spec *pb.JobSpec, blocks ...*block) *pb.Restart {
	p := &pb.Restart{Attempts: 2, Interval: seconds(30 * 60), Delay: seconds(15), Mode: pb.Restart_fail}
	if spec.Batch() {
		p.Attempts, p.Interval = 3, seconds(24*3600)
	}
	for _, b := range present(blocks) {
		b.number("attempts", &p.Attempts, 0, 1<<30)
		b.duration("interval", &p.Interval, time.Millisecond)
		b.duration("delay", &p.Delay, 0)
		choice(b, "mode", &p.Mode, map[string]pb.Restart_Mode{"fail": pb.Restart_fail, "delay": pb.Restart_wait})
		b.noEffect("render_templates", "templates are rendered again whenever their inputs change")
		b.done()
	}
	return p
}
