// Package taskenv builds a task's environment: the variables that its process
// gets, and the values that a ${name} in its spec stands for. It also keeps the
// values that came from templates out of text that others will read.
//
// An [Env] holds the job's values as they are typed, and resolves them when asked. So
// the allocs of a job share its text, and a running task holds no copy of its own.
package taskenv

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"muster/internal/job"
	"muster/internal/job/constraint"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// prefixes are those under which a task gets each of its built-in variables.
var prefixes = []string{"NOMAD_", "MUSTER_"}

// Params is what an environment is built from.
type Params struct {
	Node       constraint.Node
	Assignment *pb.Assignment
	Job        *pb.JobSpec
	Group      *pb.Group
	Task       *pb.Task
	// Attempt counts the task's starts in this alloc, from 1.
	Attempt uint32
	// Dir is where the task's directories are on the host, and Filesystem decides where the task sees them.
	Dir        allocdir.TaskDir
	Filesystem driver.Filesystem
	// DefaultUser is who the task runs as if it names nobody. It is empty for the agent's user.
	DefaultUser string
	// MHz and Cores are the task's share of the node's processors.
	MHz   uint32
	Cores []uint32
}

// Env is the environment of one task. It never changes, so goroutines may share it.
type Env struct {
	// Each of these hides those below it.
	secrets  map[string]string    // the variables that templates have set
	declared map[string]string    // the task's env block, whose values are as typed
	meta     map[string]metaEntry // by each name that stands for it
	builtin  map[string]string
	aliases  map[string]string // values that a ${name} can stand for, and that the process does not get
	node     constraint.Node
	unset    []string // variables that do not apply to this task, whose ${name} is empty
}

// metaEntry is one key of meta, under one of its names.
type metaEntry struct {
	key, text string
	literal   bool // a run has given it, so a ${name} in it is only text
	unset     bool // it is optional, and nothing has given it
	alias     bool // no variable could have the name
}

// New builds a task's environment, without the variables that its templates set.
func New(p Params) *Env {
	e := &Env{node: p.Node, builtin: make(map[string]string, 48), aliases: map[string]string{}}
	e.setIdentity(p)
	e.setResources(p)
	e.setDirs(p)
	e.setLogin(p)
	e.setPorts(p)
	e.setRun(p)
	e.setMeta(p)
	e.declared = withKeysExpanded(e, p.Task.Env)
	return e
}

// withKeysExpanded returns values itself unless one of its keys holds a ${name}.
func withKeysExpanded(e *Env, values map[string]string) map[string]string {
	for key := range values {
		if !job.IsUnresolved(key) {
			continue
		}
		expanded := make(map[string]string, len(values))
		for key, value := range values {
			expanded[e.Expand(key)] = value
		}
		return expanded
	}
	return values
}

func (e *Env) setIdentity(p Params) {
	id, index := p.Assignment.Alloc, p.Assignment.Placed.Index
	e.set("ALLOC_ID", id)
	e.set("SHORT_ALLOC_ID", id[:min(8, len(id))])
	e.set("ALLOC_INDEX", decimal(index))
	e.set("ALLOC_NAME", fmt.Sprintf("%s.%s[%d]", p.Job.Name, p.Group.Name, index))
	e.set("JOB_ID", p.Job.Name)
	e.set("JOB_NAME", p.Job.Name)
	e.setIf(p.Job.Periodic != nil || p.Job.Parameterized != nil, "JOB_PARENT_ID", p.Job.Name)
	e.set("GROUP_NAME", p.Group.Name)
	e.set("TASK_NAME", p.Task.Name)
	e.set("NAMESPACE", p.Job.Namespace)
	e.set("DC", p.Node.Info.Datacenter)
	e.set("REGION", "global")
}

func (e *Env) setResources(p Params) {
	e.set("CPU_LIMIT", decimal(p.MHz))
	e.set("MEMORY_LIMIT", decimal(p.Task.Resources.Memory))
	e.setIf(p.Task.Resources.MemoryMax > 0, "MEMORY_MAX_LIMIT", decimal(p.Task.Resources.MemoryMax))
	e.setIf(len(p.Cores) > 0, "CPU_CORES", driver.CoreList(p.Cores))
}

func (e *Env) setDirs(p Params) {
	seen := p.Dir
	if p.Filesystem != driver.HostFilesystem {
		seen = allocdir.TaskDir{Shared: "/" + allocdir.Shared, Own: "/"}
	}
	e.set("ALLOC_DIR", seen.Shared)
	e.set("TASK_DIR", filepath.Join(seen.Own, allocdir.Local))
	e.set("SECRETS_DIR", filepath.Join(seen.Own, allocdir.Secrets))
}

func (e *Env) setPorts(p Params) {
	placed := p.Assignment.Placed
	for _, port := range p.Group.Ports {
		host := placed.Host(port.Name, p.Node.Info)
		hostPort := decimal(port.HostNumber(placed))
		taskPort := decimal(cmp.Or(port.To, port.HostNumber(placed)))
		address := net.JoinHostPort(host, hostPort)

		for _, label := range port.Labels(p.Task.Name) {
			e.set("PORT_"+label, taskPort)
			e.set("ALLOC_PORT_"+label, taskPort)
			e.set("HOST_PORT_"+label, hostPort)
			e.set("IP_"+label, host)
			e.set("HOST_IP_"+label, host)
			e.set("ADDR_"+label, address)
			e.set("HOST_ADDR_"+label, address)
		}
	}

	for _, u := range p.Group.Upstreams() {
		port := decimal(u.LocalBindPort)
		e.set("UPSTREAM_IP_"+u.DestinationName, u.LocalBindAddress)
		e.set("UPSTREAM_PORT_"+u.DestinationName, port)
		e.set("UPSTREAM_ADDR_"+u.DestinationName, net.JoinHostPort(u.LocalBindAddress, port))
	}
}

func (e *Env) setRun(p Params) {
	placed := p.Assignment.Placed
	if placed.Run == "" {
		return
	}
	e.set("RUN_ID", placed.Run)
	e.set("DUE", p.Assignment.Run.GetDue().AsTime().Format(time.RFC3339))
	e.set("ATTEMPT", decimal(placed.Starts+p.Attempt))
}

func (e *Env) setMeta(p Params) {
	entries := map[string]metaEntry{}
	for _, key := range p.Job.Parameterized.GetMetaOptional() {
		entries[key] = metaEntry{key: key, unset: true}
	}
	for key, text := range withKeysExpanded(e, p.Task.Meta) {
		entries[key] = metaEntry{key: key, text: text}
	}
	for key, text := range p.Assignment.Run.GetMeta() {
		entries[key] = metaEntry{key: key, text: text, literal: true}
	}

	e.meta = make(map[string]metaEntry, 2*len(prefixes)*len(entries))
	add := func(name string, entry metaEntry) {
		safe := job.VariableName(name)
		alias := entry
		alias.alias = true
		for _, prefix := range prefixes {
			e.meta[prefix+"META_"+name] = alias
			e.meta[prefix+"META_"+safe] = entry
		}
	}
	for key, entry := range entries {
		add(key, entry)
		upper := strings.ToUpper(key)
		if _, taken := entries[upper]; !taken {
			add(upper, entry)
		}
	}
}

// set gives the task a variable under both of its prefixes.
func (e *Env) set(name, value string) {
	safe := job.VariableName(name)
	for _, prefix := range prefixes {
		e.builtin[prefix+safe] = value
		if safe != name {
			e.aliases[prefix+name] = value
		}
	}
}

// setIf is set for a variable that not every task has. Where it does not apply, its ${name} is empty.
func (e *Env) setIf(applies bool, name, value string) {
	if applies {
		e.set(name, value)
		return
	}
	for _, prefix := range prefixes {
		e.unset = append(e.unset, prefix+name)
	}
}

func decimal(n uint32) string { return strconv.FormatUint(uint64(n), 10) }

// Lookup returns the value of a variable, or of one of the node's. It returns false for what only
// a ${name} takes to be empty, such as a label that the node lacks or optional meta that was not given.
func (e *Env) Lookup(name string) (string, bool) {
	r := e.newResolver()
	if size, _ := r.valueSize(name); size > MaxSize || !e.isSet(name) {
		return "", false
	}
	return r.value(name)
}

func (e *Env) isSet(name string) bool {
	entry, inMeta := e.meta[name]
	_, isBuiltin := e.builtin[name]
	_, isAlias := e.aliases[name]
	_, onNode := e.node.Lookup(name)
	return e.jobSets(name) || inMeta && !entry.unset || isBuiltin || isAlias || onNode
}

// jobSets reports whether the task's env block or one of its templates sets a variable.
func (e *Env) jobSets(name string) bool {
	_, isSecret := e.secrets[name]
	_, isDeclared := e.declared[name]
	return isSecret || isDeclared
}

// List returns the variables as NAME=VALUE, sorted by name. Size says beforehand how much that is.
func (e *Env) List() []string {
	r := e.newResolver()
	list := e.names()
	for i, name := range list {
		value, _ := r.value(name)
		list[i] = name + "=" + value
	}
	return list
}

// names returns the names of the variables, sorted.
func (e *Env) names() []string {
	names := make([]string, 0, len(e.secrets)+len(e.declared)+len(e.meta)+len(e.builtin))
	for _, variables := range []map[string]string{e.secrets, e.declared, e.builtin} {
		names = slices.AppendSeq(names, maps.Keys(variables))
	}
	for name, entry := range e.meta {
		if !entry.alias {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
