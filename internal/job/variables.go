package job

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"muster/pb"
)

// The variables that the node gives a task, each under both of the prefixes.
var (
	variablePrefixes = []string{"NOMAD_", "MUSTER_"}

	taskVariables = []string{
		"ALLOC_ID", "SHORT_ALLOC_ID", "ALLOC_INDEX", "ALLOC_NAME", "JOB_ID", "JOB_NAME", "JOB_PARENT_ID", "GROUP_NAME", "TASK_NAME",
		"NAMESPACE", "DC", "REGION", "CPU_LIMIT", "CPU_CORES", "MEMORY_LIMIT", "MEMORY_MAX_LIMIT", "ALLOC_DIR", "TASK_DIR", "SECRETS_DIR",
	}
	runVariables      = []string{"RUN_ID", "DUE", "ATTEMPT"}
	portVariables     = []string{"PORT_", "ALLOC_PORT_", "HOST_PORT_", "IP_", "HOST_IP_", "ADDR_", "HOST_ADDR_"}
	upstreamVariables = []string{"UPSTREAM_IP_", "UPSTREAM_PORT_", "UPSTREAM_ADDR_"}
)

// loginVariables are those that the node gives a task which has no image to take them from.
var loginVariables = []string{"PATH", "LANG", "TZ", "HOME", "USER", "LOGNAME"}

// IsReserved reports whether a name is of a kind that only the node gives a value.
func IsReserved(name string) bool {
	prefixes := []string{"NOMAD_", "MUSTER_", "attr.", "node.", "meta."}
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// IsNodeName reports whether the node may resolve a name in a task that does not set it.
func IsNodeName(name string) bool { return IsReserved(name) || slices.Contains(loginVariables, name) }

// TaskVariables returns the names that a ${name} in a task can have, apart from
// the values of its node and the variables that its templates set.
func TaskVariables(spec *pb.JobSpec, g *pb.Group, t *pb.Task) NameSet {
	names := builtinVariables(spec, g, t)
	for name := range t.Env {
		names[name] = true
	}
	return names
}

// builtinVariables is TaskVariables without the task's env block.
func builtinVariables(spec *pb.JobSpec, g *pb.Group, t *pb.Task) NameSet {
	own := slices.Clone(taskVariables)
	if spec.Batch() {
		own = append(own, runVariables...)
	}
	for _, port := range g.Ports {
		for _, label := range port.Labels(t.Name) {
			for _, kind := range portVariables {
				own = append(own, kind+label)
			}
		}
	}
	for _, upstream := range g.Upstreams() {
		for _, kind := range upstreamVariables {
			own = append(own, kind+upstream.DestinationName)
		}
	}
	given := slices.Concat(spec.Parameterized.GetMetaRequired(), spec.Parameterized.GetMetaOptional())
	for _, key := range slices.AppendSeq(given, maps.Keys(t.Meta)) {
		own = append(own, "META_"+key, "META_"+strings.ToUpper(key))
	}

	names := NameSet{}
	for _, name := range own {
		for _, prefix := range variablePrefixes {
			names[prefix+name] = true
			names[prefix+VariableName(name)] = true
		}
	}

	user, _, _ := strings.Cut(t.User, ":")
	switch {
	case !driverOf(t).container:
		for _, name := range loginVariables {
			names[name] = true
		}
	case strings.Trim(user, "0123456789") != "":
		names["USER"] = true
		names["LOGNAME"] = true
	}
	return names
}

var (
	// envAssignment matches the name in a line of a template that sets a variable.
	envAssignment = regexp.MustCompile(`([\w.]+)[ \t]*=`)
	// computedName matches the end of an action that stands where such a name should.
	computedName = regexp.MustCompile(`\}\}\w*[ \t]*=`)
)

// templateVariables returns the names that a task's templates seem to set. It also
// reports whether they may set others, which only rendering them can show.
func templateVariables(t *pb.Task) (names NameSet, open bool) {
	names = NameSet{}
	for _, template := range t.Templates {
		if !template.Env {
			continue
		}
		assignments := envAssignment.FindAllStringSubmatch(template.Data, -1)
		for _, m := range assignments {
			names[m[1]] = true
		}
		open = open || len(assignments) == 0 || computedName.MatchString(template.Data)
	}
	return names, open
}
