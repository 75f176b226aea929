package pb

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
)

// IngressFeature is that of a node that knows the ingress.
const IngressFeature = "ingress"

// These attributes are the HOST:PORT at which a node's ingress listens, if it does.
const (
	IngressHTTPAttribute  = "ingress.http"
	IngressHTTPSAttribute = "ingress.https"
)

// HasIngress reports whether the node serves routes.
func (n *NodeInfo) HasIngress() bool {
	return n.GetAttributes()[IngressHTTPAttribute] != "" || n.GetAttributes()[IngressHTTPSAttribute] != ""
}

// Ingress.tls is one of these, or the path of a variable.
const (
	TLSAuto = "auto"
	TLSOff  = "off"
)

// CertificateVariable returns the path of the variable that has the block's certificate, or "".
func (i *Ingress) CertificateVariable() string {
	if i.Tls == TLSAuto || i.Tls == TLSOff {
		return ""
	}
	return i.Tls
}

// HasIngress reports whether one of the group's services has an ingress block.
func (g *Group) HasIngress() bool {
	return slices.ContainsFunc(g.GetServices(), func(s *Service) bool { return len(s.Ingress) > 0 })
}

// IngressRule is one host of an ingress block, with what the block is in.
type IngressRule struct {
	*Ingress
	Host    string
	Spec    *JobSpec
	Group   *Group
	Service *Service
}

// IngressRules returns all of the job's.
func (s *JobSpec) IngressRules() []IngressRule {
	var rules []IngressRule
	for _, g := range s.GetGroups() {
		for _, service := range g.Services {
			for _, block := range service.Ingress {
				for _, host := range block.Hosts {
					rules = append(rules, IngressRule{Ingress: block, Host: host, Spec: s, Group: g, Service: service})
				}
			}
		}
	}
	return rules
}

// DrainTimeout returns how long a stop waits for the ingress's requests to the service, or 0 if it has no ingress block.
func (s *Service) DrainTimeout() time.Duration {
	var longest time.Duration
	for _, block := range s.Ingress {
		longest = max(longest, block.DrainTimeout.AsDuration())
	}
	return longest
}

// InstanceID returns the id of an alloc's instance of the service at an index in its group.
func InstanceID(alloc string, service uint32) string { return fmt.Sprintf("%s-%d", alloc, service) }

// WildcardOf returns the wildcard that covers a host, which stands for one label. That of a wildcard is itself.
func WildcardOf(host string) string {
	_, parent, _ := strings.Cut(host, ".")
	return "*." + parent
}

// IsWildcard reports whether a host of an ingress block stands for many.
func IsWildcard(host string) bool { return strings.HasPrefix(host, "*.") }

// MaxDrainTimeout is the longest that a stop may wait for the ingress's requests.
const MaxDrainTimeout = time.Hour

// LatencyBounds are the upper bounds of the buckets of Traffic.latencies. One more bucket has the rest.
var LatencyBounds = [...]time.Duration{
	500 * time.Microsecond, time.Millisecond, 2500 * time.Microsecond, 5 * time.Millisecond, 10 * time.Millisecond,
	25 * time.Millisecond, 50 * time.Millisecond, 100 * time.Millisecond, 250 * time.Millisecond, 500 * time.Millisecond,
	time.Second, 2500 * time.Millisecond, 5 * time.Second, 10 * time.Second, 30 * time.Second,
}

// ACMEDirectories holds the short names that the setting acme_directory takes.
var ACMEDirectories = map[string]string{
	"letsencrypt":         "https://acme-v02.api.letsencrypt.org/directory",
	"letsencrypt-staging": "https://acme-staging-v02.api.letsencrypt.org/directory",
}

// Summary says in a few words which certificate a site has. c may be nil.
func (c *CertificateStatus) Summary() string {
	if c == nil {
		return ""
	}
	text := map[CertificateStatus_Source]string{
		CertificateStatus_cluster:  "the cluster's own",
		CertificateStatus_acme:     "from " + c.Issuer,
		CertificateStatus_variable: "from a variable",
	}[c.Source]
	if c.Source != CertificateStatus_cluster {
		text += ", until " + c.Expires.AsTime().Format(time.DateOnly)
	}
	if c.Pending {
		text += "; another is on order"
	}
	return text
}

// FormatRate returns the requests in a second, for people.
func (r *RouteStatus) FormatRate() string {
	if r.RequestsPerSecond < 10 {
		return fmt.Sprintf("%.2f", r.RequestsPerSecond)
	}
	return fmt.Sprintf("%.0f", r.RequestsPerSecond)
}

// FormatErrors returns their share of a route's requests, of which there must be some.
func (r *RouteStatus) FormatErrors() string {
	return fmt.Sprintf("%.1f%%", 100*r.ErrorsPerSecond/r.RequestsPerSecond)
}

// FormatLatency returns one to about two digits.
func FormatLatency(d *durationpb.Duration) string {
	unit := 100 * time.Microsecond
	for d.AsDuration() > 100*unit {
		unit *= 10
	}
	return d.AsDuration().Round(unit).String()
}
