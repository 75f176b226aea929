package control

import (
	"cmp"
	"context"
	"crypto/hkdf"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/internal/base/textfmt"
	"muster/internal/job/jobspec"
	"muster/pb"
	"muster/store"
)

// How long a token lasts, unless its maker says.
const (
	joinTokenLife    = 24 * time.Hour
	commandTokenLife = 90 * 24 * time.Hour
)

func (s *Server) CreateToken(ctx context.Context, req *pb.CreateTokenRequest) (*pb.CreateTokenResponse, error) {
	life := commandTokenLife
	switch {
	case req.Role < pb.TokenRecord_member || req.Role > pb.TokenRecord_admin || req.Ttl.AsDuration() < 0:
		return nil, status.Error(codes.InvalidArgument, "a token needs a role, and a ttl that is not negative")
	case req.Namespace != "" && req.Role != pb.TokenRecord_viewer && req.Role != pb.TokenRecord_operator:
		return nil, status.Error(codes.InvalidArgument, "only the token of a viewer or an operator can be kept to a namespace")
	case req.Role <= pb.TokenRecord_worker:
		life = joinTokenLife
	}
	for _, name := range []string{req.Name, req.Namespace} {
		if err := jobspec.CheckName(name); err != nil && name != "" {
			return nil, status.Error(codes.InvalidArgument, err.Error())
		}
	}
	if err := checkRequestID(req.RequestId); err != nil {
		return nil, err
	}
	return s.issueToken(ctx, req, cmp.Or(req.Ttl.AsDuration(), life))
}

// issueToken makes the token for a valid request, or finds the one that the request has already made.
func (s *Server) issueToken(ctx context.Context, req *pb.CreateTokenRequest, life time.Duration) (*pb.CreateTokenResponse, error) {
	t, act := token.New(pki.Hash(s.Credentials.Ca), s.Members.Addresses()), actOf(ctx)
	if err := s.deriveSecret(t, req.RequestId); err != nil {
		return nil, err
	}
	// An id that is used again must not yield another caller's token, or one with other rights.
	request := store.NewRequestID(req.RequestId, "create token", act.By, req.Role.String(), req.Name, req.Namespace, life.String())
	id, record, err := s.Store.CreateToken(ctx, request, t.Id, &pb.TokenRecord{
		Role: req.Role, Name: req.Name, Namespace: req.Namespace, Hash: token.Hash(t.Secret),
		Created: pb.Time(act.Time), By: act.By, Expires: pb.Time(act.Time.Add(life)),
	})
	if err != nil {
		return nil, Status(err)
	}
	if id != t.Id {
		t.Id = id
		if err := s.deriveSecret(t, req.RequestId); err != nil {
			return nil, err
		}
	}
	text, err := token.Format(t)
	if err != nil {
		return nil, err
	}
	return &pb.CreateTokenResponse{Token: text, Id: t.Id, Addresses: t.Addresses, Expires: record.Expires}, nil
}

// deriveSecret replaces a token's random secret with one that any leader can
// work out again for a retry, though only its hash is stored. That takes the
// members' key and the request's id, and the store holds neither. The token's
// own id is random, so no request can bring a revoked secret back.
func (s *Server) deriveSecret(t *pb.Token, requestID string) (err error) {
	if requestID != "" {
		t.Secret, err = hkdf.Key(sha256.New, s.Credentials.SecretKey, []byte(t.Id), "muster token secret "+requestID, len(t.Secret))
	}
	return err
}

func tokenView(id string, r *pb.TokenRecord) *pb.TokenInfo {
	return &pb.TokenInfo{Id: id, Name: r.Name, Role: r.Role, Namespace: r.Namespace, Created: r.Created, By: r.By, Expires: r.Expires}
}

func (s *Server) ListTokens(ctx context.Context, req *pb.ListTokensRequest) (*pb.ListTokensResponse, error) {
	return read(ctx, s, func(state *store.State) (*pb.ListTokensResponse, error) {
		var list []*pb.TokenInfo
		for id, r := range state.Tokens() {
			list = append(list, tokenView(id, r))
		}
		list, next, err := page(req, list, func(t *pb.TokenInfo) string { return fmt.Sprintf("%016x%s", t.Created.AsTime().UnixMilli(), t.Id) })
		return &pb.ListTokensResponse{Tokens: list, NextPageToken: next}, err
	})
}

func (s *Server) RevokeToken(ctx context.Context, req *pb.RevokeTokenRequest) (*pb.TokenInfo, error) {
	if err := checkRequestID(req.RequestId); err != nil {
		return nil, err
	}
	given := req.Token
	if whole, err := token.Parse(given); err == nil {
		given = whole.Id
	}
	request := store.NewRequestID(req.RequestId, "revoke token", given)
	info, err := s.Store.RevokeToken(ctx, actOf(ctx), request, func(state *store.State) (*pb.TokenInfo, error) {
		return findToken(state, given)
	})
	return info, Status(err)
}

// findToken takes a name that only one token has, or else a unique start of an id.
func findToken(state *store.State, given string) (*pb.TokenInfo, error) {
	var names, byName, byID []string
	for id, record := range state.Tokens() {
		names = append(names, record.Name)
		if record.Name == given {
			byName = append(byName, id)
		} else if strings.HasPrefix(id, given) {
			byID = append(byID, id)
		}
	}
	found := byName
	if len(found) == 0 {
		found = byID
	}
	switch {
	case len(found) == 0 || given == "":
		return nil, status.Errorf(codes.NotFound, "there is no token %.24q%s", given, textfmt.Suggest(given, names, "; `muster token list` lists them"))
	case len(found) > 1:
		return nil, status.Errorf(codes.InvalidArgument, "%q could be %d tokens; give the id of one, from `muster token list`", given, len(found))
	}
	return tokenView(found[0], state.Token(found[0])), nil
}
