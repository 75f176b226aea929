package cluster

import (
	"context"
	"crypto/tls"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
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

	"muster/cluster/internal/authz"
	"muster/internal/auth/caller"
	"muster/internal/testing/expect"
	"muster/pb"
)

// methodsByLevel lists each method under the lowest level of rights that may call it.
// It is kept apart from the rules in authz, so that a new call needs a decision in both.
var methodsByLevel = map[string]string{
	"scoped-viewer": "ListJobs GetJob WatchJob GetHistory GetVersion GetAlloc ListRuns WatchRun ReadLogs ReadEvents " +
		"ListNamespaces GetNamespace ListVariables ListServices GetService WatchServices ListAllocs ListProblems ListIngress GetUsage " +
		"GetCaller CreateSignIn AwaitChange GetOverview FindJobs FindAllocs FindServices FindInstances FindEvents " +
		"FindRuns FindVariables",
	"viewer": "ListNodes GetNode GetCluster GetNetwork FindNodes",
	"scoped-operator": "SubmitJob PlanJob PlanChange StopJob StartJob RestartJob PromoteJob ScaleJob RevertJob TagVersion StopAlloc Exec " +
		"TriggerJob PauseJob ResumeJob CancelRun PutVariable GetVariable DeleteVariable GetVariableHistory RevertVariable",
	"admin": "ChangeNode RemoveNode CollectGarbage CreateToken ListTokens RevokeToken UpdateSettings Backup " +
		"UpdateNamespace DeleteNamespace RotateKeys",
	"anonymous": "Join Renew RedeemSignIn",
	"worker":    "Session SendLogs GetLogPolicy Attend Dispatcher/Watch AwaitWithdrawal WatchLeader GetSubnet GetServiceAddress WatchPeers Follow AwaitRequests",
	"member":    "CheckIn Beckon Rekey Range RangeStream Watch/Watch MemberList Status HashKV",
}

// levelsByCaller lists the levels whose methods each caller may call.
var levelsByCaller = map[string]string{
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

// levelOf returns a method's level in methodsByLevel, or "" if no one may call it.
func levelOf(method string) string {
	matches := func(name string) bool { return name == path.Base(method) || strings.HasSuffix(method, "."+name) }
	for level, names := range methodsByLevel {
		if slices.ContainsFunc(strings.Fields(names), matches) {
			return level
		}
	}
	return ""
}

// everyMethod returns the methods of every service in pb that nodes serve, and those of etcd.
func everyMethod() []string {
	var methods []string
	protoregistry.GlobalFiles.RangeFiles(func(file protoreflect.FileDescriptor) bool {
		if file.Package() != "muster.v1" && file.Package() != "etcdserverpb" {
			return true
		}
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			if service.Name() == "Keeper" {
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
	ctx, cancel := context.WithTimeout(t.Context(), expect.Timeout)
	defer cancel()
	if c.token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, caller.TokenHeader, "Bearer "+c.token)
	}
	stream, err := c.conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}

	// If sending fails, RecvMsg has the cause.
	if method == etcdserverpb.Watch_Watch_FullMethodName {
		// etcd does not answer an empty request to watch.
		create := &etcdserverpb.WatchRequest_CreateRequest{CreateRequest: &etcdserverpb.WatchCreateRequest{}}
		_ = stream.SendMsg(&etcdserverpb.WatchRequest{RequestUnion: create})
	} else {
		_ = stream.SendMsg(&emptypb.Empty{})
		_ = stream.CloseSend()
	}
	return stream.RecvMsg(&emptypb.Empty{})
}

// newCallers returns the callers that levelsByCaller names.
func newCallers(t *testing.T, n *testNode) map[string]testCaller {
	configs := n.clientTLS(t)
	anonymous := n.dial(t, configs.anonymous)
	withToken := func(role pb.TokenRecord_Role, namespace string, ttl time.Duration) testCaller {
		request := &pb.CreateTokenRequest{Role: role, Namespace: namespace, Ttl: durationpb.New(ttl)}
		return testCaller{conn: anonymous, token: n.createToken(t, request)}
	}
	callers := map[string]testCaller{
		"anonymous":       {conn: anonymous},
		"garbled":         {conn: anonymous, token: "x"},
		"member":          {conn: n.dial(t, configs.member)},
		"worker":          {conn: n.dial(t, n.joinIdleNode(t, "w", pb.TokenRecord_worker))},
		"removed worker":  {conn: n.dial(t, n.joinIdleNode(t, "gone", pb.TokenRecord_worker))},
		"join token":      withToken(pb.TokenRecord_member, "", 0),
		"admin":           withToken(pb.TokenRecord_admin, "", 0),
		"revoked":         withToken(pb.TokenRecord_admin, "", 0),
		"expired":         withToken(pb.TokenRecord_admin, "", time.Nanosecond),
		"viewer":          withToken(pb.TokenRecord_viewer, "", 0),
		"scoped-viewer":   withToken(pb.TokenRecord_viewer, "shop", 0),
		"operator":        withToken(pb.TokenRecord_operator, "", 0),
		"scoped-operator": withToken(pb.TokenRecord_operator, "shop", 0),
	}

	_, err := n.control.RevokeToken(t.Context(), &pb.RevokeTokenRequest{Token: callers["revoked"].token})
	expect.NoError(t, err)
	n.removeNode(t, "gone")
	return callers
}

// wasRefused reports whether a call failed because of who made it.
func wasRefused(method, callerName string, err error) bool {
	switch status.Code(err) {
	case codes.PermissionDenied:
		return true
	case codes.Unauthenticated:
		// An empty Join that is let through fails with this code too, for the token that it lacks.
		return method != pb.Membership_Join_FullMethodName || callerName == "removed worker"
	default:
		return false
	}
}

func TestEveryCallForEveryCaller(t *testing.T) {
	n := startFounder(t)
	callers := newCallers(t, n)

	for _, method := range everyMethod() {
		level := levelOf(method)
		isDecided := authz.RuleFor(method).Audience != authz.Nobody && level != ""
		if strings.HasPrefix(method, "/muster.") && !isDecided {
			t.Errorf("%s has no rule, or is missing from this test", method)
		}

		for _, name := range slices.Sorted(maps.Keys(levelsByCaller)) {
			allowed := slices.Contains(strings.Fields(levelsByCaller[name]), level)
			err := callers[name].call(t, method)
			if wasRefused(method, name, err) == allowed || status.Code(err) == codes.Internal {
				t.Errorf("%s as %s: %v", method, name, err)
			}
		}
	}

	err := testCaller{conn: n.socket}.call(t, etcdserverpb.KV_Put_FullMethodName)
	expect.Contains(t, fmt.Sprint(err), "read-only")
}

func TestOtherCertificatesFailAtTheHandshake(t *testing.T) {
	n := startFounder(t)
	configs := n.clientTLS(t)
	for name, config := range map[string]*tls.Config{
		"another cluster's": configs.otherCluster,
		"an etcd peer's":    configs.etcdPeer,
	} {
		err := testCaller{conn: n.dial(t, config)}.call(t, pb.Dispatcher_Session_FullMethodName)
		if status.Code(err) != codes.Unavailable {
			t.Errorf("with %s certificate: %v", name, err)
		}
	}
}

func TestPeerPortTakesOnlyAPeersCertificate(t *testing.T) {
	n := startFounder(t)
	configs := n.clientTLS(t)
	nodePort := netip.MustParseAddrPort(n.Listen)
	url := fmt.Sprintf("https://%s:%d/members", nodePort.Addr(), nodePort.Port()+1)

	for name, config := range map[string]*tls.Config{
		"a peer's":          configs.etcdPeer,
		"a node's":          configs.member,
		"another cluster's": configs.otherCluster,
		"no":                configs.anonymous,
	} {
		client := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}, Timeout: expect.Timeout}
		response, err := client.Get(url)
		if err == nil {
			response.Body.Close()
		}
		if (err == nil) != (config == configs.etcdPeer) {
			t.Errorf("with %s certificate: %v", name, err)
		}
	}
}

func TestARemovedMemberCannotCallThroughAnother(t *testing.T) {
	leader := startFounder(t)
	follower := leader.addMember(t, "b")
	removed := leader.joinIdleNode(t, "gone", pb.TokenRecord_member)
	leader.removeNode(t, "gone")

	for _, n := range []*testNode{leader, follower} {
		err := testCaller{conn: n.dial(t, removed)}.call(t, pb.Control_ListTokens_FullMethodName)
		if err == nil {
			t.Errorf("node %s let it in", n.Name)
		}
	}
}
