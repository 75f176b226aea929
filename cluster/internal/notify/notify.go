// Package notify delivers the webhooks that wait in the store. A webhook is deleted
// only after its receiver has accepted it, so a receiver may see one twice, and never misses one.
package notify

import (
	"cmp"
	"context"
	"log/slog"
	"net/url"
	"strings"
	"sync"
	"time"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/internal/health"
	"muster/pb"
	"muster/store"
)

const (
	// The pause after a failure doubles from firstRetry to longestRetry.
	firstRetry   = time.Second
	longestRetry = 5 * time.Minute
	// giveUpAfter is counted from the result that the webhook tells of.
	giveUpAfter = 24 * time.Hour
	// requestsAtOnce bounds the requests to one receiver, which thousands of jobs may share.
	requestsAtOnce = 4
)

// queue names one job's webhooks to one receiver, or with the zero key the cluster's. They are sent in order, and hold up no others.
type queue struct {
	job store.JobKey
	url string
}

// receiver is what the queues to one URL share.
type receiver struct {
	requests chan struct{} // holds a token for each request in flight
	queues   int
}

// notifier has one goroutine for each queue that is not empty.
type notifier struct {
	store *store.Store
	log   *slog.Logger

	senders sync.WaitGroup
	emptied chan queue // receives from each sender as it ends

	// Only Run's goroutine uses these.
	active    store.Set[queue]     // the queues that have a sender
	receivers map[string]*receiver // of those queues, by URL
}

// Run delivers webhooks until leadership ends.
func Run(st *store.Store, log *slog.Logger) error {
	ctx := st.Context()
	feed := st.JobFeed()
	defer feed.Close()
	n := &notifier{store: st, log: log, emptied: make(chan queue), active: store.Set[queue]{}, receivers: map[string]*receiver{}}
	defer n.senders.Wait()

	for {
		select {
		case <-feed.Wake():
			feed.Take(func(state *store.State, delta *store.Delta) {
				for key := range delta.Jobs {
					n.startSenders(ctx, state, key)
				}
				n.startSenders(ctx, state, store.JobKey{})
			})
		case q := <-n.emptied:
			n.deactivate(q)
			// A webhook may have been added since the sender last looked.
			st.View(func(state *store.State) { n.startSenders(ctx, state, q.job) })
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// startSenders starts a sender for each of a job's queues that lacks one.
func (n *notifier) startSenders(ctx context.Context, state *store.State, job store.JobKey) {
	for _, notice := range state.NoticesOf(job) {
		q := queue{job: job, url: notice.Url}
		if n.active.Has(q) {
			continue
		}
		to := n.activate(q)
		n.senders.Go(func() {
			n.sendAll(ctx, q, to)
			select {
			case n.emptied <- q:
			case <-ctx.Done():
			}
		})
	}
}

func (n *notifier) activate(q queue) *receiver {
	n.active.Add(q)
	if n.receivers[q.url] == nil {
		n.receivers[q.url] = &receiver{requests: make(chan struct{}, requestsAtOnce)}
	}
	n.receivers[q.url].queues++
	return n.receivers[q.url]
}

func (n *notifier) deactivate(q queue) {
	delete(n.active, q)
	n.receivers[q.url].queues--
	if n.receivers[q.url].queues == 0 {
		delete(n.receivers, q.url)
	}
}

// sendAll sends a queue's webhooks, oldest first, until none is left or ctx ends.
func (n *notifier) sendAll(ctx context.Context, q queue, to *receiver) {
	retry := firstRetry
	for ctx.Err() == nil {
		var notice *pb.Notice
		var consoleURL string
		n.store.View(func(state *store.State) {
			notice = q.oldest(state)
			consoleURL = health.Judge{State: state}.ConsoleURL()
		})
		if notice == nil {
			return
		}

		to.requests <- struct{}{} // All requests end with ctx.
		finished := n.send(ctx, q, complete(notice.Body, consoleURL), notice.Format, retry == firstRetry)
		<-to.requests
		if finished {
			if err := n.store.DropNotice(q.job, notice.Body.Id); err == nil {
				retry = firstRetry
				continue
			}
		}
		loop.Sleep(ctx, retry)
		retry = min(2*retry, longestRetry)
	}
}

// send tries to deliver one webhook. It reports whether that is finished with, because it was accepted or is too old.
func (n *notifier) send(ctx context.Context, q queue, body *pb.Notification, format pb.Notify_Format, firstTry bool) (finished bool) {
	err := post(ctx, q.url, body, format)
	if err == nil {
		return true
	}
	if ctx.Err() != nil {
		return false
	}

	if time.Since(body.Time.AsTime()) > giveUpAfter {
		n.logEvent(q.job, "a webhook was given up on after %s: %v", textfmt.Duration(giveUpAfter), withoutHost(err, q.url))
		return true
	}
	if firstTry {
		n.log.Warn("a webhook failed, and will be sent again", "job", q.job, "error", err)
		n.logEvent(q.job, "a webhook failed, and will be sent again: %v", withoutHost(err, q.url))
	}
	return false
}

// withoutHost returns the text of an error for an event, which a viewer may read. A receiver's secret may be its host's name.
func withoutHost(err error, address string) string {
	u, parseErr := url.Parse(address)
	if parseErr != nil || u.Hostname() == "" {
		return err.Error()
	}
	return strings.NewReplacer(u.Host, "the receiver", u.Hostname(), "the receiver").Replace(err.Error())
}

// logEvent adds an event to a job's history. A failure is ignored, because whatever causes it is reported elsewhere.
func (n *notifier) logEvent(job store.JobKey, format string, args ...any) {
	if job == (store.JobKey{}) {
		_ = n.store.Log(store.Attribution{Time: time.Now()}, format, args...)
		return
	}
	_ = n.store.ChangeJob(func(state *store.State) (*store.Change, error) {
		change := state.Change(job, time.Now(), "")
		if state.Job(job) != nil {
			change.Log(pb.Event_job, format, args...)
		}
		return change, nil
	})
}

// oldest returns the queue's next webhook, or nil if it is empty.
func (q queue) oldest(state *store.State) *pb.Notice {
	var oldest *pb.Notice
	for _, notice := range state.NoticesOf(q.job) {
		if notice.Url != q.url {
			continue
		}
		if oldest == nil || isOlder(notice.Body, oldest.Body) {
			oldest = notice
		}
	}
	return oldest
}

// isOlder orders webhooks by time, and then by the number of their run.
func isOlder(a, b *pb.Notification) bool {
	byTime := a.Time.AsTime().Compare(b.Time.AsTime())
	byRun := cmp.Compare(a.Run.GetNumber(), b.Run.GetNumber())
	return cmp.Or(byTime, byRun) < 0
}
