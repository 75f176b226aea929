package jobspec

import (
	"cmp"
	"path"
	"regexp"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
)

var namespaceName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,127}$`)

// inherited is what a job hands down to its groups.
type inherited struct {
	spec                        *pb.JobSpec
	meta                        map[string]string
	update, reschedule, migrate *block
	placing                     placing
}

func (b *block) job() *pb.JobSpec {
	spec := &pb.JobSpec{Name: b.label, Namespace: cmp.Or(b.source.Namespace, DefaultNamespace), Type: pb.JobSpec_service, Priority: DefaultPriority}
	b.text("id", &spec.Name)
	if err := CheckName(spec.Name); err != nil {
		b.fail(b.where("id"), "%v", err)
	}
	if name := spec.Name; b.text("name", &name) && name != spec.Name {
		b.warn(b.where("name"), "name has no effect: the job is called %q everywhere", spec.Name)
	}
	if b.text("namespace", &spec.Namespace); !namespaceName.MatchString(spec.Namespace) {
		b.fail(b.where("namespace"), "%q cannot be a namespace: use up to 128 letters, digits, - and _", spec.Namespace)
	} else if asked := b.source.Namespace; asked != "" && asked != spec.Namespace {
		b.warn(b.where("namespace"), "the file's namespace %q is used, not %q", spec.Namespace, asked)
	}
	choice(b, "type", &spec.Type, map[string]pb.JobSpec_Type{
		"service": pb.JobSpec_service, "system": pb.JobSpec_system, "batch": pb.JobSpec_batch, "sysbatch": pb.JobSpec_sysbatch,
	})
	b.number("priority", &spec.Priority, 1, 100)
	b.launching(spec)
	b.notifying(spec)
	b.texts("datacenters", &spec.Datacenters)
	for _, glob := range spec.Datacenters {
		if _, err := path.Match(glob, ""); err != nil || glob == "" {
			b.fail(b.where("datacenters"), `%q is not a datacenter's name, or a pattern such as "eu-*"`, glob)
		}
	}
	b.noEffect("region", "a Muster cluster is one region")
	choice(b, "node_pool", new(bool), map[string]bool{"default": true, "all": true})
	b.noEffect("all_at_once", "each alloc is placed as soon as it fits")
	noEffect("it is for Nomad's web pages", b.one("ui"))
	b.noConsul()
	b.static("task")

	from := inherited{spec, b.textMap("meta", nil), b.one("update"), b.one("reschedule"), b.one("migrate"), b.placing(spec, placing{})}
	for _, child := range b.named(append(b.labelled("group"), b.labelled("task")...), maxGroups) {
		if child.kind == "task" {
			child = child.asGroup()
		}
		spec.Groups = append(spec.Groups, child.group(from))
	}
	if b.done(); len(spec.Groups) == 0 && len(b.errors) == 0 {
		b.fail(b.at, `the job has nothing to run; add: group "name" { task "name" { ... } }`)
	}
	return spec
}

func (b *block) group(from inherited) *pb.Group {
	spec := from.spec
	g := &pb.Group{Name: b.label, Count: 1}
	if b.number("count", &g.Count, 0, MaxCount); spec.PerNode() && g.Count != 1 {
		b.fail(b.where("count"), "a %s job runs once on each node; remove count", spec.Type)
	}
	b.duration("shutdown_delay", &g.ShutdownDelay, 0)
	b.noConsul()
	b.storage(g)
	network := b.one("network")
	if network != nil {
		network.network(g)
	}

	meta, restart := b.textMap("meta", from.meta), b.one("restart")
	tasks := b.named(b.labelled("task"), maxTasks)
	placing := b.placing(spec, from.placing)
	for _, child := range tasks {
		g.Tasks = append(g.Tasks, child.task(spec, g, meta, restart))
		placing = child.placing(spec, placing)
	}
	g.Constraints, g.Affinities, g.Spreads = placing.constraints, placing.affinities, placing.spreads
	if network != nil {
		network.checkNetwork(g)
	}
	b.checkRoles(g, tasks)
	b.policies(g, from) // whose defaults depend on the tasks' mounts
	// Services refer to tasks and ports, so they come after both.
	b.services(from.spec.Name, g, "")
	for _, child := range tasks {
		child.services(from.spec.Name, g, child.label)
		child.done()
	}
	if b.done(); len(tasks) == 0 && len(b.errors) == 0 {
		b.fail(b.at, `the group has nothing to run; add: task "name" { ... }`)
	}
	return g
}

func (b *block) noConsul() {
	noEffect("Muster registers and checks services itself", b.one("consul"))
}

func seconds(n time.Duration) *durationpb.Duration { return durationpb.New(n * time.Second) }
