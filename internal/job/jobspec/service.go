package jobspec

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"
	"golang.org/x/net/http/httpguts"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// serviceNameParts may stand in a service's name, as ${JOB} and so on.
var serviceNameParts = []string{"JOB", "TASKGROUP", "TASK", "BASE"}

var (
	addressModes = map[string]pb.AddressMode{
		"auto": pb.AddressMode_host, "host": pb.AddressMode_host, "driver": pb.AddressMode_container, "alloc": pb.AddressMode_container,
	}
	onUpdates = map[string]pb.Check_OnUpdate{
		"require_healthy": pb.Check_require_healthy, "ignore_warnings": pb.Check_ignore_warnings, "ignore": pb.Check_ignore,
	}
)

// services adds the block's services to g. task is empty if the block is the group's.
func (b *block) services(job string, g *pb.Group, task string) {
	base := strings.TrimSuffix(job+"-"+g.Name+"-"+task, "-")
	checks := 0
	for _, s := range g.Services {
		checks += len(s.Checks)
	}
	for _, child := range b.atMost(maxServices, b.all("service")) {
		s := &pb.Service{Name: base, Task: task}
		child.text("name", &s.Name)
		s.Name = strings.NewReplacer("${JOB}", job, "${TASKGROUP}", g.Name, "${TASK}", task, "${BASE}", base).Replace(s.Name)
		// Muster stands in for both, so either is true of it.
		choice(child, "provider", new(bool), map[string]bool{"nomad": true, "consul": true})
		child.texts("tags", &s.Tags)
		child.texts("canary_tags", &s.CanaryTags)
		s.Meta, s.CanaryMeta = child.textMap("meta", nil), child.textMap("canary_meta", nil)
		if task == "" {
			child.taskName(g, &s.Task)
		}
		child.port(g, s.Task, &s.Port)
		child.text("address", &s.Address)
		choice(child, "address_mode", &s.AddressMode, addressModes)
		if weights := child.one("weights"); weights != nil {
			weights.number("passing", &s.Weight, 1, 65535)
			weights.noEffect("warning", "an instance is listed only while its checks pass")
			weights.done()
		}
		child.noEffect("enable_tag_override", "only the job sets a service's tags")
		var onUpdate pb.Check_OnUpdate
		choice(child, "on_update", &onUpdate, onUpdates)
		restart := child.one("check_restart")
		g.Services = append(g.Services, s)
		for _, check := range child.all("check") {
			if checks++; checks > maxChecks {
				b.fail(check.at, "the group has more than %d checks, which is the limit", maxChecks)
				return
			}
			s.Checks = append(s.Checks, check.serviceCheck(g, s, restart, onUpdate))
		}
		if restart != nil && len(s.Checks) == 0 {
			checkRestart(restart)
			b.warn(restart.at, "check_restart has no effect: the service has no check")
		}
		child.done()
	}
}

// port reads a port's number, or its label as a task knows it.
func (b *block) port(g *pb.Group, task string, dst *string) {
	if !b.text("port", dst) || *dst == "" {
		return
	}
	if n, err := strconv.ParseUint(*dst, 10, 16); err == nil && n > 0 && findPort(g, task, *dst) == nil {
		return
	}
	if port := b.knownPort(g, task, *dst, b.where("port")); port != nil {
		*dst = port.Name
	}
}

// knownPort is findPort for a label that must exist.
func (b *block) knownPort(g *pb.Group, task, label string, at hcl.Range) *pb.Port {
	port := findPort(g, task, label)
	if port == nil {
		var labels []string
		for _, p := range g.Ports {
			labels = append(labels, p.Name)
		}
		b.fail(at, "the group has no port %q%s", label, textfmt.Suggest(label, labels, fmt.Sprintf("; add it to the group: network { port %q {} }", label)))
	}
	return port
}

func (b *block) taskName(g *pb.Group, dst *string) {
	if b.text("task", dst) && g.Task(*dst) == nil {
		b.fail(b.where("task"), "the group has no task %q", *dst)
	}
}

func (b *block) serviceCheck(g *pb.Group, s *pb.Service, serviceRestart *block, onUpdate pb.Check_OnUpdate) *pb.Check {
	c := &pb.Check{Task: s.Task, OnUpdate: onUpdate, Interval: seconds(10), Timeout: seconds(2)}
	b.require("type")
	choice(b, "type", &c.Type, map[string]pb.Check_Type{
		"http": pb.Check_http, "tcp": pb.Check_tcp, "grpc": pb.Check_grpc, "script": pb.Check_script,
	})
	b.checkName(g, s, c)
	b.taskName(g, &c.Task)
	b.duration("interval", &c.Interval, 10*time.Millisecond)
	b.duration("timeout", &c.Timeout, 10*time.Millisecond)
	b.number("success_before_passing", &c.SuccessBeforePassing, 0, 1000)
	b.number("failures_before_critical", &c.FailuresBeforeCritical, 0, 1000)
	c.CheckRestart = checkRestart(serviceRestart, b.one("check_restart"))
	choice(b, "on_update", &c.OnUpdate, onUpdates)
	choice(b, "address_mode", &c.AddressMode, addressModes)
	choice(b, "initial_status", &c.InitiallyPassing, map[string]bool{"": false, "passing": true, "warning": false, "critical": false})
	b.noEffect("failures_before_warning", "a check passes until failures_before_critical")
	b.noEffect("notes", "it is for Consul's web pages")
	b.onlyFalse("expose", "it is part of Connect, and a check can reach the port itself")

	if c.Type != pb.Check_script {
		c.Port = s.Port
		if b.port(g, c.Task, &c.Port); c.Port == "" && c.Type != pb.Check_no_type {
			b.fail(b.at, "the %s check needs a port; set port here or in its service", c.Type)
		}
	}
	switch c.Type {
	case pb.Check_no_type:
		return c // which settings it may have is unknown
	case pb.Check_http:
		b.httpCheck(c)
	case pb.Check_grpc:
		b.text("grpc_service", &c.GrpcService)
		b.boolean("grpc_use_tls", &c.Tls)
	case pb.Check_script:
		b.require("command")
		b.text("command", &c.Command)
		b.texts("args", &c.Args)
		if c.Task == "" && len(g.Tasks) > 1 {
			b.fail(b.at, "the script check needs the task whose environment it runs in; set task")
		}
	}
	if c.Tls {
		b.boolean("tls_skip_verify", &c.TlsSkipVerify)
		b.text("tls_server_name", &c.TlsServerName)
	}
	for _, name := range strings.Fields("port path method body protocol grpc_service grpc_use_tls command args tls_skip_verify tls_server_name") {
		if !slices.Contains(b.attributes, name) {
			b.noEffect(name, fmt.Sprintf("this %s check does not use it", c.Type))
		}
	}
	b.done()
	return c
}

// checkName gives the check a name that no other in the group has.
func (b *block) checkName(g *pb.Group, s *pb.Service, c *pb.Check) {
	base := s.Name + " " + c.Type.String()
	b.text("name", &base)
	var taken []string
	for _, service := range g.Services {
		for _, other := range service.Checks {
			taken = append(taken, other.Name)
		}
	}
	base = textfmt.Clip(base, maxName)
	c.Name = base
	for n := 2; slices.Contains(taken, c.Name); n++ {
		c.Name = fmt.Sprintf("%s %d", base, n)
	}
}

func (b *block) httpCheck(c *pb.Check) {
	c.Path, c.Method = "/", http.MethodGet
	b.text("path", &c.Path)
	if strings.Contains(c.Path, "://") && !strings.HasPrefix(c.Path, "/") {
		b.fail(b.where("path"), `path is what follows the host, such as "/health"; the host and port are the alloc's own`)
	}
	c.Path = "/" + strings.TrimPrefix(c.Path, "/")
	b.text("method", &c.Method)
	if c.Method = strings.ToUpper(c.Method); !httpguts.ValidHeaderFieldName(c.Method) {
		b.fail(b.where("method"), "%q is not an HTTP method", c.Method)
	}
	b.text("body", &c.Body)
	choice(b, "protocol", &c.Tls, map[string]bool{"http": false, "https": true})
	b.entries("header", cty.List(cty.String), "a list of strings", func(name string, value cty.Value, at hcl.Range) {
		header := &pb.Header{Name: name, Values: stringsOf(value)}
		invalid := func(v string) bool { return !httpguts.ValidHeaderFieldValue(v) }
		if !httpguts.ValidHeaderFieldName(name) || slices.ContainsFunc(header.Values, invalid) {
			b.fail(at, "the header %q holds characters that HTTP does not allow", name)
		}
		c.Headers = append(c.Headers, header)
	})
	slices.SortFunc(c.Headers, func(a, b *pb.Header) int { return cmp.Compare(a.Name, b.Name) })
}

func checkRestart(blocks ...*block) *pb.CheckRestart {
	p := &pb.CheckRestart{Grace: seconds(1)}
	for _, b := range present(blocks) {
		b.number("limit", &p.Limit, 0, 1000)
		b.duration("grace", &p.Grace, 0)
		b.boolean("ignore_warnings", &p.IgnoreWarnings)
		b.done()
	}
	if p.Limit == 0 {
		return nil
	}
	return p
}
