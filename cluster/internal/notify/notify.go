// Package notify delivers the webhooks that wait in the store. One is deleted
// only after it has been taken, so a receiver may see it twice, and never misses it.
package notify

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

const (
	// answerPatience is how long a receiver has to answer one request.
	answerPatience = 10 * time.Second
	firstPause     = time.Second
	longestPause   = 5 * time.Minute
	// giveUpAfter is counted from the result that the webhook tells of.
	giveUpAfter = 24 * time.Hour
)

// A node dials nothing that its user did not name, so there is no proxy and no redirect.
var client = http.Client{
	Timeout:       answerPatience,
	Transport:     &http.Transport{DisableKeepAlives: true},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// line is one job's webhooks to one receiver. They go in order, and hold up no others.
type line struct {
	job store.JobKey
	url string
}

// Run delivers until the store's term ends.
func Run(st *store.Store, log *slog.Logger) error {
	ctx, feed := st.Term(), st.Feed()
	defer feed.Close()
	var senders sync.WaitGroup
	defer senders.Wait()

	busy, done := store.Set[line]{}, make(chan line)
	start := func(job *store.Job) {
		if job == nil {
			return
		}
		for _, notice := range job.Notices {
			if l := (line{job.Key, notice.Url}); !busy.Has(l) {
				busy.Add(l)
				senders.Go(func() {
					l.drain(st, log)
					select {
					case done <- l:
					case <-ctx.Done():
					}
				})
			}
		}
	}
	for {
		select {
		case <-feed.Wake():
			feed.Take(func(state *store.State, delta *store.Delta) {
				for key := range delta.Jobs {
					start(state.Job(key))
				}
			})
		case l := <-done:
			delete(busy, l)
			st.View(func(state *store.State) { start(state.Job(l.job)) })
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (l line) drain(st *store.Store, log *slog.Logger) {
	ctx := st.Term()
	for pause := firstPause; ctx.Err() == nil; {
		var body *pb.Notification
		st.View(func(state *store.State) { body = l.oldest(state) })
		if body == nil {
			return
		}
		err := post(ctx, l.url, body)
		switch expired := time.Since(body.Time.AsTime()) > giveUpAfter; {
		case err == nil || ctx.Err() != nil:
		case expired:
			l.tell(st, "a webhook was given up on after %s: %v", textfmt.Duration(giveUpAfter), err)
			err = nil
		case pause == firstPause:
			log.Warn("a webhook failed, and will be sent again", "job", l.job, "error", err)
			l.tell(st, "a webhook failed, and will be sent again: %v", err)
		}
		if err == nil && st.DropNotice(l.job, body.Id) == nil {
			pause = firstPause
			continue
		}
		loop.Sleep(ctx, pause)
		pause = min(2*pause, longestPause)
	}
}

func (l line) oldest(state *store.State) (oldest *pb.Notification) {
	job := state.Job(l.job)
	if job == nil {
		return nil
	}
	for _, notice := range job.Notices {
		if b := notice.Body; notice.Url == l.url && (oldest == nil ||
			cmp.Or(b.Time.AsTime().Compare(oldest.Time.AsTime()), cmp.Compare(b.Run.GetNumber(), oldest.Run.GetNumber())) < 0) {
			oldest = b
		}
	}
	return oldest
}

func (l line) tell(st *store.Store, format string, args ...any) {
	// It is only an event, and what stops it being written is reported elsewhere.
	_ = st.ChangeJob(func(state *store.State) (*store.Change, error) {
		c := state.Change(l.job, time.Now(), "")
		if state.Job(l.job) != nil {
			c.Log(pb.Event_job, format, args...)
		}
		return c, nil
	})
}

func post(ctx context.Context, to string, body *pb.Notification) error {
	text, err := protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}.Marshal(body)
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, to, bytes.NewReader(text))
	if err != nil {
		return errors.New("its url is not valid")
	}
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("Idempotency-Key", body.Id)
	response, err := client.Do(req)
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		return wrapped.Err // without the url, whose path is often a secret
	} else if err != nil {
		return err
	}
	if response.Body.Close(); response.StatusCode/100 != 2 {
		return fmt.Errorf("%s answered %s", req.URL.Host, textfmt.Clip(response.Status, 100))
	}
	return nil
}
