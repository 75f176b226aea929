package enroll

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/identity"
	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/internal/server/control"
	"muster/pb"
	"muster/store"
)

// Issuer is the leader's service that signs nodes' certificates. It has the methods Join and Renew of pb.MembershipServer.
type Issuer struct {
	Store *store.Store
	// Keys returns a member's credentials, which hold the cluster's keys.
	Keys func() *pb.Credentials
	// Lifetime is that of the certificates that it signs.
	Lifetime time.Duration
	// MemberAddresses returns where the members take calls.
	MemberAddresses func() []string

	lastRenewal atomic.Int64 // in Unix nanoseconds
}

// LastRenewal returns when a worker was last given a new certificate.
func (i *Issuer) LastRenewal() time.Time { return time.Unix(0, i.lastRenewal.Load()) }

// Join gives a node with a join token its record and its credentials.
func (i *Issuer) Join(_ context.Context, req *pb.JoinRequest) (*pb.JoinResponse, error) {
	var record *pb.TokenRecord
	i.Store.View(func(state *store.State) { record = state.Token(req.TokenId) })
	if err := token.Check(record, req.Secret, time.Now()); err != nil {
		return nil, status.Error(codes.Unauthenticated, err.Error())
	}
	if record.Role > pb.TokenRecord_worker {
		return nil, status.Errorf(codes.PermissionDenied,
			"this token is for commands, as %s; make one for nodes with `muster token create --role member`", record.Role)
	}
	if err := identity.CheckName(req.Name); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}

	if req.ClusterId != "" && req.ClusterId != pki.ClusterID(i.Keys()) {
		return nil, status.Error(codes.PermissionDenied, "the token is of another cluster than this node is")
	}

	subject := pki.Subject{Name: req.Name, PublicKey: req.PublicKey, Worker: record.Role == pb.TokenRecord_worker}
	credentials, err := pki.Issue(i.Keys(), subject, i.Lifetime)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if err := Register(i.Store, subject, req.Address, "token:"+cmp.Or(record.Name, req.TokenId)); err != nil {
		return nil, control.Status(err)
	}
	return &pb.JoinResponse{Credentials: credentials, Members: i.MemberAddresses()}, nil
}

// Renew signs a worker's certificate for a node of the cluster. It gives out no keys, so replaying a request gains nothing.
func (i *Issuer) Renew(_ context.Context, req *pb.RenewRequest) (*pb.Credentials, error) {
	subject, err := pki.ParseRequest(req.CertificateRequest)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "the certificate request: %v", err)
	}

	nodeID := pki.ID(subject.PublicKey)
	var removed, known bool
	i.Store.View(func(state *store.State) {
		removed = state.NodeRemoval(nodeID) != nil
		node := state.Node(subject.Name)
		known = node != nil && node.Record.Id == nodeID
	})
	if removed {
		return nil, authz.RemovedStatus()
	}
	if !known {
		return nil, status.Errorf(codes.PermissionDenied,
			"the cluster has no node %q with this key; move its data directory away and join again", subject.Name)
	}

	subject.Worker = true
	i.lastRenewal.Store(time.Now().UnixNano())
	return pki.Issue(i.Keys(), subject, i.Lifetime)
}

// Register gives a node its record in the store, unless it has one. It refuses a
// node that has been removed, and a name that another node has. by names the token that it joins with, if any.
func Register(st *store.Store, node pki.Subject, address, by string) error {
	nodeID := pki.ID(node.PublicKey)
	var removed bool
	st.View(func(state *store.State) { removed = state.NodeRemoval(nodeID) != nil })
	if removed {
		return store.Refusal(authz.ErrRemoved.Error())
	}

	register := func(record *pb.NodeRecord) (event string, err error) {
		sameRole := node.Worker == (record.Role == pb.NodeRecord_worker)
		if record.Id == nodeID && sameRole {
			return "", nil
		}
		if record.Id != "" {
			return "", store.Refusal(fmt.Sprintf(
				"the cluster already has a node called %q, at %s; give this one another name with --name, "+
					"or if that one is gone for good, run `muster node remove %[1]s`", node.Name, record.Info.GetAddress()))
		}

		record.Id = nodeID
		record.State = pb.NodeRecord_disconnected
		record.Info = &pb.NodeInfo{Address: address}
		record.Role = pb.NodeRecord_standby
		if node.Worker {
			record.Role = pb.NodeRecord_worker
			return "joined as a worker", nil
		}
		return "joined as a member", nil
	}
	return st.JoinNode(store.Attribution{Time: time.Now(), By: by}, node.Name, register)
}
