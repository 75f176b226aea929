package bench

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// Each page of the console is fetched whole, as a browser does, from a cluster
// of 10,000 simulated nodes that has one job of 10,000 allocs and 1,000 small ones.
func BenchmarkConsole(b *testing.B) {
	const nodes, allocs, smallJobs, fetches = 10_000, 10_000, 1000, 21
	address := rig.NewHost() + ":7480"
	c := newCluster(b, rig.Start(b, 1, slices.Concat(largeCapacity, []string{"--http", address})...))
	f := newFleet(c, nodes)
	c.submit(f.job("huge", allocs))
	for i := range smallJobs {
		c.submit(f.job(fmt.Sprint("small-", i), 1))
	}
	f.awaitHeld(allocs + smallJobs)
	f.reportRunning()
	c.awaitDeployed("huge")

	jar, _ := cookiejar.New(nil)
	browser := &http.Client{Jar: jar}
	_, code, _ := strings.Cut(strings.TrimSpace(c.Run("ui").Exits(0).Stdout), "#")
	signedIn, err := browser.PostForm("http://"+address+"/signin", url.Values{"code": {code}})
	expect.NoError(b, err)
	var session struct{ Key string }
	expect.NoError(b, json.NewDecoder(signedIn.Body).Decode(&session))
	signedIn.Body.Close()

	for _, page := range []struct{ name, path, shows string }{
		{"overview", "/", "All 10,001 nodes"},
		{"jobs", "/jobs", "of 1,001"},
		{"job", "/jobs/default/huge", "1–50 of 10,000"},
		{"job-last-page", "/jobs/default/huge?from=9950", "huge[9999]"},
		{"nodes", "/nodes?from=5000", "sim-05000"},
		{"node", "/nodes/sim-05000", "simulated"},
		{"events", "/events", "Next"},
		{"search", "/search?q=sim-0999", "sim-09990"},
	} {
		b.Run(page.name, func(b *testing.B) {
			var times []time.Duration
			var body []byte
			for range fetches {
				began := time.Now()
				request, err := http.NewRequestWithContext(b.Context(), http.MethodGet, "http://"+address+page.path, nil)
				expect.NoError(b, err)
				request.Header.Set("Muster-Session-Key", session.Key)
				response, err := browser.Do(request)
				expect.NoError(b, err)
				body, err = io.ReadAll(response.Body)
				response.Body.Close()
				expect.NoError(b, err)
				times = append(times, time.Since(began))
			}
			expect.Contains(b, string(body), page.shows)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(milliseconds(quantile(times, 0.5)), "median-ms")
			b.ReportMetric(milliseconds(quantile(times, 1)), "worst-ms")
			b.ReportMetric(float64(len(body))/1024, "KiB")
		})
	}
}
