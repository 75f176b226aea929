// Package rpcserver takes every gRPC call to a node, and serves it or passes it on.
//
// A call comes by the node's socket, by its TLS port, or from its HTTP front within
// the process. Each way has an authenticator, which says what the caller has shown.
// Server.handle then prechecks the call, and routes it as its authz.Rule says:
//
//   - The directory, health and reflection are served by this node.
//   - etcd's read-only API is served by this node's etcd, if it has one.
//   - The rest goes to the LeaderHandler if this node leads, and is forwarded if it does not.
//
// A call is forwarded at most once, with the certificate of the node that forwards it.
//
// A grpc.Server's services are fixed when it starts, but a node's come and go with
// its etcd and its leadership. So all calls reach handle as unknown methods, and are
// looked up in a Services table. The only lock is that of a drainer, which counts the
// calls on a table so that they can be ended before what serves them stops.
package rpcserver
