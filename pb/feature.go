package pb

import (
	"slices"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// A Feature is something that this build can do and an earlier one cannot.
// Nodes report theirs by name, which is how a cluster of mixed builds gives
// each node only what it understands. A feature can ask two things:
//
//   - If it Stores something new, an older leader would drop that. So the store
//     does not write it until every member reports the feature. It then notes
//     that the feature is in use, and from then on no build that lacks it is
//     given a copy of the state.
//   - If it has NeededBy, an older agent would run a group wrongly. Such a group
//     is placed only on nodes that report the feature.
type Feature struct {
	// Name is stored and sent, so it never changes.
	Name string
	// Use is what a person does to use the feature. It can begin a sentence.
	Use string
	// Stores names the messages, fields and enum values that only this feature writes.
	Stores []protoreflect.FullName
	// Unasked says that a leader writes those of its own accord. While a member lacks the feature, a
	// write is then not refused: the leader keeps the fields in its memory. They must be ones that the next can do without.
	Unasked bool
	// Early says that it counts as in use as soon as every member has it. Otherwise a member that
	// has joined, and has yet to say what it has, could keep the leader from a first use.
	Early bool
	// NeededBy reports whether a group's node must have the feature. It may be nil.
	// It must not go by the group's count, so that a scale never changes where it may run.
	NeededBy func(*JobSpec, *Group) bool
}

// Features lists the features of this build. One is never removed, since its
// name may be stored. A test fails if a stored field has been added without one.
var Features = []Feature{
	{
		Name:    "bookkeeping",
		Use:     "keeping track of rollouts, restarts, schedules and nodes across a change of leader",
		Unasked: true,
		Stores: []protoreflect.FullName{
			"muster.v1.Home",
			"muster.v1.Remnant",
			"muster.v1.NodeInfo.features",
			"muster.v1.NodeInfo.version",
			"muster.v1.NodeRecord.back_since",
			"muster.v1.NodeRecord.flapping",
			"muster.v1.Deployment.failed_alloc",
			"muster.v1.Rollback.failed_alloc",
			"muster.v1.GroupProgress.proof",
			"muster.v1.GroupProgress.fallback_version",
			"muster.v1.GroupProgress.restarts_halted",
			"muster.v1.Intent.already_healthy",
			"muster.v1.Intent.not_flapping",
			"muster.v1.Intent.restart_granted",
			"muster.v1.Status.input_restart",
			"muster.v1.InputRestart",
			"muster.v1.Run.launched",
			"muster.v1.ScheduleRecord.overdue_through",
			"muster.v1.ScheduleRecord.skipping",
			"muster.v1.ScheduleRecord.spent",
			"muster.v1.TimeSpan",
		},
	},
	{
		Name:   "abandon-data",
		Use:    "moving a slot with --abandon-data",
		Stores: []protoreflect.FullName{"muster.v1.Intent.abandoned_in"},
	},
	{
		Name: "scale-in-rollout",
		Use:  "scaling a job during its rollout",
		Stores: []protoreflect.FullName{
			"muster.v1.JobRecord.scaled_from",
			"muster.v1.JobRecord.scaled_groups",
			"muster.v1.Receipt.within_rollout",
			"muster.v1.Deployment.scaled_version",
			"muster.v1.GroupProgress.unsettled",
		},
	},
	{
		Name:     "paced-restarts",
		Use:      "restarting copies in turn when a template changes",
		NeededBy: restartsForTemplates,
	},
	{
		Name: PullAhead,
		Use:  "pulling an image before the task that it replaces is stopped",
	},
	{
		Name: LogSearch,
		Use:  "reading logs by time or by text",
	},
	{
		Name:   "log-retention",
		Use:    "setting log_retention",
		Stores: []protoreflect.FullName{"muster.v1.Settings.log_retention"},
	},
	{
		Name:    "health",
		Use:     "keeping track of crashes and problems across a change of leader",
		Unasked: true,
		Stores: []protoreflect.FullName{
			"muster.v1.HealthChange",
			"muster.v1.HealthRecord",
			"muster.v1.NodeRecord.renewal_failure",
			"muster.v1.Notification.health",
			"muster.v1.Notification.problems",
			"muster.v1.Notification.text",
			"muster.v1.ScheduleRecord.last_success",
			"muster.v1.TaskStatus.crashes",
			"muster.v1.TaskStatus.restart_at",
		},
	},
	{
		Name: "notify-settings",
		Use:  "choosing a webhook's format, or one for the whole cluster",
		Stores: []protoreflect.FullName{
			"muster.v1.Notice.format",
			"muster.v1.Notify.format",
			"muster.v1.Settings.notify_format",
			"muster.v1.Settings.notify_on",
			"muster.v1.Settings.notify_url",
		},
	},
	{
		Name: UsageReports,
		Use:  "showing what tasks really use",
	},
	{
		Name:    Confinement,
		Use:     "confining the jobs of a namespace",
		Unasked: true,
		Stores: []protoreflect.FullName{
			"muster.v1.JobRecord.confined",
			"muster.v1.JobRecord.confined_since",
			"muster.v1.JobRecord.services_since",
			"muster.v1.NamespaceRecord",
			"muster.v1.Placed.confined",
		},
	},
	{
		Name:    "audit",
		Use:     "keeping track of who did what, and of who asked for new keys",
		Unasked: true,
		Stores:  []protoreflect.FullName{"muster.v1.AuditEvent", "muster.v1.AuditLoss", "muster.v1.KeyRequest"},
	},
	{
		Name:   KeyRotation,
		Use:    "rotating the cluster's keys",
		Stores: []protoreflect.FullName{"muster.v1.KeyState", "muster.v1.TokenRecord.key_generation"},
	},
	{
		Name:   "sensitive-variables",
		Use:    "marking a job's variable as sensitive",
		Stores: []protoreflect.FullName{"muster.v1.Source.sensitive"},
	},
	{
		Name:  PrivateNetwork,
		Use:   "putting a group on the private network",
		Early: true,
		Stores: []protoreflect.FullName{
			"muster.v1.Connect",
			"muster.v1.Network.no_outbound",
			"muster.v1.Network.peers",
			"muster.v1.NetworkTrouble",
			"muster.v1.NodeRecord.network_trouble",
			"muster.v1.Placed.private_network",
			"muster.v1.Port.cluster",
			"muster.v1.Service.connect",
			"muster.v1.Service.open_to",
			"muster.v1.ServiceAddress",
			"muster.v1.Settings.network_range",
			"muster.v1.Status.private_address",
			"muster.v1.Subnet",
			"muster.v1.Upstream",
		},
		NeededBy: func(_ *JobSpec, g *Group) bool { return g.NeedsPrivateNetwork() },
	},
	{
		Name: IngressFeature,
		Use:  "giving a service a public route",
		Stores: []protoreflect.FullName{
			"muster.v1.CertificateRecord",
			"muster.v1.Ingress",
			"muster.v1.OrderFailure",
			"muster.v1.Service.ingress",
			"muster.v1.Settings.acme_directory",
			"muster.v1.Settings.acme_email",
		},
		NeededBy: func(_ *JobSpec, g *Group) bool { return g.HasIngress() },
	},
	{
		Name:   "check-address",
		Use:    "checking a service at its own address",
		Stores: []protoreflect.FullName{"muster.v1.Check.address"},
		NeededBy: func(_ *JobSpec, g *Group) bool {
			return slices.ContainsFunc(g.Checks(), func(c *Check) bool { return c.Address != "" })
		},
	},
}

// restartsForTemplates reports whether a changed template restarts a service's copies.
// They are to take turns, and an agent that does not ask for its turn restarts at once.
func restartsForTemplates(spec *JobSpec, g *Group) bool {
	if spec.Type != JobSpec_service {
		return false
	}
	for _, task := range g.Tasks {
		for _, template := range task.Templates {
			if template.ChangeMode == Template_restart && !template.Once {
				return true
			}
		}
	}
	return false
}

// FeatureNames returns what a node of this build reports.
func FeatureNames() []string {
	names := make([]string, len(Features))
	for i, f := range Features {
		names[i] = f.Name
	}
	return names
}

// FindFeature returns the feature of that name, or nil if this build lacks it.
func FindFeature(name string) *Feature {
	i := slices.IndexFunc(Features, func(f Feature) bool { return f.Name == name })
	if i < 0 {
		return nil
	}
	return &Features[i]
}

// HasFeature reports whether the node has said that it has a feature.
func (n *NodeInfo) HasFeature(name string) bool { return slices.Contains(n.GetFeatures(), name) }

// RequiredFeatures returns what the spec's groups require of their nodes.
func (s *JobSpec) RequiredFeatures() []*RequiredFeature {
	var required []*RequiredFeature
	for _, g := range s.Groups {
		for _, f := range Features {
			if f.NeededBy != nil && f.NeededBy(s, g) {
				required = append(required, &RequiredFeature{Group: g.Name, Feature: f.Name})
			}
		}
	}
	return required
}

// FeaturesOf returns the names of the features that a group of the version requires of its node.
func (v *Version) FeaturesOf(group string) []string {
	var names []string
	for _, r := range v.GetRequiredFeatures() {
		if r.Group == group {
			names = append(names, r.Feature)
		}
	}
	return names
}
