package cluster

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/pb"
	"muster/store"
)

// audience is who may make a call.
type audience int

const (
	nobody   audience = iota
	everyone          // the call carries its own proof, or tells no secret
	nodes             // with the cluster's certificate
	members           // with a member's
	hosts             // on a member's own socket, or forwarded from there
	people            // hosts, and holders of a token with the rule's role
)

// venue is where a call is served.
type venue int

const (
	here       venue = iota
	viaLeader        // forwarded if need be
	leaderOnly       // the caller's certificate matters, so it dials the leader itself
	anySeat          // by this node's etcd, or the leader's if it has none
)

type rule struct {
	audience
	venue
	role pb.TokenRecord_Role
	// namespaced says that the call keeps to its caller's namespace, and so is open to a token that has one.
	namespaced bool
}

var (
	viewJobs     = rule{people, viaLeader, pb.TokenRecord_viewer, true}
	viewCluster  = rule{people, viaLeader, pb.TokenRecord_viewer, false}
	manageJobs   = rule{people, viaLeader, pb.TokenRecord_operator, true}
	administer   = rule{people, viaLeader, pb.TokenRecord_admin, false}
	speakAsAgent = rule{audience: nodes, venue: leaderOnly}
	probe        = rule{audience: everyone, venue: here}
	readEtcd     = rule{audience: hosts, venue: anySeat}
)

// rules goes by method. What has no rule is refused.
var rules = map[string]rule{
	pb.Control_ListJobs_FullMethodName:      viewJobs,
	pb.Control_GetJob_FullMethodName:        viewJobs,
	pb.Control_WatchJob_FullMethodName:      viewJobs,
	pb.Control_GetHistory_FullMethodName:    viewJobs,
	pb.Control_GetVersion_FullMethodName:    viewJobs,
	pb.Control_GetAlloc_FullMethodName:      viewJobs,
	pb.Control_ListAllocs_FullMethodName:    viewJobs,
	pb.Control_ListRuns_FullMethodName:      viewJobs,
	pb.Control_WatchRun_FullMethodName:      viewJobs,
	pb.Control_ReadLogs_FullMethodName:      viewJobs,
	pb.Control_ReadEvents_FullMethodName:    viewJobs,
	pb.Control_ListServices_FullMethodName:  viewJobs,
	pb.Control_GetService_FullMethodName:    viewJobs,
	pb.Control_WatchServices_FullMethodName: viewJobs,
	pb.Control_ListVariables_FullMethodName: viewJobs,

	pb.Control_ListNodes_FullMethodName:  viewCluster,
	pb.Control_GetNode_FullMethodName:    viewCluster,
	pb.Control_GetCluster_FullMethodName: viewCluster,

	pb.Control_SubmitJob_FullMethodName:      manageJobs,
	pb.Control_PlanJob_FullMethodName:        manageJobs,
	pb.Control_StopJob_FullMethodName:        manageJobs,
	pb.Control_StartJob_FullMethodName:       manageJobs,
	pb.Control_RestartJob_FullMethodName:     manageJobs,
	pb.Control_PromoteJob_FullMethodName:     manageJobs,
	pb.Control_ScaleJob_FullMethodName:       manageJobs,
	pb.Control_RevertJob_FullMethodName:      manageJobs,
	pb.Control_TagVersion_FullMethodName:     manageJobs,
	pb.Control_StopAlloc_FullMethodName:      manageJobs,
	pb.Control_Exec_FullMethodName:           manageJobs,
	pb.Control_TriggerJob_FullMethodName:     manageJobs,
	pb.Control_PauseJob_FullMethodName:       manageJobs,
	pb.Control_ResumeJob_FullMethodName:      manageJobs,
	pb.Control_CancelRun_FullMethodName:      manageJobs,
	pb.Control_PutVariable_FullMethodName:    manageJobs,
	pb.Control_GetVariable_FullMethodName:    manageJobs,
	pb.Control_DeleteVariable_FullMethodName: manageJobs,

	pb.Control_ChangeNode_FullMethodName:     administer,
	pb.Control_RemoveNode_FullMethodName:     administer,
	pb.Control_CreateToken_FullMethodName:    administer,
	pb.Control_ListTokens_FullMethodName:     administer,
	pb.Control_RevokeToken_FullMethodName:    administer,
	pb.Control_UpdateSettings_FullMethodName: administer,
	pb.Control_Backup_FullMethodName:         administer,

	pb.Console_GetCaller_FullMethodName:     viewJobs,
	pb.Console_CreateSignIn_FullMethodName:  viewJobs,
	pb.Console_AwaitChange_FullMethodName:   viewJobs,
	pb.Console_GetOverview_FullMethodName:   viewJobs,
	pb.Console_FindJobs_FullMethodName:      viewJobs,
	pb.Console_FindAllocs_FullMethodName:    viewJobs,
	pb.Console_FindServices_FullMethodName:  viewJobs,
	pb.Console_FindInstances_FullMethodName: viewJobs,
	pb.Console_FindEvents_FullMethodName:    viewJobs,
	pb.Console_FindNodes_FullMethodName:     viewCluster,
	pb.Console_RedeemSignIn_FullMethodName:  {audience: everyone, venue: viaLeader},

	pb.Dispatcher_Session_FullMethodName:         speakAsAgent,
	pb.Dispatcher_Watch_FullMethodName:           speakAsAgent,
	pb.Dispatcher_AwaitWithdrawal_FullMethodName: speakAsAgent,
	pb.Dispatcher_Attend_FullMethodName:          speakAsAgent,
	pb.Dispatcher_SendLogs_FullMethodName:        speakAsAgent,

	pb.Membership_Join_FullMethodName:       {audience: everyone, venue: viaLeader},
	pb.Membership_Renew_FullMethodName:      {audience: everyone, venue: viaLeader},
	pb.Membership_CheckIn_FullMethodName:    {audience: members, venue: leaderOnly},
	pb.Directory_WatchLeader_FullMethodName: {audience: nodes, venue: here},
	pb.Directory_Beckon_FullMethodName:      {audience: members, venue: here},

	healthpb.Health_Check_FullMethodName:                                         probe,
	healthpb.Health_List_FullMethodName:                                          probe,
	healthpb.Health_Watch_FullMethodName:                                         probe,
	grpc_reflection_v1.ServerReflection_ServerReflectionInfo_FullMethodName:      probe,
	grpc_reflection_v1alpha.ServerReflection_ServerReflectionInfo_FullMethodName: probe,

	etcdserverpb.KV_Range_FullMethodName:           readEtcd,
	etcdserverpb.KV_RangeStream_FullMethodName:     readEtcd,
	etcdserverpb.Watch_Watch_FullMethodName:        readEtcd,
	etcdserverpb.Cluster_MemberList_FullMethodName: readEtcd,
	etcdserverpb.Maintenance_Status_FullMethodName: readEtcd,
	etcdserverpb.Maintenance_HashKV_FullMethodName: readEtcd,
}

// visitor is what a caller has shown.
type visitor struct {
	pki.Holder         // from its certificate; on the socket, only Worker is set
	local      bool    // it came by the socket
	user       string  // as it says itself
	token      *string // which, if there is one, alone decides what a person may do
}

var (
	errRemoved = errors.New("this node has been removed from the cluster, and its tasks are stopped; " +
		"to join again, move its data directory away and start with a token")
	errJoinedSinceBackup = errors.New("the node is not in the state that was restored")
)

// refusalOfRemoved is how a node learns of errRemoved.
var refusalOfRemoved = status.Error(codes.Unauthenticated, errRemoved.Error())

// screen refuses what can be refused without the cluster's state. Any node does
// this before it forwards a call, which then comes with its certificate.
func (v visitor) screen(method string, r rule) (who caller.Caller, err error) {
	if who.User = cmp.Or(v.user, v.Name); v.Name != "" {
		who.Node, who.NodeID = v.Name, pki.ID(v.PublicKey)
	}
	host := (v.local || v.Name != "") && !v.Worker && v.token == nil
	switch a := r.audience; {
	case a == everyone, a == nodes && v.Name != "", a == members && v.Name != "" && !v.Worker, a == hosts && host, a == people && (host || v.token != nil):
		return who, nil
	case a == nobody && host && strings.HasPrefix(method, "/etcdserverpb."):
		return who, status.Error(codes.PermissionDenied, "this endpoint is read-only; change things with muster's own commands")
	case a == nobody && strings.HasPrefix(method, "/muster."):
		return who, status.Errorf(codes.Unimplemented, "this node does not know %s; it may be an older muster", method)
	case a == people && v.Worker:
		return who, status.Error(codes.PermissionDenied, "a worker has no say in the cluster; run this on a member, or set MUSTER_TOKEN")
	case a == people:
		return who, status.Error(codes.Unauthenticated, "this call needs a token; make one with `muster token create`")
	case v.Worker:
		return who, status.Error(codes.PermissionDenied, "a worker cannot make this call; it is for members")
	}
	return who, status.Error(codes.Unauthenticated, "this call needs a certificate of the cluster")
}

// vet checks a screened caller's certificate and token against the state.
func (v visitor) vet(state *store.State, r rule, who caller.Caller, now time.Time) (caller.Caller, error) {
	switch n := state.Node(v.Name); {
	case v.Name == "" || n != nil && n.Record.Id == who.NodeID:
	case state.Removed(who.NodeID) != nil:
		return who, refusalOfRemoved
	case n == nil && state.Cluster.RestoredAt != nil && v.token == nil:
		return who, errJoinedSinceBackup
	default:
		return who, status.Errorf(codes.PermissionDenied, "the cluster has no node %q with this certificate; move its data directory away and join again", v.Name)
	}
	if r.audience != people || v.token == nil {
		return who, nil
	}
	t, err := token.Parse(*v.token)
	record := state.Token(t.GetId())
	if err == nil {
		err = token.Check(record, t.Secret, now)
	}
	switch {
	case err != nil:
		return who, status.Error(codes.Unauthenticated, err.Error())
	case record.Role <= pb.TokenRecord_worker:
		return who, status.Error(codes.PermissionDenied, "this token is for nodes to join with; make one for commands with `muster token create --role operator`")
	case record.Role < r.role:
		return who, status.Errorf(codes.PermissionDenied, "this needs a token with the role %s, and this one has %s", r.role, record.Role)
	case record.Namespace != "" && !r.namespaced:
		return who, status.Errorf(codes.PermissionDenied, "this is about the whole cluster, and the token reaches only the namespace %s", record.Namespace)
	}
	return caller.Caller{User: "token:" + cmp.Or(record.Name, t.Id), Namespace: record.Namespace}, nil
}

// refuseRemoved is vet for the calls that any node serves, as far as this one knows.
func (n *node) refuseRemoved(who caller.Caller) (err error) {
	if s := n.seated.Load(); s != nil {
		s.mirror.View(func(state *store.State) {
			if state.Removed(who.NodeID) != nil {
				err = refusalOfRemoved
			}
		})
	}
	return err
}

// heed stops the node if a member has said that it is removed.
func (n *node) heed(answer error) {
	if s := status.Convert(answer); s.Code() == codes.Unauthenticated && s.Message() == errRemoved.Error() {
		// The command that removed it may be on its own socket, and waiting for its answer.
		time.AfterFunc(time.Second, func() { n.halt(errRemoved) })
	}
}
