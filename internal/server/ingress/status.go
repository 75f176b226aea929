package ingress

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"muster/internal/metrics"
	"muster/pb"
	"muster/store"
)

// This file describes the ingress to people.

// Nodes returns the ingress nodes, in order. It is called in a view.
func (s *Server) Nodes(state *store.State) []*pb.IngressNode {
	var nodes []*pb.IngressNode
	followers := s.hub.Followers()
	for _, n := range state.IngressNodes() {
		attributes := n.Record.Info.Attributes
		nodes = append(nodes, &pb.IngressNode{
			Node:      n.Name,
			Http:      attributes[pb.IngressHTTPAttribute],
			Https:     attributes[pb.IngressHTTPSAttribute],
			Connected: slices.Contains(followers, n.Name),
		})
	}
	return nodes
}

// urlOf returns where people reach a route. It has the first ingress node's port, if that is not the usual one.
func urlOf(nodes []*pb.IngressNode, host, path string, plain bool) string {
	var http, https string
	for _, n := range nodes {
		http, https = cmp.Or(http, n.Http), cmp.Or(https, n.Https)
	}
	scheme, address, usual := "https", https, "443"
	if plain || (https == "" && http != "") {
		scheme, address, usual = "http", http, "80"
	}
	if _, port, _ := net.SplitHostPort(address); port != "" && port != usual {
		host += ":" + port
	}
	return scheme + "://" + host + strings.TrimSuffix(path, "/")
}

// Routes returns those of a namespace, or with "" of all, in order of host and path.
func (s *Server) Routes(namespace string, nodes []*pb.IngressNode) []*pb.RouteStatus {
	type routeKey struct{ namespace, host, path string }
	byKey := map[routeKey]*pb.RouteStatus{}
	for _, site := range s.hub.Sites() {
		for _, route := range site.Routes {
			if namespace == "" || site.Namespace == namespace {
				byKey[routeKey{namespace: site.Namespace, host: site.Host, path: route.Path}] = s.describeRoute(site, route, nodes)
			}
		}
	}

	for _, backend := range s.hub.Backends() {
		for _, block := range backend.Ingress {
			for _, host := range block.Hosts {
				route := byKey[routeKey{namespace: backend.Namespace, host: host, path: block.Path}]
				if route == nil || (backend.Canary && block.CanaryPercent == 0) {
					continue
				}
				route.Instances++
				if backend.Healthy {
					route.Healthy++
				}
			}
		}
	}
	return slices.SortedFunc(maps.Values(byKey), func(a, b *pb.RouteStatus) int {
		return cmp.Or(cmp.Compare(a.Host, b.Host), cmp.Compare(a.Path, b.Path))
	})
}

func (s *Server) describeRoute(site *pb.Site, route *pb.Route, nodes []*pb.IngressNode) *pb.RouteStatus {
	status := &pb.RouteStatus{
		Host:      site.Host,
		Path:      route.Path,
		Url:       urlOf(nodes, site.Host, route.Path, route.Plain),
		Namespace: site.Namespace,
		Job:       route.Job,
		Service:   route.Service,
	}
	if c := s.certificateOf(site.Host); c != nil && !route.Plain {
		status.Certificate = c.status
	}
	now := time.Now()
	_, recent := s.traffic.read(site.Host, route.Path, now)
	describeRecent(status, recent, now)
	return status
}

// Stats returns each route's metrics.
func (s *Server) Stats() []metrics.RouteStats {
	var stats []metrics.RouteStats
	for _, route := range s.Routes("", nil) {
		total, _ := s.traffic.read(route.Host, route.Path, time.Now())
		stats = append(stats, metrics.RouteStats{Status: route, Total: total})
	}
	return stats
}

// Announce returns a job's addresses, and what its submitter should know of them. It is called in a view.
func (s *Server) Announce(state *store.State, spec *pb.JobSpec) (addresses, warnings []string) {
	rules := spec.IngressRules()
	if len(rules) == 0 {
		return nil, nil
	}
	nodes := s.Nodes(state)
	hasHTTPS := slices.ContainsFunc(nodes, func(n *pb.IngressNode) bool { return n.Https != "" })
	hasHTTP := slices.ContainsFunc(nodes, func(n *pb.IngressNode) bool { return n.Http != "" })
	var hasTLS, hasPlain, isSelfSigned bool
	for _, rule := range rules {
		addresses = append(addresses, urlOf(nodes, rule.Host, rule.Path, rule.Tls == pb.TLSOff))
		hasTLS = hasTLS || rule.Tls != pb.TLSOff
		hasPlain = hasPlain || rule.Tls == pb.TLSOff
		isSelfSigned = isSelfSigned || (rule.Tls == pb.TLSAuto && state.ACMEDirectory() == "")
		if path := rule.CertificateVariable(); path != "" {
			key := store.JobKey{Namespace: spec.Namespace, Name: spec.Name}
			if v := state.Variable(store.VariableKey{Namespace: spec.Namespace, Path: path}); v == nil || !v.ReadableBy(key) {
				warnings = append(warnings, fmt.Sprintf(`tls is not "auto" or "off", so it names the variable %q, and the job can read no such variable yet`, path))
			}
		}
	}

	needsNetwork := slices.ContainsFunc(rules, func(rule pb.IngressRule) bool { return rule.Group.HasOwnPort(rule.Service.Port) })
	lacksNetwork := slices.ContainsFunc(state.IngressNodes(), func(n *store.Node) bool { return !n.Record.Info.HasPrivateNetwork() })
	if needsNetwork && lacksNetwork {
		warnings = append(warnings, "an ingress node lacks the private network, and so reaches only its own containers; give the service a published port")
	}
	switch {
	case len(nodes) == 0:
		warnings = append(warnings, "no node serves its routes yet; give one --ingress-http :80 --ingress-https :443")
	case hasTLS && !hasHTTPS:
		warnings = append(warnings, "no node has --ingress-https, so its routes are served without TLS")
	case hasPlain && !hasHTTP:
		warnings = append(warnings, `no node has --ingress-http, which a route with tls = "off" needs`)
	}
	if slices.ContainsFunc(state.IngressNodes(), func(n *store.Node) bool { return !n.Ready() }) {
		warnings = append(warnings, "an ingress node is out of touch, and cannot learn of new instances; keep clients away from it until it is back")
	}
	if isSelfSigned && (hasHTTPS || len(nodes) == 0) {
		warnings = append(warnings, "the cluster's own authority signs its certificates, which browsers do not trust; "+
			"for public ones, an admin can run `muster cluster set acme_directory=letsencrypt`")
	}
	return slices.Compact(slices.Sorted(slices.Values(addresses))), slices.Compact(warnings)
}
