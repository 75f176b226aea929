package jobspec

import (
	"time"

	"github.com/hashicorp/hcl/v2"

	"muster/pb"
)

// disconnect reads a group's disconnect block, or the three settings that came before it.
// rescheduled says that the file has a reschedule block for the group.
func (b *block) disconnect(g *pb.Group, spec *pb.JobSpec, rescheduled bool) {
	// Batch work that is lost may have been done, so it is tried again only if the file asks.
	d := &pb.Disconnect{LostAfter: seconds(120), Reconcile: pb.Disconnect_best_score, Replace: !spec.Batch() || rescheduled && !spec.PerNode()}
	g.Disconnect = d
	data := g.Data()
	if data != "" { // a network blip must not start a second database
		d.Replace, d.Reconcile = false, pb.Disconnect_keep_original
	}
	given := map[string]hcl.Range{} // by the newer name
	note := func(from *block, name, as string) {
		if !from.has(name) {
			return
		} else if first, twice := given[as]; twice {
			b.fail(from.where(name), "%s says the same as the older setting on line %d; keep only this one", name, first.Start.Line)
		}
		given[as] = from.where(name)
	}

	b.duration("max_client_disconnect", &d.LostAfter, 0)
	b.duration("stop_after_client_disconnect", &d.StopOnClientAfter, time.Second)
	prevent := !d.Replace
	b.boolean("prevent_reschedule_on_lost", &prevent)
	d.Replace = !prevent
	note(b, "max_client_disconnect", "lost_after")
	note(b, "stop_after_client_disconnect", "stop_on_client_after")
	note(b, "prevent_reschedule_on_lost", "replace")

	if own := b.one("disconnect"); own != nil {
		own.duration("lost_after", &d.LostAfter, 0)
		own.duration("stop_on_client_after", &d.StopOnClientAfter, time.Second)
		own.boolean("replace", &d.Replace)
		choice(own, "reconcile", &d.Reconcile, named[pb.Disconnect_Reconcile](pb.Disconnect_Reconcile_value))
		for _, name := range []string{"lost_after", "stop_on_client_after", "replace", "reconcile"} {
			note(own, name, name)
		}
		own.done()
	}

	lostAfter, tolerates := given["lost_after"]
	stopAfter, stops := given["stop_on_client_after"]
	reconcile, reconciles := given["reconcile"]
	replace, saysReplace := given["replace"]
	switch {
	case tolerates && stops:
		b.fail(stopAfter, "this stops the tasks of a node that is cut off, and line %d waits for them to come back; keep one of the two", lostAfter.Start.Line)
	case data != "" && !saysReplace && d.Reconcile == pb.Disconnect_keep_replacement:
		b.fail(reconcile, "there is no replacement to keep, as the group has data on its node (%s); to have one, add replace = true", data)
	case data != "" && !saysReplace && !stops && g.Update.GetCanary() > 0:
		b.warn(b.at, "canary has no effect: it would be a second copy, and the group has data on its node (%s); to allow one, add disconnect { replace = true }", data)
		g.Update.Canary, g.Update.AutoPromote = 0, false
	case saysReplace && !d.Replace && d.Reconcile == pb.Disconnect_keep_replacement:
		b.fail(reconcile, "there is no replacement to keep, as line %d forbids one; remove reconcile", replace.Start.Line)
	case spec.Type == pb.JobSpec_sysbatch && d.Replace:
		b.fail(replace, "no other node can stand in for one that a sysbatch job has lost; remove this")
	case g.Exclusive() && g.Update.GetCanary() > 0:
		if !stops {
			stopAfter = replace
		}
		b.fail(stopAfter, "this forbids two copies of one slot, and a canary is a second copy; remove canary from the update block")
	case reconciles && (spec.Type != pb.JobSpec_service || stops):
		b.warn(reconcile, "reconcile has no effect: this group never has two copies to choose between")
	}
}

// named returns an enum's values, all but its zero, by their names.
func named[E ~int32](numbers map[string]int32) map[string]E {
	values := map[string]E{}
	for name, n := range numbers {
		if n != 0 {
			values[name] = E(n)
		}
	}
	return values
}
