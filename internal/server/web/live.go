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
	eventSame      = "same"      // The page was rendered again, and nothing differs.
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
)

// streamPage renders a page after each change in the cluster, and sends the
// result as a server-sent event. A slow client gets the newest page when it is
// ready for one, and none of those in between.
func (r *request) streamPage(w http.ResponseWriter, build pageBuilder) {
	startStream(w, eventStreamType)

	var lastSent template.HTML
	seen := &pb.ChangeMark{} // The empty mark matches no state, so the first wait returns at once.
	for r.ctx.Err() == nil {
		seen = r.awaitChange(seen)
		began := time.Now()
		layout, err := r.render(build)
		pause := min(max(minPause, pauseFactor*time.Since(began)), refreshInterval)

		var sendErr error
		switch {
		case status.Code(err) == codes.Unauthenticated:
			_ = sendEvent(w, eventSignedOut, "")
			return
		case isLeaderUnreachable(err):
			// The page is rendered as soon as there is a leader, even if nothing has changed.
			seen = &pb.ChangeMark{}
			pause = minPause
			sendErr = sendEvent(w, eventStale, "")
		case layout.Main == lastSent:
			sendErr = sendEvent(w, eventSame, "")
		default:
			lastSent = layout.Main
			sendErr = sendEvent(w, eventPage, layout.Main)
		}
		if sendErr != nil {
			return
		}
		loop.Sleep(r.ctx, pause)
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

// awaitChange waits until the cluster's state differs from seen, and returns the
// new mark. It returns seen after refreshInterval, and on any error, which the
// render that follows will meet too.
func (r *request) awaitChange(seen *pb.ChangeMark) *pb.ChangeMark {
	ctx, cancel := context.WithTimeout(r.ctx, refreshInterval)
	defer cancel()
	next, err := r.views.AwaitChange(ctx, seen)
	if err != nil {
		return seen
	}
	return next
}
