package control

import (
	"context"
	"fmt"
	"net/mail"
	"net/url"
	"slices"

	"muster/internal/auth/caller"
	"muster/pb"
	"muster/store"
)

func (s *Server) ListIngress(ctx context.Context, req *pb.ListIngressRequest) (*pb.ListIngressResponse, error) {
	namespace, err := namespaceFor(ctx, req.Namespace)
	if err != nil {
		return nil, err
	}
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}
	nodes, err := read(ctx, s, func(state *store.State) ([]*pb.IngressNode, error) { return s.Ingress.Nodes(state), nil })
	if err != nil {
		return nil, err
	}
	if err := s.Ingress.AwaitTable(ctx); err != nil {
		return nil, Status(err)
	}

	key := func(r *pb.RouteStatus) string { return joinKey(r.Host, r.Path) }
	routes := slices.DeleteFunc(s.Ingress.Routes(namespace, nodes), func(r *pb.RouteStatus) bool { return key(r) < p.after })
	response := &pb.ListIngressResponse{Routes: fillPage(p, slices.Values(routes), key), NextPageToken: p.nextToken}
	if !caller.Of(ctx).IsConfined() {
		response.Nodes = nodes
	}
	return response, nil
}

func checkACMESettings(settings *pb.Settings) error {
	if directory := settings.GetAcmeDirectory(); directory != "" && pb.ACMEDirectories[directory] == "" {
		if u, err := url.Parse(directory); err != nil || u.Scheme != "https" || u.Host == "" || u.User != nil {
			return fmt.Errorf("acme_directory must be letsencrypt, letsencrypt-staging, or the https URL of an ACME directory, not %.100q", directory)
		}
	}
	if email := settings.GetAcmeEmail(); email != "" {
		if parsed, err := mail.ParseAddress(email); err != nil || parsed.Address != email {
			return fmt.Errorf("acme_email must be an address such as ops@example.com, not %.100q", email)
		}
	}
	return nil
}
