package cluster

import (
	"context"
	"crypto/tls"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/internal/testing/expect"
	"muster/pb"
)

// allowed names, for each call, the least callers who may make it. It is apart
// from the rules, so that a new call needs a decision in both.
var allowed = map[string]string{
	"scoped-viewer": "ListJobs GetJob WatchJob GetHistory GetVersion GetAlloc ListRuns WatchRun ReadLogs ReadEvents ListVariables ListServices GetService WatchServices ListAllocs " +
		"GetCaller CreateSignIn AwaitChange GetOverview FindJobs FindAllocs FindServices FindInstances FindEvents",
	"viewer": "ListNodes GetNode GetCluster FindNodes",
	"scoped-operator": "SubmitJob PlanJob StopJob StartJob RestartJob PromoteJob ScaleJob RevertJob TagVersion StopAlloc Exec " +
		"TriggerJob PauseJob ResumeJob CancelRun PutVariable GetVariable DeleteVariable",
	"admin":     "ChangeNode RemoveNode CreateToken ListTokens RevokeToken UpdateSettings Backup",
	"anonymous": "Join Renew RedeemSignIn",
	"worker":    "Session SendLogs Attend Dispatcher/Watch AwaitWithdrawal WatchLeader",
	"member":    "CheckIn Beckon Range RangeStream Watch/Watch MemberList Status HashKV",
}

// includes says whose calls each caller may make.
var includes = map[string]string{
	"anonymous":       "anonymous",
	"join token":      "anonymous",
	"revoked":         "anonymous",
	"expired":         "anonymous",
	"garbled":         "anonymous",
	"removed worker":  "",
	"worker":          "anonymous worker",
	"scoped-viewer":   "anonymous scoped-viewer",
	"viewer":          "anonymous scoped-viewer viewer",
	"scoped-operator": "anonymous scoped-viewer scoped-operator",
	"operator":        "anonymous scoped-viewer viewer scoped-operator",
	"admin":           "anonymous scoped-viewer viewer scoped-operator admin",
	"member":          "anonymous scoped-viewer viewer scoped-operator admin worker member",
}

// everyMethod returns those of every service in pb/ that nodes serve, and those of etcd.
func everyMethod() (methods []string) {
	protoregistry.GlobalFiles.RangeFiles(func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			if p := file.Package(); p != "muster.v1" && p != "etcdserverpb" || service.Name() == "Keeper" {
				continue
			}
			for j := range service.Methods().Len() {
				methods = append(methods, fmt.Sprintf("/%s/%s", service.FullName(), service.Methods().Get(j).Name()))
			}
		}
		return true
	})
	return methods
}

type testCaller struct {
	conn  *grpc.ClientConn
	token string
}

// call sends an empty request to a method of any kind, and returns the first answer's error.
func (c testCaller) call(t *testing.T, method string) error {
	ctx, cancel := context.WithTimeout(t.Context(), expect.Patience)
	defer cancel()
	if c.token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, caller.TokenHeader, "Bearer "+c.token)
	}
	stream, err := c.conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	if method == etcdserverpb.Watch_Watch_FullMethodName { // which answers nothing else
		_ = stream.SendMsg(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_CreateRequest{CreateRequest: &etcdserverpb.WatchCreateRequest{}}})
	} else {
		_, _ = stream.SendMsg(&emptypb.Empty{}), stream.CloseSend() // RecvMsg has the cause
	}
	return stream.RecvMsg(&emptypb.Empty{})
}

func (n *testNode) connect(t *testing.T, config *tls.Config) *grpc.ClientConn {
	conn, err := dial(n.Listen, config)
	expect.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func (n *testNode) token(t *testing.T, req *pb.CreateTokenRequest) string {
	created, err := pb.NewControlClient(n.socket).CreateToken(t.Context(), req)
	expect.NoError(t, err)
	return created.Token
}

// enrol returns the settings of a node that has joined, and never runs.
func (n *testNode) enrol(t *testing.T, name string, role pb.TokenRecord_Role) *tls.Config {
	join, err := token.Parse(n.token(t, &pb.CreateTokenRequest{Role: role}))
	expect.NoError(t, err)
	key, _ := pki.NewKey()
	public, _ := pki.PublicKey(key)
	joined, err := knock(t.Context(), n.Listen, join.CaHash, pb.MembershipClient.Join, &pb.JoinRequest{TokenId: join.Id, Secret: join.Secret, Name: name, PublicKey: public})
	expect.NoError(t, err)
	if c := joined.Credentials; role == pb.TokenRecord_worker && len(c.CaKey)+len(c.PeerCa)+len(c.PeerCaKey)+len(c.SecretKey) > 0 {
		t.Error("a worker was given the cluster's keys")
	}
	config, err := pki.NodeTLS(key, func() *pb.Credentials { return joined.Credentials })
	expect.NoError(t, err)
	return config
}

func TestEveryCallForEveryCaller(t *testing.T) {
	n := found(t)
	control := pb.NewControlClient(n.socket)
	member, anonymous, _, _ := n.callers(t)
	plain := n.connect(t, anonymous)
	holder := func(role pb.TokenRecord_Role, namespace string, ttl time.Duration) testCaller {
		return testCaller{plain, n.token(t, &pb.CreateTokenRequest{Role: role, Namespace: namespace, Ttl: durationpb.New(ttl)})}
	}
	callers := map[string]testCaller{
		"anonymous": {conn: plain}, "garbled": {plain, "x"}, "member": {conn: n.connect(t, member)},
		"worker": {conn: n.connect(t, n.enrol(t, "w", pb.TokenRecord_worker))}, "removed worker": {conn: n.connect(t, n.enrol(t, "gone", pb.TokenRecord_worker))},
		"join token": holder(pb.TokenRecord_member, "", 0), "admin": holder(pb.TokenRecord_admin, "", 0),
		"revoked": holder(pb.TokenRecord_admin, "", 0), "expired": holder(pb.TokenRecord_admin, "", time.Nanosecond),
		"viewer": holder(pb.TokenRecord_viewer, "", 0), "scoped-viewer": holder(pb.TokenRecord_viewer, "shop", 0),
		"operator": holder(pb.TokenRecord_operator, "", 0), "scoped-operator": holder(pb.TokenRecord_operator, "shop", 0),
	}
	_, err := control.RevokeToken(t.Context(), &pb.RevokeTokenRequest{Token: callers["revoked"].token})
	expect.NoError(t, err)
	n.remove(t, "gone")

	for _, method := range everyMethod() {
		var least string
		for name, methods := range allowed {
			if slices.ContainsFunc(strings.Fields(methods), func(m string) bool { return m == path.Base(method) || strings.HasSuffix(method, "."+m) }) {
				least = name
			}
		}
		if _, ruled := rules[method]; strings.HasPrefix(method, "/muster.") && (!ruled || least == "") {
			t.Errorf("%s has no rule, or is missing from this test", method)
		}
		for _, name := range slices.Sorted(maps.Keys(includes)) {
			err := callers[name].call(t, method)
			code := status.Code(err)
			// An empty Join has got through if it is its own token that is found wanting.
			refused := code == codes.PermissionDenied || code == codes.Unauthenticated && (method != pb.Membership_Join_FullMethodName || name == "removed worker")
			if may := slices.Contains(strings.Fields(includes[name]), least); refused == may || code == codes.Internal {
				t.Errorf("%s as %s: %v", method, name, err)
			}
		}
	}
	expect.Contains(t, fmt.Sprint(testCaller{conn: n.socket}.call(t, etcdserverpb.KV_Put_FullMethodName)), "read-only")
}

func TestOtherCertificatesFailAtTheHandshake(t *testing.T) {
	n := found(t)
	_, _, stranger, peer := n.callers(t)
	for name, config := range map[string]*tls.Config{"another cluster's": stranger, "an etcd peer's": peer} {
		if err := (testCaller{conn: n.connect(t, config)}).call(t, pb.Dispatcher_Session_FullMethodName); status.Code(err) != codes.Unavailable {
			t.Errorf("with %s certificate: %v", name, err)
		}
	}
}

func TestARemovedMemberCannotCallThroughAnother(t *testing.T) {
	leader := found(t)
	follower := leader.addMember(t, "b")
	gone := leader.enrol(t, "gone", pb.TokenRecord_member)
	leader.remove(t, "gone")
	for _, n := range []*testNode{leader, follower} {
		if (testCaller{conn: n.connect(t, gone)}).call(t, pb.Control_ListTokens_FullMethodName) == nil {
			t.Errorf("node %s let it in", n.Name)
		}
	}
}
