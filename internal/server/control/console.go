package control

import (
	"cmp"
	"context"
	"crypto/rand"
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
	signInLife = 10 * time.Minute
	// maxSignIns bounds the codes that one user has out. A newer one takes the place of the oldest.
	maxSignIns = 20
)

// Console serves the Console service for one term of leadership.
type Console struct {
	pb.UnimplementedConsoleServer
	server *Server

	mu      sync.Mutex        // guards signIns
	signIns map[string]signIn // by code. They are never stored, so a new leader knows none.
}

// NewConsole returns the Console service that goes with s.
func NewConsole(s *Server) *Console { return &Console{server: s, signIns: map[string]signIn{}} }

type signIn struct {
	who caller.Caller
	// token is the maker's own, so that revoking it also ends the session. A member's user has none.
	token   string
	expires time.Time
}

// tokenOf returns the token that the call has been vetted by, if any.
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
		c.server.Store.View(func(state *store.State) { info.Role = state.Token(t.GetId()).GetRole() })
	}
	return info, nil
}

func (c *Console) CreateSignIn(ctx context.Context, _ *pb.CreateSignInRequest) (*pb.SignIn, error) {
	now := time.Now()
	grant := signIn{caller.Of(ctx), tokenOf(ctx), now.Add(signInLife)}
	return read(ctx, c.server, func(state *store.State) (*pb.SignIn, error) {
		var home string
		if grant.token == "" {
			home = cmp.Or(grant.who.Node, state.Leader.GetNode())
		}
		return &pb.SignIn{Code: c.issue(grant, now), Expires: pb.Time(grant.expires), Url: nearestConsole(state, home)}, nil
	})
}

// nearestConsole prefers the caller's own node, and then one that serves beyond loopback.
// It never picks a worker for others, as whoever serves the page learns the code.
func nearestConsole(state *store.State, home string) (best string) {
	var most int
	for _, n := range state.Nodes() {
		u, err := url.Parse(n.Record.GetInfo().GetHttpUrl())
		if err != nil || u.Host == "" || !n.Online || n.Record.Role == pb.NodeRecord_worker && n.Name != home {
			continue
		} else if n.Name == home {
			return u.String()
		}
		merit := 1
		if u.Hostname() != "localhost" && !net.ParseIP(u.Hostname()).IsLoopback() {
			merit++
		}
		if merit > most {
			best, most = u.String(), merit
		}
	}
	return best
}

func (c *Console) issue(grant signIn, now time.Time) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.signIns, func(_ string, s signIn) bool { return now.After(s.expires) })
	oldest, held := "", 0
	for code, s := range c.signIns {
		if s.who.User != grant.who.User {
			continue
		}
		if held++; oldest == "" || s.expires.Before(c.signIns[oldest].expires) {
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
	grant := c.signIns[req.Code]
	delete(c.signIns, req.Code)
	c.mu.Unlock()
	if time.Now().After(grant.expires) {
		return nil, status.Errorf(codes.NotFound, "this link has been used, or is over %s old; `muster ui` makes another", textfmt.Duration(signInLife))
	} else if grant.token != "" {
		return &pb.RedeemSignInResponse{Token: grant.token}, nil
	}
	name := strings.TrimSpace(textfmt.Clip("console-"+textfmt.Printable(grant.who.User, ""), 100))
	created, err := c.server.CreateToken(caller.With(ctx, grant.who), &pb.CreateTokenRequest{
		Role: pb.TokenRecord_admin, Name: name, Ttl: durationpb.New(token.SessionLife),
	})
	return &pb.RedeemSignInResponse{Token: created.GetToken()}, err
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
