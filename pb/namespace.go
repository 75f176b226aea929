package pb

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
)

// This file says which settings of a job reach its host or another namespace. A token that is
// kept to a namespace may use one only if the namespace's record allows that.

// Confinement is the feature of a node that can keep the host's files from an exec task.
const Confinement = "namespaces"

// What a namespace can be allowed, besides AllowPrivileged and AllowHostPaths.
const (
	AllowRawExec     = "raw_exec"
	AllowHostNetwork = "host-network"
	AllowHostUsers   = "host-users"
	AllowPreemption  = "preemption"
)

// Allowances lists all that a namespace can be allowed.
var Allowances = []string{AllowRawExec, AllowHostNetwork, AllowHostPaths, AllowHostUsers, AllowPrivileged, AllowPreemption}

const firstUnprivilegedPort = 1024

// DefaultMaxPriority is the highest priority that a confined job may have, unless its namespace says otherwise.
const DefaultMaxPriority = 50

// Allows reports whether the namespace has been allowed one of Allowances. n may be nil.
func (n *NamespaceRecord) Allows(what string) bool { return slices.Contains(n.GetAllow(), what) }

// AllowsVolume reports whether the namespace may use a host volume, or a volume of the Docker engine. n may be nil.
func (n *NamespaceRecord) AllowsVolume(name string) bool {
	return slices.ContainsFunc(n.GetVolumes(), func(pattern string) bool {
		matches, _ := path.Match(pattern, name) // A pattern has no special character but *.
		return matches
	})
}

// PriorityLimit returns the highest priority that a confined job may have. n may be nil.
func (n *NamespaceRecord) PriorityLimit() uint32 {
	return cmp.Or(n.GetMaxPriority(), DefaultMaxPriority)
}

// HasQuota reports whether the namespace limits what its allocs may reserve. n may be nil.
func (n *NamespaceRecord) HasQuota() bool {
	return n != nil && (n.Cpu != nil || n.Memory != nil || n.Allocs != nil)
}

// Reach is what a group asks of its host beyond a place to run.
type Reach struct {
	// Allowances each name one of the package's Allowances, and the setting that needs it.
	Allowances []Consent
	// Volumes names the host volumes, and the Docker engine's volumes, that it uses.
	Volumes []string
}

// reachesHost is a driver with settings that a namespace must be allowed, besides those that a node must allow.
type reachesHost interface {
	addReach(t *Task, reach *Reach)
}

// Reach returns what the group asks of its host. A setting that the node has yet to resolve is taken at its worst.
func (g *Group) Reach() Reach {
	var reach Reach
	for _, v := range g.GetVolumes() {
		reach.Volumes = append(reach.Volumes, v.Source)
	}
	for _, p := range g.GetPorts() {
		// It could stand in for one of the host's own servers.
		reach.needsIf(p.Static > 0 && p.Static < firstUnprivilegedPort, AllowHostNetwork, fmt.Sprintf("the static port %d", p.Static))
	}
	for _, s := range g.GetServices() {
		// The ingress would show the world whatever listens there.
		isAnywhere := s.Address != "" || (g.Port(s.Port) == nil && !g.HasOwnPort(s.Port))
		reach.needsIf(len(s.Ingress) > 0 && isAnywhere, AllowHostNetwork, "an ingress to an address or a port that is not the alloc's own")
	}
	for _, t := range g.GetTasks() {
		reach.Allowances = append(reach.Allowances, t.Consents()...)
		if driver, ok := t.GetDriver().(reachesHost); ok {
			driver.addReach(t, &reach)
		}
	}
	return reach
}

func (r *Reach) needsIf(asked bool, allow, setting string) {
	r.Allowances = consentList(r.Allowances).addIf(asked, allow, setting)
}

func (*Task_RawExec) addReach(_ *Task, reach *Reach) {
	reach.needsIf(true, AllowRawExec, "the raw_exec driver")
}

func (driver *Task_Exec) addReach(t *Task, reach *Reach) {
	// Even a number that the host does not list may own files there.
	nobody := []string{"", "nobody", "nogroup", "65534"}
	user, group, _ := strings.Cut(t.User, ":")
	reach.needsIf(!slices.Contains(nobody, user) || !slices.Contains(nobody, group), AllowHostUsers, "the user "+t.User)

	// The task is on the host's network, and so could stand in for one of the host's own servers.
	reach.needsIf(slices.Contains(driver.Exec.GetCapAdd(), "NET_BIND_SERVICE"), AllowHostNetwork, "cap_add")
}

// SeesHostFiles reports whether a task of the group is shown the host's files, unless it is confined.
func (g *Group) SeesHostFiles() bool {
	return slices.ContainsFunc(g.GetTasks(), func(t *Task) bool { return t.GetExec() != nil || t.GetRawExec().GetOrExec() })
}

// ServiceNames returns, in lower case and in order, the names of the job's services that can be known without a node.
func (s *JobSpec) ServiceNames() []string {
	var names []string
	for _, g := range s.GetGroups() {
		for _, service := range g.Services {
			if name := s.resolveServiceName(g, service); !strings.Contains(name, "${") {
				names = append(names, strings.ToLower(name))
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// ClaimedNames returns ServiceNames, and the NamePattern of each service that has one.
func (s *JobSpec) ClaimedNames() []string {
	names := s.ServiceNames()
	for _, g := range s.GetGroups() {
		for _, service := range g.Services {
			if pattern := s.NamePattern(g, service); pattern != "" {
				names = append(names, pattern)
			}
		}
	}
	return names
}

// ofPlacement matches a ${name} whose value comes from where an alloc is placed, and not from its job's file.
var ofPlacement = regexp.MustCompile(`\$\{(NOMAD_ALLOC_INDEX|NOMAD_ALLOC_ID|NOMAD_SHORT_ALLOC_ID|NOMAD_DC|(node|attr|meta)\.[^}]*)\}`)

// NamePattern returns a service's name as it is typed, if that varies with the placement alone. Otherwise it returns "".
func (s *JobSpec) NamePattern(g *Group, service *Service) string {
	name := s.resolveServiceName(g, service)
	if !strings.Contains(name, "${") || strings.Contains(ofPlacement.ReplaceAllString(name, ""), "${") {
		return ""
	}
	return name
}

func (s *JobSpec) resolveServiceName(g *Group, service *Service) string {
	if !strings.Contains(service.Name, "${") {
		return service.Name
	}
	known := []string{
		"${NOMAD_NAMESPACE}", s.Namespace, "${NOMAD_JOB_NAME}", s.Name, "${NOMAD_JOB_ID}", s.Name, "${NOMAD_GROUP_NAME}", g.Name,
	}
	if service.Task != "" {
		known = append(known, "${NOMAD_TASK_NAME}", service.Task)
	}
	return strings.NewReplacer(known...).Replace(service.Name)
}

// InstancesIn returns those of a service's instances that are in a namespace.
func (a *Answer) InstancesIn(namespace string) []*Instance {
	return slices.DeleteFunc(slices.Clone(a.GetInstances()), func(i *Instance) bool { return i.Namespace != namespace })
}

// Users returns the namespaces that use a service's name. The first is the one that the name alone means.
func (a *Answer) Users() []string {
	users := slices.Clone(a.GetNamespaces())
	// An instance may be left over from a version that had the name, or come from a leader that ranks no namespaces.
	for _, instance := range a.GetInstances() {
		if !slices.Contains(users, instance.Namespace) {
			users = append(users, instance.Namespace)
		}
	}
	return users
}
