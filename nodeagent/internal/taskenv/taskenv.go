// Package taskenv builds a task's environment: the variables that its process
// gets, and the values that a ${name} in its spec stands for. It also keeps the
// values that came from templates out of text that others will read.
package taskenv

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"muster/internal/job/constraint"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// hostVariables are all that a task inherits from the agent's own environment.
var hostVariables = []string{"PATH", "LANG", "TZ"}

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
	// MHz and Cores are the task's share of the node's processors.
	MHz   uint32
	Cores []uint32
}

// Env is the environment of one task. It never changes, so goroutines may share it.
type Env struct {
	node      constraint.Node
	declared  map[string]string // the task's env block, unexpanded
	variables map[string]string // what the process gets
	aliases   map[string]string // the same values, under names that a variable could not have
	secrets   map[string]string // those of the variables that templates have set
}

// New builds a task's environment, without the variables that its templates set.
func New(p Params) *Env {
	e := &Env{
		node:      p.Node,
		declared:  p.Task.Env,
		variables: make(map[string]string, 48),
		aliases:   map[string]string{},
	}
	if p.Filesystem != driver.ImageFilesystem { // an image brings its own
		e.inheritFromHost()
	}
	e.setIdentity(p)
	e.setResources(p)
	e.setDirs(p)
	e.setPorts(p)
	e.setRun(p)

	// These come last, since they may refer to all of the above.
	e.setMeta(p)
	maps.Copy(e.variables, e.expandMap(p.Task.Env))
	return e
}

func (e *Env) inheritFromHost() {
	e.variables["PATH"] = defaultPath
	for _, name := range hostVariables {
		if value, ok := os.LookupEnv(name); ok {
			e.variables[name] = value
		}
	}
}

func (e *Env) setIdentity(p Params) {
	id, index := p.Assignment.Alloc, p.Assignment.Placed.Index
	e.set("ALLOC_ID", id)
	e.set("SHORT_ALLOC_ID", id[:min(8, len(id))])
	e.set("ALLOC_INDEX", decimal(index))
	e.set("ALLOC_NAME", fmt.Sprintf("%s.%s[%d]", p.Job.Name, p.Group.Name, index))
	e.set("JOB_ID", p.Job.Name)
	e.set("JOB_NAME", p.Job.Name)
	e.set("GROUP_NAME", p.Group.Name)
	e.set("TASK_NAME", p.Task.Name)
	e.set("NAMESPACE", p.Job.Namespace)
	e.set("DC", p.Node.Info.Datacenter)
	e.set("REGION", "global")
}

func (e *Env) setResources(p Params) {
	e.set("CPU_LIMIT", decimal(p.MHz))
	e.set("MEMORY_LIMIT", decimal(p.Task.Resources.Memory))
	if limit := p.Task.Resources.MemoryMax; limit > 0 {
		e.set("MEMORY_MAX_LIMIT", decimal(limit))
	}
	if len(p.Cores) > 0 {
		e.set("CPU_CORES", driver.CoreList(p.Cores))
	}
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
		hostPort := decimal(placed.Ports[port.Name])
		taskPort := decimal(cmp.Or(port.To, placed.Ports[port.Name]))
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
	meta := e.expandMap(p.Task.Meta)
	maps.Copy(meta, p.Assignment.Run.GetMeta()) // a run's meta is taken literally
	for key, value := range meta {
		e.set("META_"+key, value)
		upper := strings.ToUpper(key)
		if _, taken := meta[upper]; !taken {
			e.set("META_"+upper, value)
		}
	}
}

// set gives the task a variable under both of its prefixes.
func (e *Env) set(name, value string) {
	safe := strings.Map(safeRune, name)
	for _, prefix := range []string{"NOMAD_", "MUSTER_"} {
		e.variables[prefix+safe] = value
		if safe != name {
			e.aliases[prefix+name] = value
		}
	}
}

// safeRune replaces what a variable's name cannot hold with an underscore.
func safeRune(r rune) rune {
	alphanumeric := unicode.IsLetter(r) || unicode.IsDigit(r)
	if r < utf8.RuneSelf && alphanumeric {
		return r
	}
	if r == '.' {
		return r
	}
	return '_'
}

func decimal(n uint32) string { return strconv.FormatUint(uint64(n), 10) }

// Lookup returns the value of a variable, or of one of the node's attributes.
func (e *Env) Lookup(name string) (string, bool) {
	if value, ok := e.variables[name]; ok {
		return value, true
	}
	if value, ok := e.aliases[name]; ok {
		return value, true
	}
	return e.node.Lookup(name)
}

// List returns the variables as NAME=VALUE, sorted by name.
func (e *Env) List() []string {
	list := make([]string, 0, len(e.variables))
	for _, name := range slices.Sorted(maps.Keys(e.variables)) {
		list = append(list, name+"="+e.variables[name])
	}
	return list
}
