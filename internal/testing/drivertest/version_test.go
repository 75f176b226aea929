package drivertest

import (
	"context"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"muster/internal/testing/rig"
)

// versionedEngine stands before a real engine, and passes for one that speaks a single version of the API.
type versionedEngine struct {
	version atomic.Value // a string
	proxy   *httputil.ReverseProxy
}

var versionInPath = regexp.MustCompile(`^/v([0-9.]+)`)

func newVersionedEngine(e *rig.Engine, version string) *versionedEngine {
	v := &versionedEngine{proxy: httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "engine"})}
	v.version.Store(version)
	v.proxy.Transport = &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return e.Client.Dialer()(ctx) },
	}
	v.proxy.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
	v.proxy.ModifyResponse = func(response *http.Response) error {
		response.Header.Set("Api-Version", v.version.Load().(string))
		return nil
	}
	return v
}

func (v *versionedEngine) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if asked := versionInPath.FindStringSubmatch(r.URL.Path); asked != nil {
		if asked[1] != v.version.Load() {
			http.Error(w, "client version "+asked[1]+" is not supported", http.StatusBadRequest)
			return
		}
		r.URL.Path = strings.TrimPrefix(r.URL.Path, asked[0])
	}
	v.proxy.ServeHTTP(w, r)
}

func TestTheEngineIsUpgradedAndDowngradedUnderTheAgent(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	e.Start()
	front := newVersionedEngine(e, "1.41")
	e.Interpose(front)
	c := e.Cluster(1)

	for _, version := range []string{"1.44", "1.40"} {
		j := runService(t, c, "", task{
			driver: docker, settings: `kill_timeout = "1m"`, script: `trap 'echo farewell; exit' TERM; echo ready; sleep 900 & wait`,
		})
		j.awaitLog("ready")
		front.version.Store(version)
		j.stop()
		j.awaitLog("farewell")
		runBatch(t, c, "", task{driver: docker, script: "echo ran"}).Exits(0, "ran")
	}
}
