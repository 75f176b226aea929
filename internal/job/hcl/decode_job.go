package hcl

import (
	"slices"
	"time"

	"github.com/hashicorp/hcl/v2/hclsyntax"

	"muster/internal/job"
	"muster/internal/job/schedule"
	"muster/pb"
)

// jobDefaults is what a job block hands down to its groups.
type jobDefaults struct {
	meta                        map[string]string
	update, reschedule, migrate *block
	rules                       []rule
}

// decodeJob builds r.spec from a job block, and returns the origins of its fields.
func (r *reader) decodeJob(b *block) origins {
	spec := &pb.JobSpec{Name: b.label, Namespace: r.source.Namespace}
	r.spec = spec
	d := newRootDecoder(b, spec)

	d.decodeIdentity(spec)
	d.read("type", "priority")
	d.decodeTriggers(spec)
	for _, notify := range d.unlabelled("notify") {
		n := &pb.Notify{}
		d.element(notify, "notify", n).decodeNotify(n)
	}
	d.read("datacenters")
	d.oneOf("node_pool", "default", "all")
	d.ignore("region", "a Muster cluster is one region")
	d.ignore("all_at_once", "each alloc is placed as soon as it fits")
	ignoreBlocks("it is for Nomad's web pages", d.optional("ui"))
	d.ignoreConsul()
	d.refuseDynamic("task")

	defaults := jobDefaults{
		meta:       d.textMap("meta", nil),
		update:     d.optional("update"),
		reschedule: d.optional("reschedule"),
		migrate:    d.optional("migrate"),
		rules:      d.decodeRules(),
	}
	for _, child := range d.limited("groups", append(d.labelled("group"), d.labelled("task")...)) {
		if child.kind == "task" {
			child = child.wrapInGroup()
		}
		g := &pb.Group{Name: child.label}
		d.element(child, "groups", g).decodeGroup(g, defaults)
	}
	d.doneOrIncomplete()
	return d.origins
}

func (d decoder) decodeIdentity(spec *pb.JobSpec) {
	// The label names the job, unless id does. The setting called name never does.
	d.derive("id", "name", job.Given)
	d.readAs("id", "name")
	if name, ok := d.text("name"); ok && name != spec.Name {
		d.warnf(d.rangeOf("name"), "name has no effect: the job is called %q everywhere", spec.Name)
	}

	d.read("namespace")
	if asked := d.source.Namespace; asked != "" && asked != spec.Namespace {
		d.warnf(d.rangeOf("namespace"), "the file's namespace %q is used, not %q", spec.Namespace, asked)
	}
}

func (b *block) ignoreConsul() {
	ignoreBlocks("Muster registers and checks services itself", b.optional("consul"))
}

// wrapInGroup returns the group that a task directly inside a job stands for.
// Messages still call it a task, as the file does.
func (b *block) wrapInGroup() *block {
	task := &hclsyntax.Block{Type: "task", Labels: []string{b.label}, Body: b.body, TypeRange: b.at}
	group := b.newChild("task", b.at, &hclsyntax.Body{Blocks: hclsyntax.Blocks{task}})
	group.label = b.label
	return group
}

// decodeTriggers reads what starts the runs of a batch job.
func (d decoder) decodeTriggers(spec *pb.JobSpec) {
	periodic, parameterized, after := d.optional("periodic"), d.optional("parameterized"), d.optional("after")
	if periodic != nil {
		spec.Periodic = &pb.Periodic{}
		d.child(periodic, "periodic", spec.Periodic).decodePeriodic(spec.Periodic)
	}
	if after != nil {
		spec.After = &pb.After{}
		d.child(after, "after", spec.After).readAll()
	}
	if parameterized != nil {
		spec.Parameterized = &pb.Parameterized{}
		d.child(parameterized, "parameterized", spec.Parameterized).readAll()
	}
}

func (d decoder) decodePeriodic(p *pb.Periodic) {
	d.read("crons", "time_zone", "catch_up", "late_limit", "jitter")
	if cron, ok := d.text("cron"); ok {
		p.Crons = []string{cron}
		d.derive("cron", "crons", job.Given)
		if d.has("crons") {
			d.errorf(d.rangeOf("cron"), "give either cron or crons; crons takes a list")
		}
	}
	if enabled, ok := d.boolean("enabled"); ok {
		p.Disabled = !enabled
	}

	prohibited, _ := d.boolean("prohibit_overlap")
	if prohibited {
		p.Overlap = pb.Periodic_skip
	}
	d.read("overlap")
	if prohibited && p.Overlap == pb.Periodic_allow {
		d.errorf(d.rangeOf("overlap"), "this allows what prohibit_overlap forbids; keep one of the two")
	}

	zone, err := schedule.LoadZone(p.TimeZone)
	if err != nil {
		zone = time.UTC // Package job reports it.
	}
	p.StartsAt = pb.Time(d.timestamp("starts_at", zone))
	p.ExpiresAt = pb.Time(d.timestamp("expires_at", zone))
	d.doneOrIncomplete()

	for _, name := range []string{"cron", "crons", "expires_at"} {
		if d.has(name) {
			d.scheduleEnd = d.problem(d.rangeOf(name), "")
		}
	}
}

func (d decoder) decodeNotify(n *pb.Notify) {
	d.read("url", "format")
	if attr := d.body.Attributes["on"]; attr != nil && isTuple(attr.Expr) {
		d.decodeOutcomes(n)
	} else {
		d.read("on")
	}
	d.done()
}

// decodeOutcomes reads an `on` that is a list. Any two outcomes come to "any", which is the default.
func (d decoder) decodeOutcomes(n *pb.Notify) {
	listed, _ := d.texts("on")
	slices.Sort(listed)
	listed = slices.Compact(listed)

	unknown := func(word string) bool { return pb.Outcome_value[word] == 0 }
	switch {
	case len(listed) == 0 || slices.ContainsFunc(listed, unknown):
		d.errorf(d.rangeOf("on"), `on is "success", "failure" or "any"`)
	case len(listed) == 1:
		n.On = pb.Outcome(pb.Outcome_value[listed[0]])
	}
}

func isTuple(expr hclsyntax.Expression) bool {
	_, ok := expr.(*hclsyntax.TupleConsExpr)
	return ok
}
