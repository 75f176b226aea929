package enroll

import (
	"context"
	"crypto/tls"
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
		returnByToken(ctx, id, options)
		return nil
	case options.Token != "":
		return join(ctx, id, options.Token, options.Address)
	case options.MustJoin:
		return ErrNoCluster
	default:
		return found(id, options.CertLifetime, options.Log)
	}
}

// returnByToken lets a fresh token lead a node back to its cluster: after all the members have
// changed, or after a restore has left the cluster with other keys than the node has.
func returnByToken(ctx context.Context, id *identity.Identity, options Options) {
	t, err := token.Parse(options.Token)
	if err != nil {
		return
	}
	own := id.Credentials()
	if pki.HasAuthority(own, t.CaHash) {
		id.AddMembers(t.Addresses)
		return
	}

	// A token that is older than the node's keys trusts an authority which someone else may hold.
	restoredSince := own.RotatedAt != nil && int64(t.Epoch) >= own.RotatedAt.Seconds
	if t.KeyGeneration <= own.Generation && !restoredSince {
		return
	}
	if restoredSince {
		err = id.KeepBesideState() // The restored cluster never had the key of what this node holds.
	}
	if err == nil {
		err = join(ctx, id, options.Token, options.Address)
	}
	if err != nil {
		options.Log.Warn("the token in --join has not given this node the cluster's keys; going on with those that it has", "error", err)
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

	log.Info("founding a cluster; add nodes with `muster token create`")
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
	if id.Credentials() != nil {
		request.ClusterId = id.ClusterID()
	}
	send := func(ctx context.Context, conn *grpc.ClientConn) (*pb.JoinResponse, error) {
		return pb.NewMembershipClient(conn).Join(ctx, request)
	}

	deadline := time.Now().Add(joinTimeout)
	for {
		var failures []string
		var otherCluster bool
		advice := "check that the cluster is up and can be reached from here, or make a new token"
		for _, address := range t.Addresses {
			response, err := call(ctx, address, pki.PinnedTLS(t.CaHash), send)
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

// call makes one call to a member, on a connection of its own.
func call[Response any](
	ctx context.Context, address string, config *tls.Config, send func(context.Context, *grpc.ClientConn) (*Response, error),
) (*Response, error) {
	conn, err := transport.NewDialer(config).Dial(address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return send(ctx, conn)
}
