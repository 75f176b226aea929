package enroll

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/identity"
	"muster/cluster/internal/transport"
	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/internal/base/loop"
	"muster/pb"
)

const (
	// joinTimeout is how long a node keeps trying to join. It is long enough to outlast an election.
	joinTimeout = 6 * time.Second
	// callTimeout bounds one call to one member.
	callTimeout = joinTimeout / 2
)

// ErrNoCluster is how a node ends that must join, and has no token.
var ErrNoCluster = errors.New("this node is not part of a cluster yet")

// Options say how a node that belongs to no cluster gets one.
type Options struct {
	// Token is the text of a join token, or empty.
	Token string
	// MustJoin keeps a node that has no token from founding a cluster.
	MustJoin bool
	// Address is where other nodes reach this one.
	Address string
	// CertLifetime is that of a founder's first certificate.
	CertLifetime time.Duration
	Log          *slog.Logger
}

// Establish sees that a node belongs to a cluster. If it does not yet, it joins one or founds one.
func Establish(ctx context.Context, id *identity.Identity, options Options) error {
	switch {
	case id.Credentials() != nil:
		addMembersFromToken(id, options.Token)
		return nil
	case options.Token != "":
		return join(ctx, id, options.Token, options.Address)
	case options.MustJoin:
		return ErrNoCluster
	default:
		return found(id, options.CertLifetime, options.Log)
	}
}

// addMembersFromToken lets a fresh token lead a node back to its cluster after all the members have changed.
func addMembersFromToken(id *identity.Identity, text string) {
	t, err := token.Parse(text)
	if err == nil && bytes.Equal(t.CaHash, pki.Hash(id.Credentials().Ca)) {
		id.AddMembers(t.Addresses)
	}
}

func found(id *identity.Identity, lifetime time.Duration, log *slog.Logger) error {
	keys, err := pki.NewCluster()
	if err != nil {
		return err
	}
	credentials, err := pki.Issue(keys, id.Subject(), lifetime)
	if err != nil {
		return err
	}

	log.Info("founding a cluster; add nodes with `muster token create --role member`")
	return id.SetFounded(credentials)
}

// join trades a token for credentials. It tries the token's addresses in turn, until joinTimeout has passed.
func join(ctx context.Context, id *identity.Identity, text, ownAddress string) error {
	t, err := token.Parse(text)
	if err != nil {
		return fmt.Errorf("--join: %w", err)
	}
	// With the key on disk first, a join that is cut short can be repeated.
	if err := id.Save(); err != nil {
		return err
	}

	request := &pb.JoinRequest{
		TokenId:   t.Id,
		Secret:    t.Secret,
		Name:      id.Name(),
		PublicKey: id.Subject().PublicKey,
		Address:   ownAddress,
	}
	deadline := time.Now().Add(joinTimeout)
	for {
		var failures []string
		var otherCluster bool
		advice := "check that the cluster is up and can be reached from here, or make a new token"
		for _, address := range t.Addresses {
			response, err := callAnonymously(ctx, address, t.CaHash, pb.MembershipClient.Join, request)
			if err == nil {
				return id.SetJoined(response.Credentials, response.Members)
			}

			cause := transport.Describe(err)
			switch {
			case errors.Is(err, pki.ErrOtherCluster):
				cause = pki.ErrOtherCluster.Error()
				otherCluster = true
			case errors.Is(err, pki.ErrCertificateDates):
				advice = "this host's clock and that member's disagree on whether its certificate is valid, " +
					"so set the one that is wrong"
			case !isTemporary(err):
				return errors.New("cannot join: " + status.Convert(err).Message())
			}
			failures = append(failures, address+": "+cause)
		}

		giveUp := otherCluster || time.Now().After(deadline)
		if giveUp || !loop.Sleep(ctx, 100*time.Millisecond) {
			return fmt.Errorf("cannot join (%s); %s", strings.Join(failures, "; "), advice)
		}
	}
}

func isTemporary(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.DeadlineExceeded
}

// membershipMethod is a method expression of pb.MembershipClient.
type membershipMethod[Request, Response any] func(pb.MembershipClient, context.Context, Request, ...grpc.CallOption) (*Response, error)

// callAnonymously makes one call to a member, without showing a certificate.
func callAnonymously[Request, Response any](
	ctx context.Context, address string, caHash []byte, method membershipMethod[Request, Response], request Request,
) (*Response, error) {
	conn, err := transport.NewDialer(pki.PinnedTLS(caHash)).Dial(address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return method(pb.NewMembershipClient(conn), ctx, request)
}
