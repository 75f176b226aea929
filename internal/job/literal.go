package job

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/internal/job/constraint"
	"muster/pb"
)

// Literal is a ${name} in a spec that the node will leave as it is typed.
type Literal struct {
	Path Path
	Name string
	// Why follows the ${name} in a sentence, as in "is not a variable of the job or the node".
	Why string
}

// Literals returns each ${name} in a complete spec that the node will not resolve, once
// for each setting that has it. Whether that is a mistake is for the reader of the file to
// say, which knows if the author has escaped it. wanted tells the names that are of interest.
func Literals(spec *pb.JobSpec, wanted func(name string) bool) []Literal {
	f := &literalFinder{wanted: wanted}
	for i, n := range spec.Notify {
		f.scan(Path("notify").Index(i), n, notResolvedHere)
	}
	for i, g := range spec.Groups {
		f.scanGroup(Path("groups").Index(i), spec, g)
	}
	return f.found
}

// verdict returns why a name stays as it is typed, or "" if it is resolved.
type verdict func(name string) (why string)

func notResolvedHere(string) string { return "is not resolved in this setting" }

type literalFinder struct {
	wanted func(name string) bool
	found  []Literal
}

// scan judges each reference in a message.
func (f *literalFinder) scan(path Path, m proto.Message, judge verdict) {
	EachText(m, func(field Path, text string) { f.scanText(path.Field(string(field)), text, judge) })
}

func (f *literalFinder) scanText(path Path, text string, judge verdict) {
	if !IsUnresolved(text) {
		return
	}
	seen := NameSet{}
	for ref := range References(text) {
		if seen[ref.Name] || !f.wanted(ref.Name) || len(f.found) == maxProblems {
			continue
		}
		seen[ref.Name] = true
		if why := judge(ref.Name); why != "" {
			f.found = append(f.found, Literal{Path: path, Name: ref.Name, Why: why})
		}
	}
}

func (f *literalFinder) scanGroup(path Path, spec *pb.JobSpec, g *pb.Group) {
	// What names no task is resolved in the first main one.
	byTask := map[string]*taskNames{}
	for i, t := range g.Tasks {
		names := newTaskNames(spec, g, t)
		byTask[t.Name] = names
		if byTask[""] == nil && t.Lifecycle == nil {
			byTask[""] = names
		}
		f.scanTask(path.Field("tasks").Index(i), t, names)
	}

	f.scan(path, &pb.Group{Network: g.Network}, byTask[""].anywhere)
	for i, service := range g.Services {
		at := path.Field("services").Index(i)
		bare := proto.CloneOf(service)
		bare.Checks = nil
		f.scan(at, bare, byTask[service.Task].inPublic)

		for k, check := range service.Checks {
			public, names := proto.CloneOf(check), byTask[check.Task]
			// A check's name only labels its status.
			public.Name, public.Command, public.Args, public.Headers, public.Body = "", "", nil, nil, ""
			private := &pb.Check{Command: check.Command, Args: check.Args, Headers: check.Headers, Body: check.Body}
			f.scan(at.Field("checks").Index(k), public, names.inPublic)
			f.scan(at.Field("checks").Index(k), private, names.anywhere)
		}
	}
}

func (f *literalFinder) scanTask(path Path, t *pb.Task, names *taskNames) {
	f.scan(path, &pb.Task{Driver: t.Driver, VolumeMounts: t.VolumeMounts}, names.anywhere)
	f.scan(path, &pb.Task{Artifacts: t.Artifacts}, names.beforeTemplates)
	f.scan(path, &pb.Task{PayloadFile: t.PayloadFile}, notResolvedHere)

	for _, key := range slices.Sorted(maps.Keys(t.Meta)) {
		at := path.Field("meta").Field(key)
		f.scanText(at, key, names.inKey)
		f.scanText(at, t.Meta[key], names.anywhere)
	}
	for _, key := range slices.Sorted(maps.Keys(t.Env)) {
		at := path.Field("env").Field(key)
		f.scanText(at, key, names.inKey)
		f.scanText(at, t.Env[key], func(name string) string { return names.inEnv(key, name) })
	}

	for i, template := range t.Templates {
		at := path.Field("templates").Index(i)
		f.scan(at, &pb.Template{Source: template.Source, Destination: template.Destination}, names.beforeTemplates)
		f.scan(at, &pb.Template{ChangeScript: template.ChangeScript}, names.anywhere)
		f.scanText(at.Field("data"), template.Data, func(name string) string { return names.inData(template, name) })
	}
}

// taskNames holds the names that one task can refer to. Its methods are verdicts.
type taskNames struct {
	env       map[string]string
	builtin   NameSet
	templates NameSet
	open      bool // its templates may set any other name too
}

func newTaskNames(spec *pb.JobSpec, g *pb.Group, t *pb.Task) *taskNames {
	n := &taskNames{env: t.Env, builtin: builtinVariables(spec, g, t)}
	n.templates, n.open = templateVariables(t)
	return n
}

func (n *taskNames) isBuiltin(name string) bool {
	return n.builtin[name] || constraint.IsNodeValue(name)
}

func (n *taskNames) isDeclared(name string) bool {
	_, inEnv := n.env[name]
	return inEnv || n.isBuiltin(name)
}

func (n *taskNames) mayBeRendered(name string) bool {
	return n.templates[name] || (n.open && !IsReserved(name))
}

func (n *taskNames) unknown(name string) string {
	const why = "is not a variable of the job or the node"
	if !IsReserved(name) {
		return why
	}
	known := slices.Concat(slices.Sorted(maps.Keys(n.builtin)), constraint.NodeProperties, constraint.Attributes)
	if nearest := textfmt.Nearest(name, known); nearest != "" {
		return fmt.Sprintf("%s (did you mean ${%s}?)", why, nearest)
	}
	return why
}

func (n *taskNames) anywhere(name string) string {
	if n.isDeclared(name) || n.mayBeRendered(name) {
		return ""
	}
	return n.unknown(name)
}

// withoutTemplates is the verdict for a setting that cannot have what templates set, for that reason.
func (n *taskNames) withoutTemplates(name, reason string) string {
	switch {
	case n.isDeclared(name):
		return ""
	case n.templates[name]:
		return "is set by a template, " + reason
	}
	return n.unknown(name)
}

func (n *taskNames) inPublic(name string) string {
	return n.withoutTemplates(name, "whose values are kept out of services")
}

func (n *taskNames) beforeTemplates(name string) string {
	return n.withoutTemplates(name, "which is rendered after this is needed")
}

func (n *taskNames) inKey(name string) string {
	if n.isBuiltin(name) {
		return ""
	}
	return "is not resolved in a key"
}

// inEnv is the verdict for the value of one entry of env, which cannot be worked out from itself.
func (n *taskNames) inEnv(key, name string) string {
	hasEarlierValue := n.isBuiltin(name) || n.templates[name]
	if !hasEarlierValue && n.leadsTo(name, key, NameSet{}) {
		return "has no value but the one that is being set here"
	}
	return n.anywhere(name)
}

// leadsTo reports whether working out one entry of env needs another. It gives up on a long chain.
func (n *taskNames) leadsTo(from, to string, visited NameSet) bool {
	const maxVisits = 32
	if from == to {
		return true
	}
	if visited[from] || len(visited) == maxVisits {
		return false
	}
	visited[from] = true
	for ref := range References(n.env[from]) {
		if n.leadsTo(ref.Name, to, visited) {
			return true
		}
	}
	return false
}

// inData is the verdict for the text of a template, in which the node resolves nothing.
func (n *taskNames) inData(template *pb.Template, name string) string {
	if n.anywhere(name) != "" {
		return n.unknown(name)
	}
	// A shell that runs the file finds the task's variables in its environment.
	isScript := strings.HasPrefix(strings.TrimSpace(template.Data), "#!") || strings.HasSuffix(template.Destination, ".sh")
	if isScript && !strings.Contains(name, ".") {
		return ""
	}
	return fmt.Sprintf("is not resolved in a template (use {{ env %q }})", name)
}
