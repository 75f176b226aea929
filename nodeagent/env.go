package nodeagent

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/internal/job/constraint"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// environment is the world as one task sees it: its directories, its variables,
// and the values that a ${name} in its spec stands for.
type environment struct {
	agent *agent
	order *order
	task  *pb.Task // as this node runs it
	dirs  driver.Dirs

	variables map[string]string // what the process gets
	names     map[string]string // the same, by names that a variable could not have
	secrets   map[string]string // those of the variables that templates have set
	node      constraint.Node
}

var (
	reference   = regexp.MustCompile(`\$\{[^${}]+\}`)
	fromTheHost = []string{"PATH", "LANG", "TZ"}
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

func (r *runner) environment(task *pb.Task) *environment {
	a, o := r.agent, r.current
	task = task.On(a.Info)
	e := &environment{
		agent: a, order: o, task: task, dirs: a.dirs(o.Alloc, task.Name),
		variables: make(map[string]string, 48), names: map[string]string{},
		node: constraint.Node{Name: a.Name, ID: a.NodeID, Info: a.Info},
	}
	if task.GetDocker() == nil { // else they are the image's
		e.variables["PATH"] = defaultPath
		for _, name := range fromTheHost {
			if value, ok := os.LookupEnv(name); ok {
				e.variables[name] = value
			}
		}
	}
	seen := driver.Dirs{Shared: "/alloc", Task: "/"}
	if task.GetRawExec() != nil {
		seen = e.dirs
	}

	for name, value := range map[string]string{
		"ALLOC_ID": o.Alloc, "SHORT_ALLOC_ID": o.Alloc[:min(8, len(o.Alloc))], "ALLOC_INDEX": decimal(o.Placed.Index),
		"ALLOC_NAME": fmt.Sprintf("%s.%s[%d]", o.spec.Name, o.group.Name, o.Placed.Index),
		"JOB_ID":     o.spec.Name, "JOB_NAME": o.spec.Name, "GROUP_NAME": o.group.Name, "TASK_NAME": task.Name,
		"NAMESPACE": o.spec.Namespace, "DC": a.Info.Datacenter, "REGION": "global",
		"CPU_LIMIT": decimal(e.mhz()), "MEMORY_LIMIT": decimal(task.Resources.Memory),
		"ALLOC_DIR": seen.Shared, "TASK_DIR": filepath.Join(seen.Task, "local"), "SECRETS_DIR": filepath.Join(seen.Task, "secrets"),
	} {
		e.set(name, value)
	}
	if limit := task.Resources.MemoryMax; limit > 0 {
		e.set("MEMORY_MAX_LIMIT", decimal(limit))
	}
	if cores := e.cores(); len(cores) > 0 {
		e.set("CPU_CORES", driver.CoreList(cores))
	}
	for _, port := range o.group.Ports {
		host, onHost := o.Placed.Host(port.Name, a.Info), decimal(o.Placed.Ports[port.Name])
		inside := decimal(cmp.Or(port.To, o.Placed.Ports[port.Name]))
		for prefix, value := range map[string]string{
			"PORT_": inside, "ALLOC_PORT_": inside, "HOST_PORT_": onHost, "IP_": host, "HOST_IP_": host,
			"ADDR_": net.JoinHostPort(host, onHost), "HOST_ADDR_": net.JoinHostPort(host, onHost),
		} {
			for _, label := range port.Labels(task.Name) {
				e.set(prefix+label, value)
			}
		}
	}
	if o.Placed.Run != "" {
		e.set("RUN_ID", o.Placed.Run)
		e.set("DUE", o.Run.GetDue().AsTime().Format(time.RFC3339))
		e.set("ATTEMPT", decimal(o.Placed.Starts+r.task(task.Name).progress.Attempt))
	}
	meta := e.expandAll(task.Meta)
	maps.Copy(meta, o.Run.GetMeta()) // as it was given
	for key, value := range meta {
		e.set("META_"+key, value)
		if _, shadowed := meta[strings.ToUpper(key)]; !shadowed {
			e.set("META_"+strings.ToUpper(key), value)
		}
	}
	maps.Copy(e.variables, e.expandAll(task.Env))
	return e
}

func decimal(n uint32) string { return strconv.FormatUint(uint64(n), 10) }

func (e *environment) cores() []uint32 { return e.order.group.CoresOf(e.task, e.order.Placed) }

func (e *environment) mhz() uint32 {
	return cmp.Or(e.task.Resources.Cpu, e.task.Resources.Cores*e.agent.coreShare())
}

// set gives the task a variable under both of its prefixes.
func (e *environment) set(name, value string) {
	plain := strings.Map(func(r rune) rune {
		if r == '.' || r < utf8.RuneSelf && (unicode.IsLetter(r) || unicode.IsDigit(r)) {
			return r
		}
		return '_'
	}, name)
	for _, prefix := range []string{"NOMAD_", "MUSTER_"} {
		if e.variables[prefix+plain] = value; plain != name {
			e.names[prefix+name] = value
		}
	}
}

func (e *environment) lookup(name string) (string, bool) {
	if value, ok := e.variables[name]; ok {
		return value, true
	}
	if value, ok := e.names[name]; ok {
		return value, true
	}
	return e.node.Lookup(name)
}

// expand resolves each ${name} that is known, once, and leaves the rest as typed.
func (e *environment) expand(text string) string {
	if !strings.Contains(text, "${") {
		return text
	}
	return reference.ReplaceAllStringFunc(text, func(ref string) string {
		if value, ok := e.lookup(ref[2 : len(ref)-1]); ok {
			return value
		}
		return ref
	})
}

// expandAll expands every value before any takes effect, so their order cannot matter.
func (e *environment) expandAll(values map[string]string) map[string]string {
	expanded := make(map[string]string, len(values))
	for key, value := range values {
		expanded[e.expand(key)] = e.expand(value)
	}
	return expanded
}

// resolved returns a copy of a part of the spec, with all the text in it expanded.
func resolved[M proto.Message](e *environment, m M) M {
	m = proto.CloneOf(m)
	e.expandIn(m.ProtoReflect())
	return m
}

func (e *environment) expandIn(m protoreflect.Message) {
	expand := func(v protoreflect.Value) protoreflect.Value {
		switch held := v.Interface().(type) {
		case string:
			return protoreflect.ValueOfString(e.expand(held))
		case protoreflect.Message:
			e.expandIn(held)
		}
		return v
	}
	m.Range(func(field protoreflect.FieldDescriptor, v protoreflect.Value) bool {
		switch {
		case field.IsList():
			for i := range v.List().Len() {
				v.List().Set(i, expand(v.List().Get(i)))
			}
		case field.IsMap():
			expanded := m.NewField(field)
			for key, value := range v.Map().Range {
				expanded.Map().Set(expand(key.Value()).MapKey(), expand(value))
			}
			m.Set(field, expanded)
		default:
			m.Set(field, expand(v))
		}
		return true
	})
}

func (e *environment) list() []string {
	var list []string
	for _, name := range slices.Sorted(maps.Keys(e.variables)) {
		list = append(list, name+"="+e.variables[name])
	}
	return list
}
