package control

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hkdf"
	"crypto/sha256"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/internal/base/textfmt"
	"muster/internal/job"
	"muster/pb"
	"muster/store"
)

// How long a token lasts, unless its maker says.
const (
	joinTokenTTL    = 24 * time.Hour
	commandTokenTTL = 90 * 24 * time.Hour
)

func (s *Server) CreateToken(ctx context.Context, req *pb.CreateTokenRequest) (*pb.CreateTokenResponse, error) {
	if err := checkTokenRequest(req); err != nil {
		return nil, err
	}
	defaultTTL := commandTokenTTL
	if req.Role <= pb.TokenRecord_worker {
		defaultTTL = joinTokenTTL
	}
	return s.issueToken(ctx, req, cmp.Or(req.Ttl.AsDuration(), defaultTTL))
}

func checkTokenRequest(req *pb.CreateTokenRequest) error {
	if req.Role < pb.TokenRecord_member || req.Role > pb.TokenRecord_admin || req.Ttl.AsDuration() < 0 {
		return status.Error(codes.InvalidArgument, "a token needs a role, and a ttl that is not negative")
	}
	if req.Namespace != "" && req.Role != pb.TokenRecord_viewer && req.Role != pb.TokenRecord_operator {
		return status.Error(codes.InvalidArgument, "only the token of a viewer or an operator can be kept to a namespace")
	}
	for _, name := range []string{req.Name, req.Namespace} {
		if err := job.CheckName(name); err != nil && name != "" {
			return status.Error(codes.InvalidArgument, err.Error())
		}
	}
	return checkRequestID(req.RequestId)
}

// issueToken makes the token for a valid request, or finds the one that the request has already made.
func (s *Server) issueToken(ctx context.Context, req *pb.CreateTokenRequest, ttl time.Duration) (*pb.CreateTokenResponse, error) {
	keys := s.Credentials()
	t := token.New(pki.Hash(keys.Ca), s.Members.Addresses())
	t.KeyGeneration = keys.Generation
	s.Store.View(func(state *store.State) { t.Epoch = state.Cluster.GetEpoch() })
	if err := deriveSecret(t, keys.SecretKey, req.RequestId); err != nil {
		return nil, err
	}

	made := byCaller(ctx)
	// An id that is used again must not yield another caller's token, or one with other rights.
	request := store.NewRequestID(req.RequestId, "create token", made.By, req.Role.String(), req.Name, req.Namespace, ttl.String())
	id, record, err := s.Store.CreateToken(ctx, request, t.Id, &pb.TokenRecord{
		Role:      req.Role,
		Name:      req.Name,
		Namespace: req.Namespace,
		Hash:      token.Hash(t.Secret),
		Created:   pb.Time(made.Time),
		By:        made.By,
		Expires:   pb.Time(made.Time.Add(ttl)),

		KeyGeneration: keys.Generation,
	})
	if err != nil {
		return nil, Status(err)
	}

	if id != t.Id {
		// This is a retry, so the answer is the token that the first try made.
		t.Id = id
		derives := func(key []byte) bool {
			return deriveSecret(t, key, req.RequestId) == nil && bytes.Equal(token.Hash(t.Secret), record.Hash)
		}
		if !slices.ContainsFunc(keys.SecretKeys(), derives) {
			return nil, status.Errorf(codes.FailedPrecondition, "this request made the token %s, and the cluster's keys have been "+
				"replaced since, so it cannot be shown again; revoke it, and use another request_id", id)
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
func deriveSecret(t *pb.Token, key []byte, requestID string) (err error) {
	if requestID != "" {
		t.Secret, err = hkdf.Key(sha256.New, key, []byte(t.Id), "muster token secret "+requestID, len(t.Secret))
	}
	return err
}

func tokenView(t store.Token) *pb.TokenInfo {
	return &pb.TokenInfo{
		Id:        t.ID,
		Name:      t.Name,
		Role:      t.Role,
		Namespace: t.Namespace,
		Created:   t.Created,
		By:        t.By,
		Expires:   t.Expires,
	}
}

// tokenTimeDigits is how much of a token's page key is its time, in hexadecimal milliseconds. Its id follows.
const tokenTimeDigits = 16

func tokenPageKey(t store.Token) string {
	return fmt.Sprintf("%0*x%s", tokenTimeDigits, t.Created.AsTime().UnixMilli(), t.ID)
}

// tokenTimeOf returns the time in a page key, or the start of the epoch if it has none.
func tokenTimeOf(key string) time.Time {
	milliseconds, err := strconv.ParseInt(key[:min(len(key), tokenTimeDigits)], 16, 64)
	if err != nil {
		return time.UnixMilli(0)
	}
	return time.UnixMilli(milliseconds)
}

func (s *Server) ListTokens(ctx context.Context, req *pb.ListTokensRequest) (*pb.ListTokensResponse, error) {
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}
	tokens, err := read(ctx, s, func(state *store.State) (iter.Seq[store.Token], error) {
		return state.TokensFrom(tokenTimeOf(p.after)), nil
	})
	if err != nil {
		return nil, err
	}
	onPage := fillPage(p, tokens, tokenPageKey)
	return &pb.ListTokensResponse{Tokens: mapSlice(onPage, tokenView), NextPageToken: p.nextToken}, nil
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
	info, err := s.Store.RevokeToken(ctx, byCaller(ctx), request, func(state *store.State) (*pb.TokenInfo, error) {
		return findToken(state, given)
	})
	return info, Status(err)
}

// findToken takes a name that only one token has, or else a unique start of an id.
func findToken(state *store.State, given string) (*pb.TokenInfo, error) {
	if given == "" {
		return nil, noSuchToken(state, given)
	}
	found := state.TokensNamed(given)
	if len(found) == 0 {
		found = state.TokensWithIDPrefix(given)
	}
	switch len(found) {
	case 0:
		return nil, noSuchToken(state, given)
	case 1:
		return tokenView(found[0]), nil
	default:
		return nil, status.Errorf(codes.InvalidArgument,
			"%q could be %d tokens; give the id of one, from `muster token list`", given, len(found))
	}
}

func noSuchToken(state *store.State, given string) error {
	tokens := state.Tokens()
	return newLazyError(codes.NotFound, func() string {
		var names []string
		for t := range tokens {
			names = append(names, t.Name)
		}
		return fmt.Sprintf("there is no token %.24q%s", given, textfmt.Suggest(given, names, "; `muster token list` lists them"))
	})
}
