package cli

import (
	"fmt"
	"net"
	"strings"

	"muster/pb"
)

func serviceCommand() *command {
	return commandGroup("service", "Look at what discovery hands out", serviceListCommand(), serviceInfoCommand())
}

func serviceListCommand() *command {
	return &command{
		name:    "list",
		summary: "List the services",
		example: "muster service list",
		flags:   queryFlags(),
		run:     withQuery(listServices, (*invocation).printServices),
	}
}

func listServices(in *invocation, c *client) (*pb.ListServicesResponse, error) {
	return c.ListServices(in.ctx, &pb.ListServicesRequest{Namespace: in.String("namespace")})
}

func (in *invocation) printServices(list *pb.ListServicesResponse) {
	if len(list.Services) == 0 {
		in.notef("There are no services. A job offers one with a service block.")
		return
	}
	t := newTable("SERVICE", "NAMESPACE", "HEALTHY", "TAGS")
	for _, s := range list.Services {
		healthy := fmt.Sprintf("%d of %d", s.Healthy, max(s.Wanted, s.Instances))
		t.addRow(s.Name, formatNamespace(s.Namespace), healthy, strings.Join(s.Tags, ", "))
	}
	t.write(in.stdout)
	for _, s := range list.Services {
		if s.Shadowed {
			in.notef("The name %s alone means another namespace's. That of %s is %[1]s.service.%[2]s.ns.muster.", s.Name, s.Namespace)
		}
	}
}

func serviceInfoCommand() *command {
	return &command{
		name:    "info",
		args:    "SERVICE",
		summary: "Show a service's instances",
		example: "muster service info web-app",
		flags:   queryFlags(),
		run:     withQuery(getService, (*invocation).printInstances),
	}
}

func getService(in *invocation, c *client) (*pb.GetServiceResponse, error) {
	return c.GetService(in.ctx, &pb.GetServiceRequest{Namespace: in.String("namespace"), Name: in.arg(0)})
}

func (in *invocation) printInstances(service *pb.GetServiceResponse) {
	t := newTable("ADDRESS", "HEALTH", "NAMESPACE", "JOB", "ALLOC", "NODE", "TAGS", "NOTE")
	for _, instance := range service.Instances {
		address := instance.Address
		if instance.Port != 0 {
			address = net.JoinHostPort(address, formatUint(instance.Port))
		}
		t.addRow(
			address,
			textIfElse(instance.Healthy, "healthy", "unhealthy"),
			formatNamespace(instance.Namespace),
			instance.Job,
			shortID(instance.Alloc),
			instance.NodeName,
			strings.Join(instance.Tags, ", "),
			instance.Cause,
		)
	}
	t.write(in.stdout)
}
