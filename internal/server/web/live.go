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

const eventStream = "text/event-stream"

const (
	// A page is rendered again no sooner than this, nor than restFactor times
	// what the last one took, so that a busy cluster is not also busy being watched.
	leastRest  = 250 * time.Millisecond
	restFactor = 10
	// refresh is for what moves with no change of state, such as a member's health.
	refresh = 10 * time.Second
)

// follow answers a page's own address with server-sent events:
//
//	page       its main part, whenever that differs from the last
//	stale      there is no leader to ask
//	same       there is, and nothing differs
//	signedout  the last one
//
// A slow client is sent the newest page when it is ready, and none in between.
func (v *visit) follow(w http.ResponseWriter, build builder) {
	w.Header().Set("Content-Type", eventStream)
	w.Header().Set("X-Accel-Buffering", "no")
	send := func(event string, data template.HTML) error {
		fmt.Fprintf(w, "event: %s\ndata: ", event)
		line := json.NewEncoder(w)
		line.SetEscapeHTML(false)
		_ = line.Encode(data) // Flush reports it
		fmt.Fprintln(w)
		return http.NewResponseController(w).Flush()
	}
	var shown template.HTML
	for seen := (&pb.ChangeMark{}); v.ctx.Err() == nil; {
		seen = v.awaitChange(seen)
		began := time.Now()
		f, err := v.render(build)
		rest := min(max(leastRest, restFactor*time.Since(began)), refresh)
		switch {
		case status.Code(err) == codes.Unauthenticated:
			_ = send("signedout", "")
			return
		case unreachable(err):
			seen, rest, err = &pb.ChangeMark{}, leastRest, send("stale", "")
		case f.Main == shown:
			err = send("same", "")
		default:
			shown, err = f.Main, send("page", f.Main)
		}
		if err != nil {
			return
		}
		loop.Sleep(v.ctx, rest)
	}
	if v.request.Context().Err() == nil { // it is the session that has ended
		_ = send("signedout", "")
	}
}

// awaitChange also returns when it is time for a refresh, and at any error, which the page will meet too.
func (v *visit) awaitChange(seen *pb.ChangeMark) *pb.ChangeMark {
	ctx, cancel := context.WithTimeout(v.ctx, refresh)
	defer cancel()
	if next, err := v.views.AwaitChange(ctx, seen); err == nil {
		return next
	}
	return seen
}
