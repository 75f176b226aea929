// Package httpapi is a node's HTTP server. It knows the cluster as any other
// client does: through gRPC, with the token that its own caller has shown. So it
// holds no state and no rights, and the leader authorizes every call.
//
// It serves:
//
//	/api/v1/           the control API as JSON (gateway.go)
//	/v1/               the part of Nomad's API by which proxies find services (nomad.go)
//	/metrics           the node's metrics (monitoring.go)
//	/healthz, /readyz  probes, which need no token (monitoring.go)
//	any other path     the console, which is [Config.Console]
//
// # Adding a route
//
// The routes under /api/v1/ are generated. Add the call to pb/control.proto and
// its route to pb/http.yaml, and run `task generate`. That writes the handlers in
// ./pb and the OpenAPI file. A test fails for a call that has no route.
//
// Any other route is a [handler] that newRouter lists in routes.go. Wrap it in
// [requireToken], and make its gRPC calls with the request's context, which then
// carries the token. To refuse a request, return a gRPC status or a
// [requestErrorf] before writing anything, and [writeError] makes the answer.
package httpapi
