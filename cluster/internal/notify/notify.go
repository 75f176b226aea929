// Package notify delivers the webhooks that wait in the store. A webhook is deleted
// only after its receiver has accepted it, so a receiver may see one twice, and never misses one.
package notify

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

const (
	// The pause after a failure doubles from firstRetry to longestRetry.
	firstRetry   = time.Second
	longestRetry = 5 * time.Minute
	// giveUpAfter is counted from the result that the webhook tells of.
	giveUpAfter = 24 * time.Hour
)

// queue names one job's webhooks to one receiver. They are sent in order, and hold up no others.
type queue struct {
	job store.JobKey
	url string
}

// notifier has one goroutine for each queue that is not empty.
type notifier struct {
	store *store.Store
	log   *slog.Logger

	senders sync.WaitGroup
	active  store.Set[queue] // the queues that have a sender; only Run's goroutine uses it
	emptied chan queue       // receives from each sender as it ends
}

// Run delivers webhooks until leadership ends.
func Run(st *store.Store, log *slog.Logger) error {
	ctx := st.Context()
	feed := st.Feed()
	defer feed.Close()
	n := &notifier{store: st, log: log, active: store.Set[queue]{}, emptied: make(chan queue)}
	defer n.senders.Wait()

	for {
		select {
		case <-feed.Wake():
			feed.Take(func(state *store.State, delta *store.Delta) {
				for key := range delta.Jobs {
					n.startSenders(ctx, state.Job(key))
				}
			})
		case q := <-n.emptied:
			delete(n.active, q)
			// A webhook may have been added since the sender last looked.
			st.View(func(state *store.State) { n.startSenders(ctx, state.Job(q.job)) })
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// startSenders starts a sender for each of a job's queues that lacks one. The job may be nil.
func (n *notifier) startSenders(ctx context.Context, job *store.Job) {
	if job == nil {
		return
	}
	for _, notice := range job.Notices {
		q := queue{job: job.Key, url: notice.Url}
		if n.active.Has(q) {
			continue
		}
		n.active.Add(q)
		n.senders.Go(func() {
			n.sendAll(ctx, q)
			select {
			case n.emptied <- q:
			case <-ctx.Done():
			}
		})
	}
}

// sendAll sends a queue's webhooks, oldest first, until none is left or ctx ends.
func (n *notifier) sendAll(ctx context.Context, q queue) {
	retry := firstRetry
	for ctx.Err() == nil {
		var body *pb.Notification
		n.store.View(func(state *store.State) { body = q.oldest(state) })
		if body == nil {
			return
		}

		finished := n.send(ctx, q, body, retry == firstRetry)
		if finished {
			if err := n.store.DropNotice(q.job, body.Id); err == nil {
				retry = firstRetry
				continue
			}
		}
		loop.Sleep(ctx, retry)
		retry = min(2*retry, longestRetry)
	}
}

// send tries to deliver one webhook. It reports whether that is finished with, because it was accepted or is too old.
func (n *notifier) send(ctx context.Context, q queue, body *pb.Notification, firstTry bool) (finished bool) {
	err := post(ctx, q.url, body)
	if err == nil {
		return true
	}
	if ctx.Err() != nil {
		return false
	}

	if time.Since(body.Time.AsTime()) > giveUpAfter {
		n.logEvent(q.job, "a webhook was given up on after %s: %v", textfmt.Duration(giveUpAfter), err)
		return true
	}
	if firstTry {
		n.log.Warn("a webhook failed, and will be sent again", "job", q.job, "error", err)
		n.logEvent(q.job, "a webhook failed, and will be sent again: %v", err)
	}
	return false
}

// logEvent adds an event to a job's history. A failure is ignored, because whatever causes it is reported elsewhere.
func (n *notifier) logEvent(job store.JobKey, format string, args ...any) {
	_ = n.store.ChangeJob(func(state *store.State) (*store.Change, error) {
		change := state.Change(job, time.Now(), "")
		if state.Job(job) != nil {
			change.Log(pb.Event_job, format, args...)
		}
		return change, nil
	})
}

// oldest returns the queue's next webhook, or nil if it is empty.
func (q queue) oldest(state *store.State) *pb.Notification {
	job := state.Job(q.job)
	if job == nil {
		return nil
	}

	var oldest *pb.Notification
	for _, notice := range job.Notices {
		if notice.Url != q.url {
			continue
		}
		if oldest == nil || isOlder(notice.Body, oldest) {
			oldest = notice.Body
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
