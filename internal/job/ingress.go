package job

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/idna"

	"muster/internal/job/constraint"
	"muster/pb"
)

// This file has the rules of a service's ingress blocks.

const (
	// MaxIngressBlocks bounds those of one service.
	MaxIngressBlocks = 100
	maxIngressHosts  = 100
	maxIngressPath   = 1024

	defaultDrainTimeout = 30 * time.Second
)

var hostProfile = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.VerifyDNSLength(true))

// normalHost returns a host name, or a wildcard for one label, as requests and certificates have it.
func normalHost(text string) (string, error) {
	name, isWildcard := strings.CutPrefix(strings.TrimSuffix(strings.TrimSpace(text), "."), "*.")
	if _, err := netip.ParseAddr(name); err == nil {
		return "", errors.New("is an IP address, and a route needs a name")
	}
	if strings.ContainsAny(name, ":/") {
		return "", errors.New(`is no host name; leave out the scheme, the port and the path, as in "shop.example.com"`)
	}
	name, err := hostProfile.ToASCII(name)
	switch {
	case err != nil || name == "" || strings.HasSuffix(name, "."):
		return "", errors.New(`is no host name, such as "shop.example.com" or "*.example.com"`)
	case name == "muster" || strings.HasSuffix(name, ".muster"):
		return "", errors.New("is under .muster, where the cluster has its own names")
	case isWildcard:
		return "*." + name, nil
	}
	return name, nil
}

// completeIngress completes a service's blocks.
func (s scope) completeIngress(g *pb.Group, svc *pb.Service) {
	for i, block := range svc.Ingress {
		ingress := s.element("ingress", i, block)
		if svc.Port == "" && s.isSound() {
			ingress.errorf(self, "the ingress needs to know where to send requests; set port in the service")
		}
		ingress.completeIngressHosts(block)
		ingress.completeIngressPath(block)
		block.Tls = cmp.Or(block.Tls, pb.TLSAuto)
		if variable := block.CertificateVariable(); variable != "" && !isVariablePath(variable) {
			ingress.errorf("tls", `tls is "auto", "off", or the path of a variable that holds a certificate, such as "nomad/jobs/%s/tls"`, s.spec.Name)
		}
		defaultDuration(&block.DrainTimeout, defaultDrainTimeout)
		if block.CanaryPercent > 0 && g.Update.GetCanary() == 0 && !startsBeforeStopping(s.spec, g) {
			ingress.warnf("canary_percent", "canary_percent has no effect: the group's update block has no canary")
		}
		ingress.checkRoutesAreNew(svc, block)
	}
}

// isVariablePath also rules out the words that someone may try for a switch.
func isVariablePath(text string) bool {
	return pb.IsVariablePath(text) && !slices.Contains([]string{"true", "false", "on", "yes", "no", "none"}, strings.ToLower(text))
}

func (s scope) completeIngressHosts(block *pb.Ingress) {
	if s.require("hosts") && len(block.Hosts) == 0 {
		s.errorf("hosts", `hosts needs at least one name, such as "shop.example.com"`)
	}
	if len(block.Hosts) > maxIngressHosts {
		s.errorf("hosts", "an ingress block can have at most %d hosts", maxIngressHosts)
		block.Hosts = nil
	}
	var hosts []string
	for _, text := range block.Hosts {
		if host, err := normalHost(text); err != nil {
			s.errorf("hosts", "%.100q %v", text, err)
		} else if !slices.Contains(hosts, host) {
			hosts = append(hosts, host)
		}
	}
	block.Hosts = hosts
}

func (s scope) completeIngressPath(block *pb.Ingress) {
	block.Path = "/" + strings.Trim(block.Path, "/")
	isOdd := func(r rune) bool { return r <= ' ' || strings.ContainsRune(`?#%*\;`, r) }
	if path.Clean(block.Path) != block.Path || strings.ContainsFunc(block.Path, isOdd) || len(block.Path) > maxIngressPath {
		s.errorf("path", `path is a plain prefix such as "/api", with no pattern, query, escape or dots, and at most %d bytes`, maxIngressPath)
	}
}

// checkRoutesAreNew refuses a host and a path that an earlier block of the job leads to another service.
func (s scope) checkRoutesAreNew(svc *pb.Service, block *pb.Ingress) {
	for _, host := range block.Hosts {
		route := fmt.Sprint(host, block.Path)
		if other, taken := s.routes[route]; taken && other != svc.Name {
			s.errorf("hosts", "%s already leads to the service %q", route, other)
		}
		s.routes[route] = svc.Name
	}
}

// startsBeforeStopping reports whether a group is given one canary by default. That is so for a lone
// copy behind the ingress, if a second can run beside it: a rollout would otherwise leave its routes with none.
func startsBeforeStopping(spec *pb.JobSpec, g *pb.Group) bool {
	holdsStaticPort := slices.ContainsFunc(g.Ports, func(p *pb.Port) bool { return p.Static != 0 && !p.Cluster })
	mayRunTwice := g.Data() == "" && !g.Exclusive() && !holdsStaticPort && !slices.ContainsFunc(g.Constraints, constraint.CountsAllocs)
	return spec.Type == pb.JobSpec_service && g.Count == 1 && g.HasIngress() && mayRunTwice
}

// defaultToCanary comes after the group's other policies, which say whether it may run twice.
func (s scope) defaultToCanary(g *pb.Group) {
	if startsBeforeStopping(s.spec, g) && !s.child("update", g.Update).isSet("canary") {
		g.Update.Canary = 1
		g.Update.AutoPromote = true
	}
}
