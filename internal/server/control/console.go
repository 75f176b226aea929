package control

import (
	"cmp"
	"context"
	"crypto/rand"
	"iter"
	"maps"
	"net"
	"net/url"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/auth/caller"
	"muster/internal/auth/token"
	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

const (
	// signInTTL is how long a code can be redeemed.
	signInTTL = 10 * time.Minute
	// signInMemory is how long after that its holder is told what became of it.
	signInMemory = 24 * time.Hour
	// maxSignIns bounds the codes that one user has out. A newer one takes the place of the oldest.
	maxSignIns = 20
)

// Console serves the Console service for one leadership.
type Console struct {
	pb.UnimplementedConsoleServer
	server *Server

	mu      sync.Mutex        // guards signIns
	signIns map[string]signIn // by code. They are never stored, so a new leader knows none.
}

// NewConsole returns the Console service that goes with s.
func NewConsole(s *Server) *Console { return &Console{server: s, signIns: map[string]signIn{}} }

// signIn is what a code grants.
type signIn struct {
	who caller.Caller
	// token is the maker's own, so that revoking it also ends the session. A member's user has none.
	token   string
	expires time.Time
	spent   bool
}

// tokenOf returns the token that the call has been authenticated by, if any.
func tokenOf(ctx context.Context) string {
	if values := metadata.ValueFromIncomingContext(ctx, caller.TokenHeader); len(values) > 0 {
		return strings.TrimPrefix(values[0], "Bearer ")
	}
	return ""
}

func (c *Console) GetCaller(ctx context.Context, _ *pb.GetCallerRequest) (*pb.CallerInfo, error) {
	who := caller.Of(ctx)
	info := &pb.CallerInfo{User: who.User, Role: pb.TokenRecord_admin, Namespace: who.Namespace}
	if text := tokenOf(ctx); text != "" {
		t, _ := token.Parse(text)
		c.server.Store.View(func(state *store.State) {
			record := state.Token(t.GetId())
			info.Role = record.GetRole()
			info.Expires = record.GetExpires()
		})
	}
	return info, nil
}

func (c *Console) CreateSignIn(ctx context.Context, _ *pb.CreateSignInRequest) (*pb.SignIn, error) {
	now := time.Now()
	grant := signIn{who: caller.Of(ctx), token: tokenOf(ctx), expires: now.Add(signInTTL)}
	var ownNode string // which a caller with a token does not have
	nodes, err := read(ctx, c.server, func(state *store.State) (iter.Seq[*store.Node], error) {
		if grant.token == "" {
			ownNode = cmp.Or(grant.who.Node, state.Leader.GetNode())
		}
		return copyOf(state.Nodes()), nil
	})
	if err != nil {
		return nil, err
	}
	return &pb.SignIn{Code: c.issueCode(grant, now), Expires: pb.Time(grant.expires), Url: c.nearestConsole(nodes, ownNode)}, nil
}

// nearestConsole returns the URL of the console that a caller is most likely to reach, or "".
func (c *Console) nearestConsole(nodes iter.Seq[*store.Node], ownNode string) string {
	var best string
	var bestScore int
	scanAll(c.server, nodes, func(_ *store.State, n *store.Node) {
		if address, score := scoreConsole(n, ownNode); score > bestScore {
			best = address
			bestScore = score
		}
	})
	return best
}

// scoreConsole prefers the caller's own node, and then one that serves beyond loopback. A
// score of zero rules a node out. That includes a worker other than the caller's own, as
// whoever serves the page learns the code.
func scoreConsole(n *store.Node, ownNode string) (address string, score int) {
	trusted := n.Name == ownNode || n.Record.Role != pb.NodeRecord_worker
	if !trusted || !n.Online {
		return "", 0
	}
	u, err := url.Parse(n.Record.GetInfo().GetHttpUrl())
	if err != nil || u.Host == "" {
		return "", 0
	}

	switch {
	case n.Name == ownNode:
		return u.String(), 3
	case u.Hostname() != "localhost" && !net.ParseIP(u.Hostname()).IsLoopback():
		return u.String(), 2
	default:
		return u.String(), 1
	}
}

// issueCode returns a new code for a grant, and drops those that are long past or are too many.
func (c *Console) issueCode(grant signIn, now time.Time) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.signIns, func(_ string, s signIn) bool { return now.After(s.expires.Add(signInMemory)) })

	var oldest string
	var held int
	for code, s := range c.signIns {
		if s.who.User != grant.who.User {
			continue
		}
		held++
		if oldest == "" || s.expires.Before(c.signIns[oldest].expires) {
			oldest = code
		}
	}
	if held >= maxSignIns {
		delete(c.signIns, oldest)
	}

	code := rand.Text()
	c.signIns[code] = grant
	return code
}

func (c *Console) RedeemSignIn(ctx context.Context, req *pb.RedeemSignInRequest) (*pb.RedeemSignInResponse, error) {
	c.mu.Lock()
	grant, known := c.signIns[req.Code]
	expired := time.Now().After(grant.expires)
	if known && !expired {
		c.signIns[req.Code] = signIn{who: grant.who, expires: grant.expires, spent: true}
	}
	c.mu.Unlock()

	const cure = "; `muster ui` makes another"
	switch {
	case !known:
		return nil, status.Error(codes.NotFound, "this link is cut short, is old, or is from before the leader changed"+cure)
	case grant.spent:
		return nil, status.Error(codes.NotFound, "this link is spent: it works once, and has been used"+cure)
	case expired:
		return nil, status.Errorf(codes.NotFound, "this link has expired, as each does after %s"+cure, textfmt.Duration(signInTTL))
	}
	if grant.token != "" {
		return &pb.RedeemSignInResponse{Token: grant.token}, nil
	}

	name := strings.TrimSpace(textfmt.Truncate("console-"+textfmt.EscapeControls(grant.who.User, ""), 100))
	created, err := c.server.CreateToken(caller.With(ctx, grant.who), &pb.CreateTokenRequest{
		Role: pb.TokenRecord_admin, Name: name, Ttl: durationpb.New(token.SessionLife),
	})
	return &pb.RedeemSignInResponse{Token: created.GetToken(), MadeForSession: true}, err
}

func (c *Console) AwaitChange(ctx context.Context, seen *pb.ChangeMark) (*pb.ChangeMark, error) {
	for {
		var now pb.ChangeMark
		changed := c.server.Store.View(func(state *store.State) { now.Mark = state.Edits + 1 })
		if now.Mark != seen.Mark {
			return &now, nil
		}
		if err := c.server.awaitChange(ctx, changed); err != nil {
			return nil, err
		}
	}
}
