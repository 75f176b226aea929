package control

import (
	"bytes"
	"encoding/base64"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/caller"
	"muster/internal/auth/token"
	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

var secrets = &pb.VariableRef{Path: "nomad/jobs/etl"}

func (l *testLeader) createToken(req *pb.CreateTokenRequest) *pb.Token {
	l.t.Helper()
	created, err := l.CreateToken(l.ctx, req)
	expect.NoError(l.t, err)
	parsed, err := token.Parse(created.Token)
	expect.NoError(l.t, err)
	return parsed
}

func (l *testLeader) checkToken(t *pb.Token) (err error) {
	l.Store.View(func(state *store.State) { err = token.Check(state.Token(t.Id), t.Secret, time.Now()) })
	return err
}

func (l *testLeader) expectTokens(want int) {
	l.t.Helper()
	list, err := l.ListTokens(l.ctx, nil)
	expect.NoError(l.t, err)
	if len(list.Tokens) != want {
		l.t.Errorf("there are %d tokens, want %d", len(list.Tokens), want)
	}
}

func TestARetryAcrossAnElectionGetsTheSameToken(t *testing.T) {
	req := &pb.CreateTokenRequest{Role: pb.TokenRecord_operator, Name: "ci", RequestId: "the-request"}
	l := startLeader(t)
	first := l.createToken(req)
	l = l.successor()
	second := l.createToken(req)
	expect.NoError(t, l.checkToken(first))
	expect.NoError(t, l.checkToken(second))
	l.expectTokens(1)

	stored, err := l.etcd.Get(t.Context(), store.Prefix, clientv3.WithPrefix())
	expect.NoError(t, err)
	for _, kv := range stored.Kvs {
		for _, private := range []string{base64.StdEncoding.EncodeToString(first.Secret), req.RequestId} {
			if bytes.Contains(kv.Key, []byte(private)) || bytes.Contains(kv.Value, []byte(private)) {
				t.Errorf("%s holds %q", kv.Key, private)
			}
		}
	}
}

func TestARequestIDYieldsNoTokenThatItShouldNot(t *testing.T) {
	req := &pb.CreateTokenRequest{Role: pb.TokenRecord_admin, RequestId: "1"}
	l := startLeader(t)
	admin := l.createToken(req)

	l.createToken(&pb.CreateTokenRequest{Role: pb.TokenRecord_viewer, RequestId: "1"})
	_, err := l.CreateToken(caller.With(l.ctx, caller.Caller{User: "another"}), req)
	expect.NoError(t, err)
	l.expectTokens(3)

	_, err = l.RevokeToken(l.ctx, &pb.RevokeTokenRequest{Token: admin.Id})
	expect.NoError(t, err)
	_, err = l.CreateToken(l.ctx, req)
	if status.Code(err) != codes.FailedPrecondition || l.checkToken(admin) == nil {
		t.Errorf("repeating the request of a revoked token gave %v", err)
	}
}

func TestARetriedRevocationSucceedsAndSparesANewerToken(t *testing.T) {
	create := &pb.CreateTokenRequest{Role: pb.TokenRecord_operator, Name: "ci"}
	revoke := &pb.RevokeTokenRequest{Token: "ci", RequestId: "1"}
	l := startLeader(t)
	l.createToken(create)
	first, err := l.RevokeToken(l.ctx, revoke)
	expect.NoError(t, err)

	l = l.successor()
	second, err := l.RevokeToken(l.ctx, revoke)
	expect.NoError(t, err)
	if !proto.Equal(first, second) {
		t.Errorf("the answer was %v, and then %v", first, second)
	}
	newer := l.createToken(create)
	_, err = l.RevokeToken(l.ctx, revoke)
	expect.NoError(t, err)
	expect.NoError(t, l.checkToken(newer))
}

func TestARetriedVariableWriteUndoesNothing(t *testing.T) {
	l := startLeader(t)
	for i, step := range []struct {
		request string
		put     string // or else the request is a delete
		want    string // or else there is no variable
	}{
		{request: "a", put: "old", want: "old"},
		{request: "b", put: "new", want: "new"},
		{request: "a", put: "old", want: "new"},
		{request: "c"},
		{request: "c"},
		{request: "b", put: "new"},
		{request: "d", put: "newest", want: "newest"},
		{request: "c", want: "newest"},
	} {
		l = l.successor()
		var err error
		if step.put == "" {
			_, err = l.DeleteVariable(l.ctx, &pb.VariableRef{Path: secrets.Path, RequestId: step.request})
		} else {
			items := map[string]string{"k": step.put}
			_, err = l.PutVariable(l.ctx, &pb.PutVariableRequest{Variable: secrets, Items: items, RequestId: step.request})
		}
		v, _ := l.GetVariable(l.ctx, secrets)
		if got := v.GetItems()["k"]; err != nil || got != step.want {
			t.Errorf("step %d gave %v and left %q, want %q", i, err, got, step.want)
		}
	}
	if _, err := l.DeleteVariable(l.ctx, &pb.VariableRef{Path: "other", RequestId: "c"}); status.Code(err) != codes.NotFound {
		t.Errorf("deleting a variable that never was gave %v", err)
	}
}

func TestADeposedLeaderAnswersNoRetry(t *testing.T) {
	req := &pb.CreateTokenRequest{Role: pb.TokenRecord_viewer, RequestId: "1"}
	l := startLeader(t)
	l.createToken(req)
	l.successor()
	if _, err := l.CreateToken(l.ctx, req); status.Code(err) != codes.Unavailable {
		t.Errorf("got %v", err)
	}
}
