package e2e

import (
	"fmt"
	"html"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// watchedCluster is a cluster with every place that shows a problem.
type watchedCluster struct {
	*rig.Cluster
	t        *testing.T
	node     httpNode
	console  *consoleSession
	webhooks *webhookReceiver
}

func startWatchedCluster(t *testing.T, flags ...string) watchedCluster {
	host := rig.NewHost()
	c := rig.Start(t, 1, append(flags, "--http", host+":7480")...)
	webhooks := newWebhookReceiver(t, func(*http.Request) int { return http.StatusNoContent })
	c.Run("cluster", "set", "notify_url="+webhooks.url+"/Secret").Exits(0)
	return watchedCluster{
		Cluster:  c,
		t:        t,
		node:     httpNode{Node: c.Nodes[0], t: t, url: "http://" + host + ":7480", token: tokenFor(c, "viewer")},
		console:  signInByLink(t, signInLink(c)),
		webhooks: webhooks,
	}
}

// problems returns what `muster problems` lists, and checks its exit code.
func (c watchedCluster) problems(args ...string) []*pb.Problem {
	c.t.Helper()
	result := c.Run(append([]string{"problems", "--json"}, args...)...)
	var list pb.ListProblemsResponse
	expect.NoError(c.t, protojson.Unmarshal([]byte(result.Stdout), &list))
	result.Exits(min(1, len(list.Problems)))
	return list.Problems
}

// toggle is a file by which a test has tasks fail.
type toggle struct {
	t    *testing.T
	path string
}

func newToggle(t *testing.T) toggle {
	return toggle{t: t, path: filepath.Join(rig.TempDir(t), "broken")}
}
func (s toggle) on()  { expect.NoError(s.t, os.WriteFile(s.path, nil, 0o644)) }
func (s toggle) off() { expect.NoError(s.t, os.Remove(s.path)) }

// crashesWhileOn returns a script that runs until the toggle is on.
func (s toggle) crashesWhileOn() string {
	return "for i in $(seq 6000); do test -e " + s.path + " && exit 7; sleep 0.1; done"
}

// problemCase brings on one kind of problem, of the job web or of the node b.
type problemCase struct {
	kind  pb.Problem_Kind
	cause string
	// isOfNode says that the problem is the node's, and flags are the leader's.
	isOfNode bool
	flags    []string
	// isResult says that a run's or a deployment's own webhook tells of it, and none of its end.
	isResult bool
	begin    func(c watchedCluster) (end func())
}

func problemCases() []problemCase {
	const neverRestarts = "restart {\nattempts = 0\nmode = \"fail\"\n}"
	addWorker := func(c watchedCluster) *rig.Node {
		return c.Add("--join", tokenFor(c.Cluster, "worker"), "--node-timeout", "2s")
	}
	stop := func(c watchedCluster) func() { return func() { c.Run("stop", "web").Exits(0) } }

	return []problemCase{
		{kind: pb.Problem_crash_loop, cause: "exited with code 7", begin: func(c watchedCluster) func() {
			broken := newToggle(c.t)
			c.Submit(job{name: "web", script: broken.crashesWhileOn(), group: "restart {\nattempts = 1000\ndelay = \"1s\"\n}"}.String()).Exits(0)
			broken.on()
			return broken.off
		}},
		{kind: pb.Problem_failing_check, cause: "the database is away", begin: func(c watchedCluster) func() {
			broken := newToggle(c.t)
			check := fmt.Sprintf("service {\ncheck {\ntype = \"script\"\ncommand = \"sh\"\ninterval = \"200ms\"\ntimeout = \"30s\"\n"+
				"args = [\"-c\", \"test ! -e %s || { echo the database is away; exit 2; }\"]\n}\n}", broken.path)
			c.Submit(job{name: "web", script: sleep, task: check}.String()).Exits(0)
			broken.on()
			return broken.off
		}},
		{kind: pb.Problem_missing_copies, cause: "cordoned", begin: func(c watchedCluster) func() {
			c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
			c.Run("node", "cordon", "a").Exits(0)
			c.Run("scale", "web", "2", "--detach").Exits(0)
			return func() { c.Run("node", "undrain", "a").Exits(0) }
		}},
		{kind: pb.Problem_out_of_touch, cause: "node b is silent", begin: func(c watchedCluster) func() {
			n := addWorker(c)
			group := constraint("node.unique.name", "b") + "disconnect {\nlost_after = \"1h\"\nreplace = false\n}"
			c.Submit(job{name: "web", script: sleep, group: group}.String()).Exits(0)
			n.Agent.Kill()
			return n.Start
		}},
		{kind: pb.Problem_failed_canary, cause: "exited with code 3", isResult: true, begin: func(c watchedCluster) func() {
			update := "canary = 1\nmin_healthy_time = \"2s\""
			c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
			c.Submit(job{name: "web", script: "exit 3", update: update, group: neverRestarts}.String()).Exits(1)
			return func() { c.Run("revert", "web", "0").Exits(0) }
		}},
		{kind: pb.Problem_failed_rollout, cause: "exited with code 3", isResult: true, begin: func(c watchedCluster) func() {
			c.Submit(job{name: "web", script: "exit 3", update: `min_healthy_time = "2s"`, group: neverRestarts}.String()).Exits(1)
			return func() { c.Submit(job{name: "web", script: sleep}.String()).Exits(0) }
		}},
		{kind: pb.Problem_failed_run, cause: "exited with code 7", isResult: true, begin: func(c watchedCluster) func() {
			broken := newToggle(c.t)
			broken.on()
			c.Submit(batch{name: "web", script: "test ! -e " + broken.path + " || exit 7"}.String()).Exits(7)
			return func() {
				broken.off()
				c.Run("trigger", "web").Exits(0)
			}
		}},
		{kind: pb.Problem_hung_run, cause: "run past the next due time", begin: func(c watchedCluster) func() {
			c.Submit(batch{name: "web", script: sleep, job: everySecond(`overlap = "skip"`)}.String()).Exits(0)
			return stop(c)
		}},
		{kind: pb.Problem_skipped_run, cause: "was still live", isResult: true, begin: func(c watchedCluster) func() {
			wait, open := gate(c.t)
			c.Submit(batch{name: "web", script: wait, job: everySecond(`overlap = "skip"`)}.String()).Exits(0)
			return open
		}},
		{kind: pb.Problem_overdue_run, cause: "cordoned", isResult: true, begin: func(c watchedCluster) func() {
			c.Run("node", "cordon", "a").Exits(0)
			c.Submit(batch{name: "web", script: "true", job: everySecond(`overlap = "skip"`)}.String()).Exits(0)
			return func() { c.Run("node", "undrain", "a").Exits(0) }
		}},
		{kind: pb.Problem_waiting_run, cause: "rules out", begin: func(c watchedCluster) func() {
			c.Submit(batch{name: "web", script: "true", job: constraint("meta.gpu", "yes")}.String(), "--detach").Exits(0)
			return stop(c)
		}},

		{kind: pb.Problem_node_down, cause: "no heartbeat", isOfNode: true, begin: func(c watchedCluster) func() {
			n := addWorker(c)
			n.Agent.Kill()
			return n.Start
		}},
		{kind: pb.Problem_disk, cause: "disk", isOfNode: true, begin: func(c watchedCluster) func() {
			return addWithDisk(c.Cluster, (*rig.Node).OwnDisk, "--join", tokenFor(c.Cluster, "worker")).FillDisk()
		}},
		{
			kind: pb.Problem_certificate, cause: "node.json", isOfNode: true, flags: []string{"--cert-lifetime", "6s"},
			begin: func(c watchedCluster) func() {
				// No file can be renamed to the name of a directory.
				identity := filepath.Join(addWorker(c).Dir, "node.json")
				expect.Eventually(c.t, "a directory in the identity's place", func() bool {
					return os.Remove(identity) == nil && os.Mkdir(identity, 0o700) == nil
				})
				return func() { expect.NoError(c.t, os.Remove(identity)) }
			},
		},
	}
}

func TestEachProblemShowsEverywhereWithOneCauseUntilItEnds(t *testing.T) {
	t.Parallel()
	for _, test := range problemCases() {
		t.Run(test.kind.String(), func(t *testing.T) {
			t.Parallel()
			c := startWatchedCluster(t, test.flags...)
			c.Run("problems").Exits(0, "Nothing is wrong")
			isIt := func(p *pb.Problem) bool { return p.Kind == test.kind && strings.Contains(p.Cause, test.cause) }
			commands, pages := [][]string{{"why", "web"}, {"status", "web"}}, []string{"/", "/jobs/default/web"}
			labels := `job_name="web", kind="%s", namespace="default", node=""`
			if test.isOfNode {
				commands, pages = [][]string{{"node", "status", "b"}}, []string{"/", "/nodes/b"}
				labels = `job_name="", kind="%s", namespace="", node="b"`
			}
			hasMetric := func() bool {
				for series := range c.node.scrape() {
					if strings.HasPrefix(series, "muster_problems{"+fmt.Sprintf(labels, test.kind)) {
						return true
					}
				}
				return false
			}

			end := test.begin(c)
			expect.Eventually(t, "a webhook", func() bool {
				return slices.ContainsFunc(c.webhooks.all(), func(n *pb.Notification) bool {
					return slices.ContainsFunc(n.Problems, isIt) && strings.Contains(n.Text, test.cause)
				})
			})
			problems := c.problems()
			i := slices.IndexFunc(problems, isIt)
			if i < 0 {
				t.Fatalf("the problems are %v", problems)
			}
			p := problems[i]
			if p.Since == nil || p.Cure == "" || !strings.HasPrefix(p.Link, c.node.url+"/") {
				t.Errorf("the problem lacks a time, a cure or a link: %v", p)
			}
			c.console.get(strings.TrimPrefix(p.Link, c.node.url)).wantStatus(http.StatusOK)
			c.Run("problems").Exits(1, p.Cause, test.kind.String())
			for _, command := range commands {
				c.Run(command...).Exits(0, p.Cause)
			}
			for _, page := range pages {
				_, listed, _ := strings.Cut(c.console.get(page).wantStatus(http.StatusOK).body, `id="problems"`)
				expect.Contains(t, html.UnescapeString(listed), p.Cause)
			}
			if !hasMetric() {
				t.Error("it has no metric")
			}

			end()
			expect.Eventually(t, "the problem to end", func() bool { return len(c.problems()) == 0 && !hasMetric() })
			expect.Eventually(t, "the console to be clear", func() bool { return strings.Contains(c.console.get("/").body, "Nothing is wrong") })
			if !test.isResult {
				expect.Eventually(t, "the webhook of its end", func() bool {
					return slices.ContainsFunc(c.webhooks.all(), func(n *pb.Notification) bool {
						return n.Health.GetRecovered() && slices.ContainsFunc(n.Health.Ended, isIt)
					})
				})
			}
		})
	}
}

func TestAServiceThatWasHealthyIsSeenToBeDownAndToldOfOnce(t *testing.T) {
	t.Parallel()
	c := startWatchedCluster(t)
	texts := make(chan string, 100)
	chat := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		texts <- string(body)
	}))
	defer chat.Close()
	broken := newToggle(t)
	c.Submit(job{
		name:   "<!channel>",
		count:  3,
		script: `test $NOMAD_ALLOC_INDEX = 0 || ` + sleep + "; " + broken.crashesWhileOn(),
		job:    fmt.Sprintf("notify {\nurl = %q\non = \"failure\"\nformat = \"text\"\n}", chat.URL),
		group:  "restart {\ndelay = \"30m\"\ninterval = \"24h\"\n}\nservice {\nname = \"api\"\n}",
	}.String()).Exits(0)
	const name = "<!channel>"
	c.Run("service", "list").Exits(0, "3 of 3")

	broken.on()
	c.webhooks.await(t, 1)
	c.Run("status", name).Exits(0, "2 of 3 allocs running, 2 healthy", "exited with code 7; restarting in 3")
	c.Run("status").Exits(0, "2/3", "crashing: exited with code 7")
	c.Run("service", "list").Exits(0, "2 of 3")
	c.Run("events", name).Exits(0, "crashed "+name+"[0] on a: exited with code 7", "unhealthy: "+name+"[0] on a has crashed")
	c.node.awaitMetric(`muster_job_allocs_healthy{job_name="<!channel>", namespace="default"}`, equals(2))
	expect.Eventually(t, "the chat's webhook", func() bool { return len(texts) > 0 })
	expect.Contains(t, <-texts, `{"text":"\u0026lt;!channel\u0026gt;[0] on a has crashed: exited with code 7\nCure: `)

	t.Log("the next leader knows what has been told")
	before := c.problems()[0]
	c.Nodes[0].Stop()
	c.Nodes[0].Start()
	c.AwaitConnected(c.Nodes...)
	if after := c.problems(name)[0]; after.Since.AsTime() != before.Since.AsTime() || after.RetryAt.AsTime() != before.RetryAt.AsTime() {
		t.Errorf("the problem was %v, and is %v", before, after)
	}
	broken.off()
	c.Run("restart", name).Exits(0)
	expect.Eventually(t, "the recovery", func() bool { return len(texts) > 0 })
	expect.Contains(t, <-texts, "has recovered")
	if events := c.Run("events", name).Exits(0, "recovered, after").Stdout; strings.Count(events, "crashed ") != 1 {
		t.Errorf("the crash is not logged once:\n%s", events)
	}

	t.Log("what has ended is set apart, and is no problem")
	status := c.Run("status", name).Exits(0, "3 healthy", "ENDED").Stdout
	if live, _, _ := strings.Cut(status, "ENDED"); strings.Contains(live, "code 7") || strings.Contains(c.Run("why", name).Stdout, "code 7") {
		t.Errorf("the old crash is shown as current:\n%s", status)
	}
	if shown := c.Run("cluster", "status").Exits(0, "notify_url=http://").Stdout + c.Run("events").Stdout; strings.Contains(shown, "Secret") {
		t.Errorf("the webhook's path is shown:\n%s", shown)
	}
}

func TestAServiceWithNoInstanceStaysListed(t *testing.T) {
	t.Parallel()
	c := startWatchedCluster(t)
	c.Run("node", "cordon", "a").Exits(0)
	c.Submit(job{name: "web", count: 2, script: sleep, group: "service {\nname = \"api\"\n}"}.String()).Exits(3)
	c.Run("service", "list").Exits(0, "api", "0 of 2")
	c.console.get("/services").wantStatus(http.StatusOK, "0 of 2 healthy")
	c.console.get("/services/default/api").wantStatus(http.StatusOK, "No alloc offers it now")
	if listed := c.node.wantResponse("GET /v1/services", "", http.StatusOK); strings.Contains(listed, "api") {
		t.Errorf("Nomad's clients are told of it: %s", listed)
	}
}

func TestACrashLoopsEventsAreBounded(t *testing.T) {
	t.Parallel()
	c := startWatchedCluster(t)
	c.Submit(job{name: "web", script: "exit 1", group: "restart {\nattempts = 1000\ndelay = \"0s\"\n}"}.String(), "--detach").Exits(0)
	c.node.awaitMetric(`muster_job_restarts_total{job_name="web", namespace="default"}`, func(n float64) bool { return n >= 100 })
	events := c.Run("events", "web").Exits(0, "the last of").Stdout
	if crashes := strings.Count(events, "crashed web[0]"); crashes > 12 {
		t.Errorf("100 crashes have made %d events:\n%s", crashes, events)
	}
}

func TestAHungRunThatFailsIsNoRecovery(t *testing.T) {
	t.Parallel()
	c := startWatchedCluster(t)
	wait, open := gate(t)
	broken := newToggle(t)
	broken.on()
	c.Submit(batch{name: "web", script: wait + "; test ! -e " + broken.path, job: everySecond(`overlap = "skip"`)}.String()).Exits(0)
	hasTold := func(match func(*pb.Notification) bool) func() bool {
		return func() bool { return slices.ContainsFunc(c.webhooks.all(), match) }
	}
	expect.Eventually(t, "a webhook of the hung run", hasTold(func(n *pb.Notification) bool { return n.Health != nil }))

	open()
	hasRecovered := hasTold(func(n *pb.Notification) bool { return n.Health.GetRecovered() })
	// Six runs, a second apart, outlast the time that a change of health must last.
	expect.Eventually(t, "six failures", func() bool {
		return len(slices.DeleteFunc(c.webhooks.all(), func(n *pb.Notification) bool { return n.Run.GetState() != pb.Run_failed })) >= 6
	})
	if hasRecovered() {
		t.Error("a job that fails is said to have recovered")
	}
	broken.off()
	expect.Eventually(t, "the recovery", hasRecovered)
}

func TestADeadReceiverOfTheClusterCostsAJobNoneOfItsOwnWebhooks(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	dead := newWebhookReceiver(t, func(*http.Request) int { return http.StatusBadGateway })
	own := newWebhookReceiver(t, func(*http.Request) int { return http.StatusNoContent })
	c.Run("cluster", "set", "notify_url="+dead.url, "notify_on=any").Exits(0)
	c.Submit(batch{name: "web", script: "true", job: "parameterized {}\n" + own.notifyBlock("any")}.String()).Exits(0)
	const runs = 110
	for i := range runs {
		_, err := c.Nodes[0].Control().TriggerJob(t.Context(), &pb.TriggerJobRequest{Job: &pb.JobRef{Name: "web"}})
		expect.NoError(t, err)
		if i%50 == 49 {
			own.await(t, i+1)
		}
	}
	own.await(t, runs)
}
