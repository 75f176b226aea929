package web

import (
	"context"
	"encoding/json"
	"fmt"
	"html/template"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/loop"
	"muster/pb"
)

const eventStreamType = "text/event-stream"

// These are the events of a page's stream, which static/live.js receives.
const (
	eventPage      = "page"      // The page differs from the last one, and the data is its main part.
	eventSame      = "same"      // The leader has answered, and nothing differs.
	eventStale     = "stale"     // There is no leader to ask.
	eventSignedOut = "signedout" // The session has ended, and so does the stream.
)

const (
	// After a render, a stream pauses for pauseFactor times as long as the render
	// took, and at least for minPause. That keeps watchers from loading a busy cluster.
	minPause    = 250 * time.Millisecond
	pauseFactor = 10
	// refreshInterval is when a page is rendered again with no change of the stored
	// state, for things such as a member's health. It is also the longest pause.
	refreshInterval = 10 * time.Second
	// pingInterval is the longest that a stream is silent while the leader answers. The script takes three times that for a hang.
	pingInterval = 2500 * time.Millisecond
)

// onceHeader asks for one event, and not for a stream.
const onceHeader = "Muster-Once"

// streamPage renders a page after each change in the cluster, and sends the
// result as a server-sent event. A slow client gets the newest page when it is
// ready for one, and none of those in between.
func (r *request) streamPage(w http.ResponseWriter, build pageBuilder) {
	startStream(w, eventStreamType)

	var lastSent template.HTML
	var rendered time.Time
	seen := &pb.ChangeMark{} // The empty mark matches no state, so the first wait returns at once.
	var pause time.Duration
	for r.ctx.Err() == nil {
		changed := false
		if rest := pause - time.Since(rendered); rest > pingInterval {
			loop.Sleep(r.ctx, pingInterval)
		} else {
			loop.Sleep(r.ctx, rest)
			seen, changed = r.awaitChange(seen, pingInterval-max(0, rest))
		}

		event := eventSame
		var err error
		if changed || time.Since(rendered) >= refreshInterval {
			began := time.Now()
			var layout layoutView
			layout, err = r.render(build)
			rendered = time.Now()
			pause = min(max(minPause, pauseFactor*time.Since(began)), refreshInterval)
			if layout.Main != lastSent && !isLeaderUnreachable(err) {
				event, lastSent = eventPage, layout.Main
			}
		} else {
			err = r.ping()
		}

		switch {
		case r.ctx.Err() != nil:
			continue // The page that has been made is only about that.
		case status.Code(err) == codes.Unauthenticated:
			_ = sendEvent(w, eventSignedOut, "")
			return
		case isLeaderUnreachable(err):
			// The page is rendered as soon as there is a leader, even if nothing has changed.
			event, seen, rendered = eventStale, &pb.ChangeMark{}, time.Time{}
			loop.Sleep(r.ctx, minPause)
		}
		var data template.HTML
		if event == eventPage {
			data = lastSent
		}
		if err := sendEvent(w, event, data); err != nil || r.httpRequest.Header.Get(onceHeader) != "" {
			return
		}
	}

	// If the client is still there, it is the session that has ended.
	if r.httpRequest.Context().Err() == nil {
		_ = sendEvent(w, eventSignedOut, "")
	}
}

// sendEvent sends html as a JSON string, since an event's data must be one line.
func sendEvent(w http.ResponseWriter, event string, html template.HTML) error {
	fmt.Fprintf(w, "event: %s\ndata: ", event)
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(html) // If a write fails, so does the flush.
	fmt.Fprintln(w)
	return http.NewResponseController(w).Flush()
}

// ping asks the leader something that costs it little.
func (r *request) ping() error {
	r, cancel := r.withCallTimeout()
	defer cancel()
	return r.loadUser()
}

// awaitChange waits until the cluster's state differs from seen, and returns the new mark. It returns
// seen after the timeout, and on any error, which the call that follows will meet too.
func (r *request) awaitChange(seen *pb.ChangeMark, timeout time.Duration) (_ *pb.ChangeMark, changed bool) {
	ctx, cancel := context.WithTimeout(r.ctx, max(timeout, minPause))
	defer cancel()
	next, err := r.views.AwaitChange(ctx, seen)
	if err != nil {
		return seen, false
	}
	return next, true
}
