package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// webhookReceiver records the webhooks that it is sent.
type webhookReceiver struct {
	url string

	mu  sync.Mutex
	got []*pb.Notification
}

// newWebhookReceiver starts a server that answers each request with the status that answer returns for it.
func newWebhookReceiver(t *testing.T, answer func(*http.Request) int) *webhookReceiver {
	r := &webhookReceiver{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		var n pb.Notification
		body, err := io.ReadAll(req.Body)
		if err != nil {
			return // The sender was killed.
		}
		err = protojson.Unmarshal(body, &n)
		if err != nil || n.Id == "" || req.Header.Get("Idempotency-Key") != n.Id {
			t.Errorf("a webhook came with %v and %s", req.Header, body)
		}
		r.mu.Lock()
		r.got = append(r.got, &n)
		r.mu.Unlock()
		w.WriteHeader(answer(req))
	}))
	t.Cleanup(server.Close)
	r.url = server.URL
	return r
}

// notifyBlock returns a notify block that sends to this receiver.
func (r *webhookReceiver) notifyBlock(on string) string {
	return fmt.Sprintf("notify {\nurl = %q\non = %q\n}\n", r.url, on)
}

func (r *webhookReceiver) all() []*pb.Notification {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.got)
}

func (r *webhookReceiver) await(t *testing.T, n int) []*pb.Notification {
	t.Helper()
	expect.Eventually(t, fmt.Sprintf("%d webhooks", n), func() bool { return len(r.all()) >= n })
	return r.all()
}

func TestWebhooksAreRetriedAndHoldUpNothing(t *testing.T) {
	t.Parallel()
	repaired := make(chan struct{})
	failures := newWebhookReceiver(t, func(*http.Request) int { return http.StatusNoContent })
	hanging := newWebhookReceiver(t, func(req *http.Request) int {
		<-req.Context().Done()
		return http.StatusOK
	})
	broken := newWebhookReceiver(t, func(*http.Request) int {
		select {
		case <-repaired:
			return http.StatusOK
		default:
			return http.StatusBadGateway
		}
	})
	c := rig.Start(t, 1)
	c.Submit(batch{
		name: "work", script: "exit $NOMAD_META_code",
		job: `parameterized { meta_required = ["code"] }` + "\n" + hanging.notifyBlock("any") + broken.notifyBlock("any") +
			failures.notifyBlock("failure"),
	}.String()).Exits(0)

	c.Run("trigger", "work", "--meta", "code=0").Exits(0)
	hanging.await(t, 1)
	c.Run("trigger", "work", "--meta", "code=6").Exits(6)
	if n := failures.await(t, 1)[0]; n.Job != "work" || n.Run.State != pb.Run_failed || n.Run.Results[0].GetExitCode() != 6 {
		t.Errorf("the receiver of failures got %v", n)
	}

	t.Log("what was not taken is sent again, also by the next leader")
	broken.await(t, 2)
	c.Run("events", "work").Exits(0, "will be sent again", "502 Bad Gateway")
	c.Nodes[0].Agent.Kill()
	close(repaired)
	c.Nodes[0].Start()
	expect.Eventually(t, "the second run's webhook", func() bool {
		return slices.ContainsFunc(broken.all(), func(n *pb.Notification) bool { return n.Run.Number == 2 })
	})
	got := broken.all()
	for _, n := range got {
		if (n.Id == got[0].Id) != (n.Run.Number == 1) {
			t.Errorf("want one id for each run, got %v and %v", got[0], n)
		}
	}

	t.Log("a deployment")
	c.AwaitConnected(c.Nodes...)
	c.Submit(job{name: "web", script: sleep, job: broken.notifyBlock("success")}.String()).Exits(0)
	expect.Eventually(t, "its webhook", func() bool {
		return slices.ContainsFunc(broken.all(), func(n *pb.Notification) bool {
			return n.Deployment.GetState() == pb.Deployment_succeeded
		})
	})
}

func TestARunThatDoesNotStartSendsAFailureWebhook(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	failures := newWebhookReceiver(t, func(*http.Request) int { return http.StatusNoContent })
	c.Run("node", "cordon", c.Nodes[0].Name).Exits(0)
	c.Submit(batch{
		name:   "backup",
		script: "true",
		job:    "periodic {\ncron = \"@every 1s\"\noverlap = \"skip\"\n}\n" + failures.notifyBlock("failure"),
	}.String()).Exits(0)
	got := failures.await(t, 2)
	expect.Contains(t, fmt.Sprint(got[0].Run.State, got[0].Run.Cause), "skipped", "was still live")
	expect.Contains(t, fmt.Sprint(got[1].Run.State, got[1].Run.Cause), "pending", "not started by the next due time", "cordoned")
}
