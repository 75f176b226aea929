package hcl

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zclconf/go-cty/cty"

	"muster/internal/job"
	"muster/pb"
)

// decodeServices adds the services of a block to the group that d reads. task is
// the name of the task whose block it is, or empty for the group's own.
func (d decoder) decodeServices(owner *block, task string) {
	for _, b := range owner.atMost(job.MaxServices, owner.unlabelled("service")) {
		s := &pb.Service{Task: task}
		d.element(b, "services", s).decodeService(s)
	}
}

func (d decoder) decodeService(s *pb.Service) {
	if s.Task == "" {
		d.read("task")
	}
	d.read("name", "port", "tags", "canary_tags", "meta", "canary_meta", "address", "open_to")
	d.decodeAddressMode()
	d.oneOf("provider", "nomad", "consul") // Muster stands in for both.
	d.ignore("enable_tag_override", "only the job sets a service's tags")
	if weights := d.optional("weights"); weights != nil {
		d.from(weights).readAs("passing", "weight")
		weights.ignore("warning", "an instance is listed only while its checks pass")
		weights.done()
	}

	d.decodeConnect(s)
	for _, b := range d.atMost(job.MaxIngressBlocks, d.unlabelled("ingress")) {
		d.element(b, "ingress", &pb.Ingress{}).readAll()
	}

	// The checks inherit these two, and the service does not keep them.
	inherited := &pb.Check{}
	newRootDecoder(d.block, inherited).read("on_update")
	restart := d.optional("check_restart")
	for _, b := range d.unlabelled("check") {
		c := &pb.Check{OnUpdate: inherited.OnUpdate}
		d.element(b, "checks", c).decodeCheck(c, restart)
	}
	if restart != nil && len(s.Checks) == 0 {
		newRootDecoder(restart, &pb.CheckRestart{}).readAll()
		d.warnf(restart.at, "check_restart has no effect: the service has no check")
	}
	d.done()
}

func (d decoder) decodeCheck(c *pb.Check, serviceRestart *block) {
	d.read("type", "name", "task", "port", "interval", "timeout", "success_before_passing", "failures_before_critical",
		"on_update", "initially_passing")
	d.decodeAddressMode()
	for _, restart := range d.inherited("check_restart", serviceRestart, d.optional("check_restart")) {
		restart.readAll()
	}
	d.ignore("failures_before_warning", "a check passes until failures_before_critical")
	d.ignore("notes", "it is for Consul's web pages")
	d.boolean("expose") // A check always reaches its alloc, also a server on the loopback of one with a connect block.

	// Each type that can use TLS has its own setting to ask for it.
	switch c.Type {
	case pb.Check_no_type:
		return // Which other settings it may have is unknown.
	case pb.Check_http:
		protocol, _ := d.oneOf("protocol", "http", "https")
		c.Tls = protocol == "https"
		d.decodeHeaders()
	case pb.Check_grpc:
		d.readAs("grpc_use_tls", "tls")
	}
	for _, name := range []string{"protocol", "grpc_use_tls"} {
		if !slices.Contains(d.askedSettings, name) {
			d.ignore(name, fmt.Sprintf("this %s check does not use it", c.Type))
		}
	}

	d.read("path", "method", "body", "grpc_service", "command", "args", "tls_skip_verify", "tls_server_name")
	d.done()
}

// decodeAddressMode reads address_mode, whose word "auto" leaves the choice to the job model.
func (d decoder) decodeAddressMode() {
	if !d.readAs("address_mode", "address_mode") {
		return
	}
	if word, _ := d.text("address_mode"); strings.EqualFold(strings.TrimSpace(word), "auto") {
		d.origins[d.path.Field("address_mode")] = origin{block: d.block, name: "address_mode", presence: job.Null}
	}
}

func (d decoder) decodeHeaders() {
	for _, e := range d.entries("header", cty.List(cty.String), "a list of strings") {
		header := d.element(e.block, "headers", &pb.Header{Name: e.key, Values: stringsOf(e.value)})
		d.origins[header.path] = e.origin()
	}
}
