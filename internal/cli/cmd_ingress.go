package cli

import (
	"fmt"

	"muster/pb"
)

func ingressCommand() *command {
	return commandGroup("ingress", "Look at the public routes", &command{
		name:    "list",
		summary: "List the routes, with their healthy instances, traffic and certificates",
		example: "muster ingress list",
		flags:   queryFlags(),
		run:     withQuery(listIngress, (*invocation).printIngress),
	})
}

func listIngress(in *invocation, c *client) (*pb.ListIngressResponse, error) {
	return c.ListIngress(in.ctx, &pb.ListIngressRequest{Namespace: in.String("namespace")})
}

func (in *invocation) printIngress(list *pb.ListIngressResponse) {
	routes := newTable("ROUTE", "NAMESPACE", "JOB", "SERVICE", "HEALTHY", "REQ/S", "ERRORS", "P50", "P99", "CERTIFICATE")
	for _, r := range list.Routes {
		var rate, errors, median, tail string
		if r.LatencyP50 != nil {
			rate, errors = r.FormatRate(), r.FormatErrors()
			median, tail = pb.FormatLatency(r.LatencyP50), pb.FormatLatency(r.LatencyP99)
		}
		healthy := fmt.Sprintf("%d of %d", r.Healthy, r.Instances)
		routes.addRow(r.Url, formatNamespace(r.Namespace), r.Job, r.Service, healthy, rate, errors, median, tail, r.Certificate.Summary())
	}
	if len(list.Routes) == 0 {
		in.notef("There are no routes. A service gets one with an ingress block.")
	} else {
		routes.write(in.stdout)
	}

	nodes := newTable("NODE", "HTTP", "HTTPS", "NOTE")
	for _, n := range list.Nodes {
		nodes.addRow(n.Node, n.Http, n.Https, textIf(!n.Connected, "not connected"))
	}
	nodes.writeSection(in.stdout)
	for i, r := range list.Routes {
		if trouble := r.Certificate.GetTrouble(); trouble != "" && (i == 0 || list.Routes[i-1].Host != r.Host) {
			in.warnf("%s: %s", r.Host, trouble)
		}
	}
}

// maxAddressesShown bounds those that a submit prints.
const maxAddressesShown = 10

func (in *invocation) printAddresses(change *pb.JobChange) {
	for i, address := range change.Addresses {
		if i == maxAddressesShown {
			in.printf("%s: and at %d more, which `muster ingress list` shows", change.Job.Name, len(change.Addresses)-i)
			return
		}
		in.printf("%s: served at %s", change.Job.Name, address)
	}
}
