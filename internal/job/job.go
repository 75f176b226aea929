package job

import (
	"cmp"
	"path"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// The namespace and the priority of a job that gives none, and the count of a group that gives none.
const (
	DefaultNamespace = "default"
	DefaultPriority  = 50
	DefaultCount     = 1
)

// Complete turns the spec that a reader has built into the one that is stored. It
// changes spec in place: it fills in defaults, puts values in their stored form
// and drops what has no effect. No two fields of spec may share a message.
//
// If a value is out of its range, the report has only such errors, because the
// other rules count on the ranges.
func Complete(spec *pb.JobSpec, doc Document) Report {
	c := &completion{spec: spec, doc: doc, routes: map[string]string{}}
	root := scope{completion: c, message: spec}

	root.checkLimits()
	if len(c.report.Errors) > 0 {
		return c.report
	}

	root.completeJob(spec)
	if root.isSound() && proto.Size(spec) > MaxSize {
		c.report.addError(Problem{Kind: TooLarge, Message: "the job is larger than the limit of 1 MiB; keep large data outside it"})
	}
	return c.report
}

func (s scope) completeJob(spec *pb.JobSpec) {
	setDefault(s, "namespace", &spec.Namespace, DefaultNamespace)
	spec.Type = cmp.Or(spec.Type, pb.JobSpec_service)
	spec.Priority = cmp.Or(spec.Priority, DefaultPriority)

	s.check("name", CheckName(spec.Name))
	s.check("namespace", checkNamespace(spec.Namespace))
	s.completeTriggers(spec)
	s.completeNotify(spec)
	for _, glob := range spec.Datacenters {
		if _, err := path.Match(glob, ""); err != nil || glob == "" {
			s.errorf("datacenters", `%q is not a datacenter's name, or a pattern such as "eu-*"`, glob)
		}
	}

	names := NameSet{}
	for i, g := range spec.Groups {
		s.element("groups", i, g).checkName("group", g.Name, names)
	}
	for i, g := range spec.Groups {
		s.element("groups", i, g).completeGroup(g)
	}
	if len(spec.Groups) == 0 && s.isSound() {
		s.errorf(self, `the job has nothing to run; add: group "name" { task "name" { ... } }`)
	}
}

func (s scope) completeGroup(g *pb.Group) {
	setDefault(s, "count", &g.Count, DefaultCount)
	if s.spec.PerNode() && g.Count != 1 {
		s.errorf("count", "a %s job runs once on each node; remove count", s.spec.Type)
	}
	s.completeStorage(g)
	s.completeNetwork(g)
	s.completePlacement(g)

	names := NameSet{}
	for i, t := range g.Tasks {
		task := s.element("tasks", i, t)
		task.checkName("task", t.Name, names)
		task.completeTask(g, t)
	}

	// The rest depends on the tasks: on their drivers, their mounts and their names.
	s.checkNetworkOfTasks(g)
	s.checkRoles(g)
	s.completePolicies(g)
	s.completeClusterPorts(g)
	s.completeServices(g)
	s.defaultToCanary(g)
	if len(g.Tasks) == 0 && s.isSound() {
		s.errorf(self, `the group has nothing to run; add: task "name" { ... }`)
	}
}

// checkRoles checks that a group has at most one leader, and at least one main task.
func (s scope) checkRoles(g *pb.Group) {
	var leader *pb.Task
	for i, t := range g.Tasks {
		switch {
		case !t.Leader:
		case leader == nil:
			leader = t
		default:
			s.element("tasks", i, t).errorf("leader", "the group has a leader already, which is %q", leader.Name)
		}
	}

	isMain := func(t *pb.Task) bool { return t.Lifecycle == nil }
	if len(g.Tasks) > 0 && !slices.ContainsFunc(g.Tasks, isMain) {
		s.errorf(self, "every task of the group has a lifecycle block, so there is no main task for them to run around; remove one")
	}
}
