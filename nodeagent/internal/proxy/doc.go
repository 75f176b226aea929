// Package proxy is a node's side of the ingress: a helper process that serves the routes, and the agent's [Supervisor] of it.
//
//	leader ══ table ══▶ agent ══ table ══▶ proxy ◀── clients
//	       ◀═ traffic ═       ◀═ traffic ═   └─────▶ instances, through the router of the private network or at their nodes
//
// The proxy keeps its table while the agent or the leader is away. An agent of another build, or with other settings, has it
// start a successor, which inherits the listening sockets. The old one then serves the connections that it has, and ends with the last.
//
// A request is matched with a route (handler.go, path.go), and then sent to one of that route's instances (exchange.go).
// The table has one lock, which a request holds only for reading and only to choose (table.go).
package proxy
