package hcl

import (
	"slices"

	"muster/internal/job"
	"muster/pb"
)

// This file reads and writes a service's connect block. The private network does
// the work of its sidecar, so what only describes the proxy gets a warning or an error.

const noProxy = "the private network needs no proxy"

// decodeConnect reads the connect block of the service that d reads, if it has one.
func (d decoder) decodeConnect(s *pb.Service) {
	b := d.optional("connect")
	if b == nil {
		return
	}
	defer b.done()
	b.refuseTrue("native", "there is no Consul to give the task certificates; have it connect to NAME:PORT, which the private network encrypts")
	ignoreBlocks(noProxy, b.optional("sidecar_task"))
	sidecar := b.optional("sidecar_service")
	if sidecar == nil {
		return
	}

	defer sidecar.done()
	s.Connect = &pb.Connect{}
	connect := d.child(b, "connect", s.Connect)
	for _, name := range []string{"port", "tags", "meta", "disable_default_tcp_check"} {
		sidecar.ignore(name, noProxy)
	}
	ignoreBlocks(noProxy, sidecar.optional("meta"))
	if proxy := sidecar.optional("proxy"); proxy != nil {
		connect.from(proxy).decodeProxy()
	}
}

func (d decoder) decodeProxy() {
	d.read("local_service_port")
	const name = "local_service_address"
	if address, ok := d.text(name); ok && !slices.Contains([]string{"", "127.0.0.1", "localhost", "0.0.0.0"}, address) {
		d.errorf(d.rangeOf(name), "%s can only be 127.0.0.1; have the server listen there, or on every address", name)
	}
	d.ignoreEnvoyConfig()
	ignoreBlocks("a check reaches its path as it is, and other clients need the server to listen on a published port", d.optional("expose"))

	for _, b := range d.atMost(job.MaxUpstreams, d.unlabelled("upstreams")) {
		upstream := d.element(b, "upstreams", &pb.Upstream{})
		upstream.oneOf("destination_type", "service")
		upstream.ignoreEnvoyConfig()
		ignoreBlocks("nodes in all datacenters link to each other", b.optional("mesh_gateway"))
		upstream.readAll()
	}
	d.done()
}

// ignoreEnvoyConfig warns of config, which may be a block or a setting.
func (b *block) ignoreEnvoyConfig() {
	const why = "it is for Envoy, and " + noProxy
	b.ignore("config", why)
	ignoreBlocks(why, b.optional("config"))
}

// encodeConnect writes the connect block of the service that e writes, if it has one.
func (e encoder) encodeConnect(s *pb.Service) {
	if s.Connect == nil {
		return
	}
	e.block("connect", func() {
		e.block("sidecar_service", func() { e.optionalBlock("proxy", e.child("connect", s.Connect).writeAll) })
	})
}
