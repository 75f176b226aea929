package proxy

import (
	"net/url"
	"testing"

	"muster/internal/testing/expect"
	"muster/pb"
)

func TestAPathIsRefusedUnlessEveryReadingOfItHasOneRoute(t *testing.T) {
	routes := newTable(setup{})
	routes.apply(&pb.IngressUpdate{Ends: true, Sites: []*pb.Site{
		{Host: "a.example", Routes: []*pb.Route{{Path: "/api", Settled: true}, {Path: "/api/v2", Settled: true}, {Path: "/api/new"}, {Path: "/new"}}},
		{Host: "*.example", Routes: []*pb.Route{{Path: "/static"}}},
	}})
	const none, refused = "none", "refused"
	for target, want := range map[string]string{
		"/api":                "/api",
		"/api/":               "/api",
		"/api/v2/x":           "/api/v2",
		"/api/new":            "/api",
		"/new":                "/new",
		"/api/v22":            "/api",
		"/%61pi/x":            "/api",
		"/api/a%2Fb":          "/api",
		"/api/..x/.y?to=../z": "/api",
		"/static/a.css":       "/static",
		"/":                   none,
		"/apiary":             none,
		"*":                   refused,
		"/api/..":             refused,
		"/api/./v2":           refused,
		"/api/%2E%2e/x":       refused,
		"/api/..%2fx":         refused,
		"/api/..%5Cx":         refused,
		"/api/..;a/x":         refused,
		"/api%2Fx":            refused,
		"/api/v2%2Fx":         refused,
	} {
		u, err := url.ParseRequestURI(target)
		expect.NoError(t, err)
		got := none
		if found, ok := match(routes.sitesFor("a.example"), u); !ok {
			got = refused
		} else if found != nil {
			got = found.Path
		}
		if got != want {
			t.Errorf("%s: want %s, got %s", target, want, got)
		}
	}
}
