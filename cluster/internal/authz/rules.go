package authz

import (
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1alpha"

	"muster/pb"
)

// Audience says who may make a call.
type Audience int

const (
	// Nobody is the audience of a method that has no rule.
	Nobody Audience = iota
	// Everyone may make a call that carries its own proof, or that reveals no secret.
	Everyone
	// Nodes have a certificate of the cluster.
	Nodes
	// Members have a member's certificate.
	Members
	// Hosts call on a member's socket, or have a member's certificate, as a call that
	// is forwarded from its socket does. They show no token.
	Hosts
	// Users are Hosts, and callers whose token has the rule's role.
	Users
)

// Routing says which node serves a call.
type Routing int

const (
	// ThisNode means the node that receives the call.
	ThisNode Routing = iota
	// ViaLeader means the leader. Any other node forwards the call.
	ViaLeader
	// LeaderOnly means the leader, which the caller must dial itself, because its certificate matters.
	LeaderOnly
	// AnyEtcd means the etcd of the node that receives the call. A node with none forwards the call to the leader.
	AnyEtcd
)

// Rule says who may call a method, and where it is served.
type Rule struct {
	Audience Audience
	Routing  Routing
	// Role is the least that a token must have, if the audience is Users.
	Role pb.TokenRecord_Role
	// Namespaced says that the call keeps to its caller's namespace, and so is open to a token that is limited to one.
	Namespaced bool
}

var (
	viewJobs    = Rule{Audience: Users, Routing: ViaLeader, Role: pb.TokenRecord_viewer, Namespaced: true}
	viewCluster = Rule{Audience: Users, Routing: ViaLeader, Role: pb.TokenRecord_viewer}
	manageJobs  = Rule{Audience: Users, Routing: ViaLeader, Role: pb.TokenRecord_operator, Namespaced: true}
	administer  = Rule{Audience: Users, Routing: ViaLeader, Role: pb.TokenRecord_admin}
	actAsAgent  = Rule{Audience: Nodes, Routing: LeaderOnly}
	probe       = Rule{Audience: Everyone, Routing: ThisNode}
	readEtcd    = Rule{Audience: Hosts, Routing: AnyEtcd}
)

// rules holds the rule of each method. A method that has none is refused.
var rules = map[string]Rule{
	pb.Control_ListJobs_FullMethodName:       viewJobs,
	pb.Control_GetJob_FullMethodName:         viewJobs,
	pb.Control_WatchJob_FullMethodName:       viewJobs,
	pb.Control_GetHistory_FullMethodName:     viewJobs,
	pb.Control_GetVersion_FullMethodName:     viewJobs,
	pb.Control_GetAlloc_FullMethodName:       viewJobs,
	pb.Control_ListAllocs_FullMethodName:     viewJobs,
	pb.Control_ListRuns_FullMethodName:       viewJobs,
	pb.Control_WatchRun_FullMethodName:       viewJobs,
	pb.Control_ReadLogs_FullMethodName:       viewJobs,
	pb.Control_ReadEvents_FullMethodName:     viewJobs,
	pb.Control_ListIngress_FullMethodName:    viewJobs,
	pb.Control_ListProblems_FullMethodName:   viewJobs,
	pb.Control_GetUsage_FullMethodName:       viewJobs,
	pb.Control_ListServices_FullMethodName:   viewJobs,
	pb.Control_GetService_FullMethodName:     viewJobs,
	pb.Control_WatchServices_FullMethodName:  viewJobs,
	pb.Control_ListVariables_FullMethodName:  viewJobs,
	pb.Control_ListNamespaces_FullMethodName: viewJobs,
	pb.Control_GetNamespace_FullMethodName:   viewJobs,

	pb.Control_ListNodes_FullMethodName:  viewCluster,
	pb.Control_GetNode_FullMethodName:    viewCluster,
	pb.Control_GetCluster_FullMethodName: viewCluster,
	pb.Control_GetNetwork_FullMethodName: viewCluster,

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
	pb.Control_RevertVariable_FullMethodName: manageJobs,

	pb.Control_GetVariableHistory_FullMethodName: manageJobs,

	pb.Control_ChangeNode_FullMethodName:      administer,
	pb.Control_RemoveNode_FullMethodName:      administer,
	pb.Control_CollectGarbage_FullMethodName:  administer,
	pb.Control_CreateToken_FullMethodName:     administer,
	pb.Control_ListTokens_FullMethodName:      administer,
	pb.Control_RevokeToken_FullMethodName:     administer,
	pb.Control_UpdateSettings_FullMethodName:  administer,
	pb.Control_UpdateNamespace_FullMethodName: administer,
	pb.Control_DeleteNamespace_FullMethodName: administer,
	pb.Control_RotateKeys_FullMethodName:      administer,
	pb.Control_Backup_FullMethodName:          administer,

	pb.Console_GetCaller_FullMethodName:     viewJobs,
	pb.Console_CreateSignIn_FullMethodName:  viewJobs,
	pb.Console_AwaitChange_FullMethodName:   viewJobs,
	pb.Console_GetOverview_FullMethodName:   viewJobs,
	pb.Console_FindJobs_FullMethodName:      viewJobs,
	pb.Console_PlanChange_FullMethodName:    manageJobs,
	pb.Console_FindVariables_FullMethodName: viewJobs,
	pb.Console_FindAllocs_FullMethodName:    viewJobs,
	pb.Console_FindRuns_FullMethodName:      viewJobs,
	pb.Console_FindServices_FullMethodName:  viewJobs,
	pb.Console_FindInstances_FullMethodName: viewJobs,
	pb.Console_FindEvents_FullMethodName:    viewJobs,
	pb.Console_FindNodes_FullMethodName:     viewCluster,
	pb.Console_RedeemSignIn_FullMethodName:  {Audience: Everyone, Routing: ViaLeader},

	pb.IngressFeed_Follow_FullMethodName:        actAsAgent,
	pb.IngressFeed_AwaitRequests_FullMethodName: actAsAgent,

	pb.Dispatcher_Session_FullMethodName:           actAsAgent,
	pb.Dispatcher_Watch_FullMethodName:             actAsAgent,
	pb.Dispatcher_AwaitWithdrawal_FullMethodName:   actAsAgent,
	pb.Dispatcher_GetSubnet_FullMethodName:         actAsAgent,
	pb.Dispatcher_GetServiceAddress_FullMethodName: actAsAgent,
	pb.Dispatcher_WatchPeers_FullMethodName:        actAsAgent,
	pb.Dispatcher_Attend_FullMethodName:            actAsAgent,
	pb.Dispatcher_GetLogPolicy_FullMethodName:      actAsAgent,
	pb.Dispatcher_SendLogs_FullMethodName:          actAsAgent,

	pb.Membership_Join_FullMethodName:       {Audience: Everyone, Routing: ViaLeader},
	pb.Membership_Renew_FullMethodName:      {Audience: Everyone, Routing: ViaLeader},
	pb.Membership_CheckIn_FullMethodName:    {Audience: Members, Routing: LeaderOnly},
	pb.Directory_WatchLeader_FullMethodName: {Audience: Nodes, Routing: ThisNode},
	pb.Directory_Rekey_FullMethodName:       {Audience: Everyone, Routing: ThisNode},
	pb.Directory_Beckon_FullMethodName:      {Audience: Members, Routing: ThisNode},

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

// RuleFor returns the rule of a method, given its full gRPC name.
func RuleFor(method string) Rule { return rules[method] }
