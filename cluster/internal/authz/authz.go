// Package authz decides who may make which call.
//
// Each method has a Rule, in rules.go. A call is checked against it twice. The
// node that receives it runs Precheck, which needs none of the cluster's state.
// The leader then runs Authorize, because only its state is sure to be current.
// For the few calls that a node serves without the leader, LocalState checks what it can.
package authz

import (
	"bytes"
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/pb"
	"muster/store"
)

// ErrJoinedSinceBackup says that a node has a certificate of the cluster and no record
// in a state that has been restored. The leader gives it a record, and serves the call.
var ErrJoinedSinceBackup = errors.New("the node is not in the state that was restored")

// Credentials are what a caller has shown.
type Credentials struct {
	// Node is from the caller's certificate. For a call on the socket only Worker
	// is set, and says whether the socket is a worker's.
	Node pki.Subject
	// OnSocket says that the call came by the node's Unix socket.
	OnSocket bool
	// User is who the caller says that it is. Nothing proves it.
	User string
	// Token is nil if the caller showed none. If it showed one, that alone decides what it may do as a user.
	Token *string
}

// HasCertificate reports whether the caller showed a certificate of the cluster.
func (c Credentials) HasCertificate() bool { return c.Node.Name != "" }

func (c Credentials) isHost() bool {
	fromNode := c.OnSocket || c.HasCertificate()
	return fromNode && !c.Node.Worker && c.Token == nil
}

func (c Credentials) belongTo(audience Audience) bool {
	switch audience {
	case Everyone:
		return true
	case Nodes:
		return c.HasCertificate()
	case Members:
		return c.HasCertificate() && !c.Node.Worker
	case Hosts:
		return c.isHost()
	case Users:
		return c.isHost() || c.Token != nil
	default:
		return false
	}
}

// Call is a call that has passed Precheck.
type Call struct {
	Method      string
	Rule        Rule
	Credentials Credentials
	// Caller is who makes the call, as far as that is known without the state.
	Caller caller.Caller
}

// Precheck refuses what can be refused without the cluster's state. A node must do
// this before it forwards a call, because the call then arrives with that node's certificate.
func Precheck(method string, credentials Credentials) (Call, error) {
	rule := RuleFor(method)
	if !credentials.belongTo(rule.Audience) {
		return Call{}, refusal(method, rule.Audience, credentials)
	}

	who := caller.Caller{User: cmp.Or(credentials.User, credentials.Node.Name)}
	if credentials.HasCertificate() {
		who.Node = credentials.Node.Name
		who.NodeID = pki.ID(credentials.Node.PublicKey)
	}
	return Call{Method: method, Rule: rule, Credentials: credentials, Caller: who}, nil
}

// refusal tells a caller that is not in a method's audience what to do about it.
func refusal(method string, audience Audience, credentials Credentials) error {
	switch {
	case audience == Nobody && credentials.isHost() && strings.HasPrefix(method, "/etcdserverpb."):
		return status.Error(codes.PermissionDenied, "this endpoint is read-only; change things with muster's own commands")
	case audience == Nobody && strings.HasPrefix(method, "/muster."):
		return status.Errorf(codes.Unimplemented, "this node does not know %s; it may be an older muster", method)
	case audience == Users && credentials.Node.Worker:
		return status.Error(codes.PermissionDenied, "a worker has no say in the cluster; run this on a member, or set MUSTER_TOKEN")
	case audience == Users:
		return status.Error(codes.Unauthenticated, "this call needs a token; make one with `muster token create`")
	case credentials.Node.Worker:
		return status.Error(codes.PermissionDenied, "a worker cannot make this call; it is for members")
	default:
		return unauthenticated(reasonNoCertificate, "this call needs a certificate of the cluster")
	}
}

// Authorize checks the caller's certificate and token against the state, and returns who the caller is.
func (c Call) Authorize(state *store.State, now time.Time) (caller.Caller, error) {
	if c.Credentials.HasCertificate() {
		if err := c.checkCertificate(state); err != nil {
			return c.Caller, err
		}
	}
	if c.Rule.Audience == Users && c.Credentials.Token != nil {
		return checkToken(state, *c.Credentials.Token, c.Rule, now)
	}
	return c.Caller, nil
}

// checkCertificate checks that the certificate is that of one of the cluster's present nodes.
func (c Call) checkCertificate(state *store.State) error {
	node := state.Node(c.Caller.Node)
	switch {
	case node != nil && node.Record.Id == c.Caller.NodeID && (c.Credentials.Node.Worker || node.Record.Role != pb.NodeRecord_worker):
		return nil
	case state.NodeRemoval(c.Caller.NodeID) != nil:
		return RemovedStatus()
	case node == nil && state.Cluster.RestoredAt != nil && c.Credentials.Token == nil:
		// A member that has been removed can sign any certificate, and the port accepts those until a moment after the rotation.
		keys := state.Rotation.Keys
		isPresent := func(hash []byte) bool { return bytes.Equal(hash, keys.CaHash) }
		if state.Rotation.Active() || (keys != nil && !slices.ContainsFunc(c.Credentials.Node.Authorities, isPresent)) {
			return status.Error(codes.Unavailable, "the cluster takes back no node that it does not know while its keys are replaced")
		}
		return ErrJoinedSinceBackup
	default:
		return status.Errorf(codes.PermissionDenied,
			"the cluster has no node %q with this certificate; move its data directory away and join again", c.Caller.Node)
	}
}

// checkToken checks that a token is valid and satisfies a rule, and returns the caller that it stands for.
func checkToken(state *store.State, text string, rule Rule, now time.Time) (caller.Caller, error) {
	parsed, err := token.Parse(text)
	if err != nil {
		return caller.Caller{}, status.Error(codes.Unauthenticated, err.Error())
	}
	record := state.Token(parsed.Id)
	if err := token.Check(record, parsed.Secret, now); err != nil {
		return caller.Caller{}, status.Error(codes.Unauthenticated, err.Error())
	}

	switch {
	case record.Role <= pb.TokenRecord_worker:
		return caller.Caller{}, status.Error(codes.PermissionDenied,
			"this token is for nodes to join with; make one for commands with `muster token create --role operator`")
	case record.Role < rule.Role:
		return caller.Caller{}, status.Errorf(codes.PermissionDenied,
			"this needs a token with the role %s, and this one has %s", rule.Role, record.Role)
	case record.Namespace != "" && !rule.Namespaced:
		return caller.Caller{}, status.Errorf(codes.PermissionDenied,
			"this is about the whole cluster, and the token reaches only the namespace %s", record.Namespace)
	}
	return caller.Caller{
		User:      "token:" + cmp.Or(record.Name, parsed.Id),
		Namespace: record.Namespace,
		Viewer:    record.Role == pb.TokenRecord_viewer,
	}, nil
}
