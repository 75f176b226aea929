package web

import (
	"slices"
	"strings"

	"muster/pb"
)

// ingressView is the routes that match a filter, a page at a time.
type ingressView struct {
	list[*pb.RouteStatus]
	Nodes []*pb.IngressNode
}

func ingressPage(r *request) (page, error) {
	all, err := r.control.ListIngress(r.ctx, &pb.ListIngressRequest{})
	query := r.listQuery()
	routes := slices.DeleteFunc(all.GetRoutes(), func(route *pb.RouteStatus) bool {
		text := strings.ToLower(strings.Join([]string{route.Url, route.Namespace, route.Job, route.Service}, " "))
		return slices.ContainsFunc(strings.Fields(strings.ToLower(query.Text)), func(word string) bool { return !strings.Contains(text, word) })
	})
	from := min(int(query.Offset), len(routes))
	shown := routes[from:min(from+int(query.Limit), len(routes))]
	view := ingressView{list: newList(r, query, shown, uint32(len(routes))), Nodes: all.GetNodes()}
	return page{Title: "Ingress", Section: "/ingress", template: "ingress", data: view}, err
}

func routeBadge(route *pb.RouteStatus) badge {
	if route.Instances == 0 {
		return toneIdle.badge("no instance")
	}
	return serviceBadge(&pb.ServiceSummary{Instances: route.Instances, Healthy: route.Healthy})
}

func certificateBadge(c *pb.CertificateStatus) badge {
	switch {
	case c == nil:
		return toneIdle.badge("no TLS")
	case c.Trouble != "":
		return toneWarning.badge(c.Summary())
	case c.Pending:
		return toneBusy.badge(c.Summary())
	case c.Source == pb.CertificateStatus_cluster:
		return toneIdle.badge(c.Summary())
	}
	return toneGood.badge(c.Summary())
}
