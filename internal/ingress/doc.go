// Package ingress passes the ingress's table on: from the leader to the agents of ingress nodes, and from each agent to its proxy.
//
// The table has the sites, which are host names with their routes and certificates, and the backends, which are
// instances. A [Hub] holds a copy of it. Each follower gets the whole, and then only what changes, at its own pace.
//
// A barrier follows the same way. A proxy passes it once it has applied all that came before, and has no request left
// to the backends that it names. That is how a stop waits for requests, and how an ACME order waits for its challenge.
//
// The leader's side is in internal/server/ingress, and a node's in nodeagent/internal/proxy.
package ingress
