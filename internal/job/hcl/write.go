package hcl

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/hcl/v2/hclwrite"
	"google.golang.org/protobuf/proto"

	"muster/internal/job"
	"muster/internal/job/constraint"
	"muster/pb"
)

// Comments holds lines of comment by the path that they go above. That is the
// empty path for the job itself, or the path of a map with a key as its field.
type Comments map[job.Path][]string

// Written is the text of a job file, and what HCL could not carry into it.
type Written struct {
	Text string
	// HasNUL says that a string holds a NUL character, so that the file cannot be read.
	HasNUL bool
	// Recomposed is one of the strings, if there are any, whose bytes have changed
	// because HCL stores text in Unicode's composed form (NFC).
	Recomposed string
}

// Write prints a draft as a job file that reads back as the same job. It prints
// only what the draft sets, and leaves the rest to the defaults. For a spec that
// is complete, pass job.DraftOf(spec).
func Write(draft job.Draft, comments Comments) Written {
	p := &printer{comments: comments}
	e := encoder{printer: p, draft: draft, message: draft.Spec}
	p.commentsAt("")
	p.labelledBlock("job", draft.Spec.Name, func() { e.encodeJob(draft.Spec) })
	return Written{Text: string(hclwrite.Format(p.out.Bytes())), HasNUL: p.hasNUL, Recomposed: p.recomposed}
}

func (e encoder) encodeJob(spec *pb.JobSpec) {
	e.write("namespace", "type", "priority", "datacenters")
	if p := spec.Periodic; p != nil {
		e.block("periodic", func() { e.child("periodic", p).encodePeriodic(p) })
	}
	e.write("parameterized", "after", "notify")

	shared := sharedConstraints(spec.Groups)
	if shared > 0 {
		first := spec.Groups[0]
		e.element("groups", 0, first).encodeConstraints(first, 0, shared)
	}
	for i, g := range spec.Groups {
		e.labelledBlock("group", g.Name, func() { e.element("groups", i, g).encodeGroup(g, shared) })
	}
}

func (e encoder) encodePeriodic(p *pb.Periodic) {
	e.write("crons", "time_zone")
	if p.Disabled {
		e.expression("enabled", "false")
	}
	e.write("overlap", "catch_up", "late_limit", "jitter", "starts_at", "expires_at")
}

// sharedConstraints returns how many of each group's first constraints are written
// in the job block. One that counts allocs means something else there than in a
// group, so it is written there if and only if it counts those of the whole job.
func sharedConstraints(groups []*pb.Group) int {
	if len(groups) == 0 {
		return 0
	}
	for i, c := range groups[0].Constraints {
		lacks := func(g *pb.Group) bool { return i >= len(g.Constraints) || !proto.Equal(g.Constraints[i], c) }
		countsInGroup := constraint.CountsAllocs(c) && !c.JobWide
		if countsInGroup || slices.ContainsFunc(groups, lacks) {
			return i
		}
	}
	return len(groups[0].Constraints)
}

// encodeGroup writes a group, without the constraints that the job block has.
func (e encoder) encodeGroup(g *pb.Group, sharedConstraints int) {
	e.write("count", "max_run_duration", "shutdown_delay")
	e.encodeConstraints(g, sharedConstraints, len(g.Constraints))
	for i, a := range g.Affinities {
		affinity := e.element("affinities", i, a)
		e.block("affinity", func() {
			affinity.child("when", a.When).encodeConstraint(a.When)
			affinity.write("weight")
		})
	}
	for i, s := range g.Spreads {
		e.block("spread", func() { e.element("spreads", i, s).encodeSpread(s) })
	}

	// The restart policy of a lone task is written beside the group's other policies.
	loneTask := len(g.Tasks) == 1
	if loneTask {
		e.element("tasks", 0, g.Tasks[0]).write("restart")
	}
	e.write("reschedule", "update", "migrate", "disconnect", "ephemeral_disk")
	for i, v := range g.Volumes {
		e.labelledBlock("volume", v.Name, func() { e.element("volumes", i, v).write("source", "read_only") })
	}
	e.optionalBlock("network", func() {
		if g.Network != nil {
			e.child("network", g.Network).encodeNetwork(g.Network)
		}
		e.encodePorts(g, "")
	})

	firstOfTasks := firstServiceOfTasks(g)
	for i, s := range g.Services[:firstOfTasks] {
		e.block("service", func() { e.element("services", i, s).encodeService(s, true) })
	}
	for i, t := range g.Tasks {
		e.labelledBlock("task", t.Name, func() {
			e.element("tasks", i, t).encodeTask(e, t, !loneTask)
			e.encodeServicesOfTask(g, t, firstOfTasks)
		})
	}
}

// encodeConstraints writes the group's constraints from one index up to another.
func (e encoder) encodeConstraints(g *pb.Group, from, to int) {
	for i := from; i < to; i++ {
		c := g.Constraints[i]
		e.block("constraint", func() { e.element("constraints", i, c).encodeConstraint(c) })
	}
}

func (e encoder) encodeConstraint(c *pb.Constraint) {
	if c.GetOperator() == constraint.DistinctHosts && c.Value == "" {
		e.expression(constraint.DistinctHosts, "true")
		return
	}
	e.nodeValue("attribute", c.GetAttribute())
	e.write("operator", "value")
}

// nodeValue prints a text that may name a value of the node. It is written as
// people write it, "${meta.rack}", where HCL can parse that, and else escaped.
func (p *printer) nodeValue(name, text string) {
	reference := constraint.ReferencedName(text)
	notIdentifier := func(part string) bool { return !hclsyntax.ValidIdentifier(part) }
	parsable := !slices.ContainsFunc(strings.Split(reference, "."), notIdentifier)
	literal := p.quote(text)
	if text == "${"+reference+"}" && job.IsNodeName(reference) && parsable {
		literal = `"` + text + `"`
	}
	p.expression(name, literal)
}

func (e encoder) encodeSpread(s *pb.Spread) {
	e.nodeValue("attribute", s.Attribute)
	e.write("weight")

	values := slices.Sorted(maps.Keys(s.Targets))
	canBeLabels := !slices.ContainsFunc(values, func(value string) bool { return job.CheckName(value) != nil })
	for i, value := range values {
		label := value
		if !canBeLabels {
			label = fmt.Sprintf("target-%d", i+1)
		}
		e.labelledBlock("target", label, func() {
			if !canBeLabels {
				e.text("value", value)
			}
			e.expression("percent", strconv.Itoa(int(s.Targets[value])))
		})
	}
}

func (e encoder) encodeNetwork(n *pb.Network) {
	e.write("bridge", "hostname", "peers")
	if n.NoOutbound {
		e.expression("outbound", "false")
	}
	e.write("dns")
}

// encodePorts writes the ports that a task declares, or with "" those of the group itself.
func (e encoder) encodePorts(g *pb.Group, task string) {
	for i, p := range g.Ports {
		if p.Task != task {
			continue
		}
		label := p.Name
		if task != "" {
			label = p.Label
		}
		e.labelledBlock("port", label, func() { e.element("ports", i, p).write("static", "to", "host_network", "cluster") })
	}
}

func (e encoder) encodeTask(group encoder, t *pb.Task, withRestart bool) {
	if t.Driver != nil {
		e.text("driver", t.DriverName())
	}
	e.write("user", "leader", "kill_signal", "kill_timeout", "shutdown_delay", "lifecycle", "meta", "env")
	e.encodeConfig(t)
	e.optionalBlock("resources", func() {
		if t.Resources != nil {
			e.child("resources", t.Resources).writeAll()
		}
		e.optionalBlock("network", func() { group.encodePorts(group.message.(*pb.Group), t.Name) })
	})
	if withRestart {
		e.write("restart")
	}
	e.write("logs")
	e.optionalBlock("dispatch_payload", func() { e.writeAs("file", "payload_file") })

	for i, a := range t.Artifacts {
		e.block("artifact", func() { e.element("artifacts", i, a).encodeArtifact(a) })
	}
	for i, template := range t.Templates {
		e.block("template", e.element("templates", i, template).encodeTemplate)
	}
	e.writeAs("volume_mount", "volume_mounts")
}

func (e encoder) encodeTemplate() {
	fields := fieldsExcept(e.message, "wait_min", "wait_max")
	e.writeSettings(fields)
	e.writeBlocks(fields)
	e.optionalBlock("wait", func() {
		e.writeAs("min", "wait_min")
		e.writeAs("max", "wait_max")
	})
}

// firstServiceOfTasks returns the index from which a group's services can be written
// in their tasks' blocks, and still be read back in the same order.
func firstServiceOfTasks(g *pb.Group) int {
	lastTask := len(g.Tasks)
	for i, s := range slices.Backward(g.Services) {
		task := slices.Index(g.Tasks, g.Task(s.Task))
		if task < 0 || task > lastTask {
			return i + 1
		}
		lastTask = task
	}
	return 0
}

func (e encoder) encodeServicesOfTask(g *pb.Group, t *pb.Task, first int) {
	for i := first; i < len(g.Services); i++ {
		if s := g.Services[i]; s.Task == t.Name {
			e.block("service", func() { e.element("services", i, s).encodeService(s, false) })
		}
	}
}

func (e encoder) encodeService(s *pb.Service, inGroup bool) {
	e.write("name")
	if inGroup {
		e.write("task")
	}
	e.write("port", "tags", "canary_tags", "address", "address_mode", "open_to", "meta", "canary_meta")
	e.optionalBlock("weights", func() { e.writeAs("passing", "weight") })
	e.encodeConnect(s)
	e.write("ingress")
	for i, c := range s.Checks {
		e.block("check", func() { e.element("checks", i, c).encodeCheck(c) })
	}
}

func (e encoder) encodeCheck(c *pb.Check) {
	e.writeSettings(fieldsExcept(c, "tls", "address"))
	switch {
	case c.Tls && c.Type == pb.Check_http:
		e.text("protocol", "https")
	case c.Tls:
		e.writeAs("grpc_use_tls", "tls")
	}
	e.write("check_restart")

	e.encodeHeaders(c.Headers)
}

// encodeHeaders writes each header in a map of its own, because two may have the
// same name. The maps are blocks, or a list of objects if a name needs quotes.
func (e encoder) encodeHeaders(headers []*pb.Header) {
	needsQuotes := func(h *pb.Header) bool { return !hclsyntax.ValidIdentifier(h.Name) }
	if !slices.ContainsFunc(headers, needsQuotes) {
		for _, h := range headers {
			e.block("header", func() { e.list(h.Name, h.Values) })
		}
		return
	}

	e.line("header = [")
	for _, h := range headers {
		e.line("{")
		e.list(e.quote(h.Name), h.Values)
		e.line("},")
	}
	e.line("]")
}
