package job

import (
	"google.golang.org/protobuf/proto"

	"muster/internal/job/constraint"
	"muster/pb"
)

// Draft is a spec that has yet to be completed, with the settings that go with it.
type Draft struct {
	Spec     *pb.JobSpec
	Settings Settings
}

// NewDraft returns a draft of spec in which no zero is given yet.
func NewDraft(spec *pb.JobSpec) Draft { return Draft{Spec: spec, Settings: Settings{}} }

// DraftOf is the inverse of Complete. It returns a draft that completes to a copy
// of spec, which must be complete. The draft gives each zero that would otherwise
// turn into a default, and leaves out each default that it would be an error to state.
func DraftOf(spec *pb.JobSpec) Draft {
	d := NewDraft(proto.CloneOf(spec))
	for i, g := range d.Spec.Groups {
		path := Path("groups").Index(i)
		d.Settings.Give(path.Field("count"))
		d.reopenPolicies(path, g)
		for k, t := range g.Tasks {
			d.reopenTask(path.Field("tasks").Index(k), t)
		}
		for k, c := range g.Constraints {
			d.reopenConstraint(path.Field("constraints").Index(k), c)
		}
		for k, a := range g.Affinities {
			d.reopenConstraint(path.Field("affinities").Index(k).Field("when"), a.When)
		}
		for k, svc := range g.Services {
			d.reopenService(path.Field("services").Index(k), svc)
			d.reopenAddresses(path.Field("services").Index(k), g, svc)
		}
	}
	return d
}

func (d Draft) reopenPolicies(path Path, g *pb.Group) {
	// Only a system job that has no update policy of its own has no stagger.
	if d.Spec.PerNode() && g.Update.GetStagger() == nil {
		g.Update = nil
	}
	if NoEffect(d.Spec, g, "reschedule") != "" {
		g.Reschedule = nil
	}
	d.Settings.Give(path.Field("update.max_parallel"), path.Field("reschedule.attempts"), path.Field("reschedule.unlimited"))

	if startsBeforeStopping(d.Spec, g) {
		d.Settings.Give(path.Field("update.canary"))
	}

	// A group that stops its tasks by itself cannot also say how long it is waited for.
	if g.Disconnect.StopOnClientAfter != nil {
		g.Disconnect.LostAfter = nil
	}
	// Most groups would get a warning for stating how they reconcile.
	if g.Disconnect.Reconcile == defaultReconcile(g.Data() != "") {
		g.Disconnect.Reconcile = pb.Disconnect_no_reconcile
	}
	// It is an error to state both of these, so only batch work with no reschedule policy can have them.
	if g.Disconnect.Reconcile == pb.Disconnect_keep_replacement && !g.Disconnect.Replace {
		g.Reschedule = nil
		return
	}
	d.Settings.Give(path.Field("disconnect.replace"))
}

func (d Draft) reopenTask(path Path, t *pb.Task) {
	d.Settings.Give(path.Field("restart.attempts"))
	for i, template := range t.Templates {
		if template.Source == "" {
			d.Settings.Give(path.Field("templates").Index(i).Field("data"))
		}
		d.Settings.Give(path.Field("templates").Index(i).Field("change_script.command"))
	}
	for _, field := range driverOf(t).zeroFields {
		d.Settings.Give(path.Field(t.DriverName()).Field(field))
	}
}

func (d Draft) reopenConstraint(path Path, c *pb.Constraint) {
	if c.Operator != constraint.DistinctHosts && c.Operator != constraint.IsSet && c.Operator != constraint.IsNotSet {
		d.Settings.Give(path.Field("value"))
	}
}

func (d Draft) reopenService(path Path, svc *pb.Service) {
	d.Settings.Give(path.Field("name"))
	for i, c := range svc.Checks {
		check := path.Field("checks").Index(i)
		d.Settings.Give(check.Field("name"))
		if c.Type == pb.Check_script {
			d.Settings.Give(check.Field("command"))
		}
		// The port of the service is a name already, which the check's task might take for its own label.
		if c.Port == svc.Port {
			c.Port = ""
		}
	}
}
