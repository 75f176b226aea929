package cluster

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/internal/base/loop"
	"muster/internal/server/control"
	"muster/pb"
	"muster/store"
)

// joinPatience is long enough to ride out an election.
const joinPatience = 6 * time.Second

// join trades the token for credentials.
func (n *node) join(ctx context.Context) error {
	t, err := token.Parse(n.Join)
	if err != nil {
		return fmt.Errorf("--join: %w", err)
	}
	// With the key on disk first, a join that is cut short can be repeated.
	if err := n.identity.update(func(r *pb.Identity) { r.Name = n.Name }); err != nil {
		return err
	}
	req := &pb.JoinRequest{TokenId: t.Id, Secret: t.Secret, Name: n.Name, PublicKey: n.identity.publicKey, Address: n.addresses.advertised}
	for deadline := time.Now().Add(joinPatience); ; {
		var causes []string
		advice := "check that the cluster is up and can be reached from here, or make a new token"
		for _, address := range t.Addresses {
			response, err := knock(ctx, address, t.CaHash, pb.MembershipClient.Join, req)
			cause := status.Convert(err).Message()
			switch code := status.Code(err); {
			case err == nil:
				return n.identity.update(func(r *pb.Identity) { r.Credentials, r.Members = response.Credentials, response.Members })
			case strings.Contains(cause, pki.ErrOtherCluster.Error()): // gRPC keeps only the text
				cause, deadline = pki.ErrOtherCluster.Error(), time.Time{}
			case pki.IsDateError(err):
				advice = "this host's clock and that member's disagree on whether its certificate is valid, so set the one that is wrong"
			case code != codes.Unavailable && code != codes.DeadlineExceeded:
				return errors.New("cannot join: " + cause)
			}
			causes = append(causes, address+": "+plainCause(cause))
		}
		if time.Now().After(deadline) || !loop.Sleep(ctx, 100*time.Millisecond) {
			return fmt.Errorf("cannot join (%s); %s", strings.Join(causes, "; "), advice)
		}
	}
}

// knock makes one call to a member with no certificate.
func knock[Request, Response any](ctx context.Context, address string, caHash []byte,
	call func(pb.MembershipClient, context.Context, Request, ...grpc.CallOption) (*Response, error), req Request,
) (*Response, error) {
	conn, err := dial(address, pki.PinnedTLS(caHash))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, joinPatience/2)
	defer cancel()
	return call(pb.NewMembershipClient(conn), ctx, req)
}

// plainCause cuts gRPC's wrapping from an error about a connection.
func plainCause(message string) string {
	if !strings.HasPrefix(message, "connection error") {
		return message
	}
	return strings.Trim(message[strings.LastIndex(message, ": ")+1:], ` "`)
}

// Join implements pb.MembershipServer.
func (m *membership) Join(_ context.Context, req *pb.JoinRequest) (*pb.JoinResponse, error) {
	var record *pb.TokenRecord
	m.store.View(func(s *store.State) { record = s.Token(req.TokenId) })
	if err := token.Check(record, req.Secret, time.Now()); err != nil {
		return nil, status.Error(codes.Unauthenticated, err.Error())
	} else if record.Role > pb.TokenRecord_worker {
		return nil, status.Errorf(codes.PermissionDenied, "this token is for commands, as %s; make one for nodes with `muster token create --role member`", record.Role)
	}
	if err := checkNodeName(req.Name); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	holder := pki.Holder{Name: req.Name, PublicKey: req.PublicKey, Worker: record.Role == pb.TokenRecord_worker}
	credentials, err := pki.Issue(m.seat.identity.credentials(), holder, m.seat.CertLifetime)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if err := enrol(m.store, holder, req.Address); err != nil {
		return nil, control.Status(err)
	}
	return &pb.JoinResponse{Credentials: credentials, Members: m.Addresses()}, nil
}

// enrol gives a node its record, unless it has one.
func enrol(st *store.Store, h pki.Holder, address string) error {
	id := pki.ID(h.PublicKey)
	var removed bool
	if st.View(func(state *store.State) { removed = state.Removed(id) != nil }); removed {
		return store.Refusal(errRemoved.Error())
	}
	return st.EditNodes(time.Now(), map[string]store.NodeEdit{h.Name: func(record *pb.NodeRecord) (string, error) {
		switch {
		case record.Id == id && h.Worker == (record.Role == pb.NodeRecord_worker):
			return "", nil
		case record.Id == "":
			record.Id, record.State, record.Role = id, pb.NodeRecord_disconnected, pb.NodeRecord_standby
			if record.Info = (&pb.NodeInfo{Address: address}); h.Worker {
				record.Role = pb.NodeRecord_worker
			}
			return "joined", nil
		}
		return "", store.Refusal(fmt.Sprintf("the cluster already has a node called %q, at %s; give this one another name with --name, "+
			"or if that one is gone for good, run `muster node remove %[1]s`", h.Name, record.Info.GetAddress()))
	}})
}
