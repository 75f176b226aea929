package job

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// completeServices completes a group's services and their checks. Its scope is the group.
func (s scope) completeServices(g *pb.Group) {
	declared := map[string]int{} // how many services each task declares, and under "" the group
	checkNames := NameSet{}
	for i, svc := range g.Services {
		service := s.element("services", i, svc)

		// A service whose task is given as a setting was declared by the group.
		owner := svc.Task
		if service.setting("task").Presence == Given {
			owner = ""
		}
		declared[owner]++
		if declared[owner] > MaxServices {
			service.errorf(self, "a group or a task can declare at most %d services", MaxServices)
			return
		}

		service.completeServiceName(g, svc, owner)
		service.checkTask(g, svc.Task)
		service.checkOpenTo(g, svc)
		service.completeConnect(g, svc)
		svc.Port = service.resolvePort(g, svc.Task, svc.Port)
		service.completeIngress(g, svc)
		setDefault(service, "address_mode", &svc.AddressMode, autoAddressMode(g, svc, g.Task(owner)))
		for k, c := range svc.Checks {
			check := service.element("checks", k, c)
			if len(checkNames) == maxChecks {
				check.errorf(self, "the group has more than %d checks, which is the limit", maxChecks)
				return
			}
			check.completeCheckName(svc, c, checkNames)
			check.completeCheck(g, svc, c)
		}
	}
}

// completeServiceName names a service that the task called owner declares, or with "" the group.
func (s scope) completeServiceName(g *pb.Group, svc *pb.Service, owner string) {
	base := strings.TrimSuffix(s.spec.Name+"-"+g.Name+"-"+owner, "-")
	setDefault(s, "name", &svc.Name, base)
	if IsUnresolved(svc.Name) {
		variables := strings.NewReplacer("${JOB}", s.spec.Name, "${TASKGROUP}", g.Name, "${TASK}", owner, "${BASE}", base)
		svc.Name = variables.Replace(svc.Name)
	}
}

// checkTask checks that the task field, if it is set, names one of the group's tasks.
func (s scope) checkTask(g *pb.Group, name string) {
	if s.isSet("task") && g.Task(name) == nil {
		s.errorf("task", "the group has no task %q", name)
	}
}

// resolvePort returns the stored form of the port field: a number, or the name
// of the group's port that the task knows by that label.
func (s scope) resolvePort(g *pb.Group, task, label string) string {
	if label == "" {
		return ""
	}
	if n, err := strconv.ParseUint(label, 10, 16); err == nil && n > 0 && FindPort(g.Ports, task, label) == nil {
		return label
	}
	if port := s.requirePort("port", g.Ports, task, label); port != nil {
		return port.Name
	}
	return label
}

// completeCheckName gives a check a name that no other in the group has.
func (s scope) completeCheckName(svc *pb.Service, c *pb.Check, taken NameSet) {
	setDefault(s, "name", &c.Name, svc.Name+" "+c.Type.String())
	base := textfmt.Truncate(c.Name, maxName)
	c.Name = base
	for n := 2; taken[c.Name]; n++ {
		c.Name = fmt.Sprintf("%s %d", base, n)
	}
	taken[c.Name] = true
}

func (s scope) completeCheck(g *pb.Group, svc *pb.Service, c *pb.Check) {
	s.require("type")
	s.checkTask(g, c.Task)
	setDefault(s, "task", &c.Task, svc.Task)
	defaultDuration(&c.Interval, 10*time.Second)
	defaultDuration(&c.Timeout, 2*time.Second)
	if c.CheckRestart.GetLimit() == 0 {
		c.CheckRestart = nil
	} else {
		defaultDuration(&c.CheckRestart.Grace, time.Second)
	}

	if s.hasEffect("port") {
		c.Port = s.resolvePort(g, c.Task, c.Port)
		setDefault(s, "port", &c.Port, svc.Port)
		if c.Port == "" && c.Type != pb.Check_no_type {
			s.errorf(self, "the %s check needs a port; set port here or in its service", c.Type)
		}
	}

	s.completeCheckAddress(g, svc, c)

	s.dropIneffective("path", "method", "body", "headers", "grpc_service", "command", "args")
	s.dropIneffective("tls", "tls_skip_verify", "tls_server_name")
	switch c.Type {
	case pb.Check_http:
		s.completeHTTPCheck(c)
	case pb.Check_script:
		s.require("command")
		if c.Task == "" && len(g.Tasks) > 1 {
			s.errorf(self, "the script check needs the task whose environment it runs in; set task")
		}
	}
}

func (s scope) completeHTTPCheck(c *pb.Check) {
	if strings.Contains(c.Path, "://") && !strings.HasPrefix(c.Path, "/") {
		s.errorf("path", `path is what follows the host, such as "/health"; the host and port are the alloc's own`)
	}
	c.Path = "/" + strings.TrimPrefix(c.Path, "/")

	setDefault(s, "method", &c.Method, http.MethodGet)
	c.Method = strings.ToUpper(c.Method)
	// A method has the same syntax as the name of a header.
	if !httpguts.ValidHeaderFieldName(c.Method) {
		s.errorf("method", "%q is not an HTTP method", c.Method)
	}

	for i, header := range c.Headers {
		s.element("headers", i, header).checkHeader(self, header.Name, header.Values...)
	}
	slices.SortStableFunc(c.Headers, func(a, b *pb.Header) int { return cmp.Compare(a.Name, b.Name) })
}
