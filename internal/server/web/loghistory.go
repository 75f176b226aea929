package web

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"mime"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// This file reads output that has been written, over the whole retention: by pages, around a line, or as a file.

const (
	defaultPageLines = 500
	maxPageLines     = 5000
	// maxPageBytes bounds a page although it ends only where the lines' time changes.
	maxPageBytes = 8 << 20
	// maxSkippedLines is how many lines the search for a page reads before it tries a later start.
	maxSkippedLines = 4 * maxPageLines
	// linesAround is how many lines of context a line gets on each side.
	linesAround = 10
	// historyTimeout is longer than callTimeout, since a search may read all of a job's output.
	historyTimeout = 2 * time.Minute
)

// lookBack holds how far back a page is sought, in turn, until it is full. After these it is sought all the way.
var lookBack = []time.Duration{time.Second, time.Minute, time.Hour, 24 * time.Hour}

// logPage is the answer of serveLogHistory. It is LogPage in static/logs.js.
type logPage struct {
	Lines   []pageLine `json:"lines"`
	Notices []string   `json:"notices"`
	// Earlier is what to send as "until" for the page before. It is empty if there is none.
	Earlier string `json:"earlier,omitempty"`
}

type pageLine struct {
	Time   time.Time `json:"time"`
	Text   string    `json:"text"`
	Alloc  string    `json:"alloc"`
	Label  string    `json:"label"`
	Node   string    `json:"node"`
	Stream string    `json:"stream"`
}

// logQuery returns the request for the form's target and its text, up to now.
func (r *request) logQuery() *pb.ReadLogsRequest {
	options := &pb.LogOptions{Until: pb.Time(time.Now().Add(time.Hour))} // A node's clock may be ahead.
	if text := r.formValue("text"); text != "" {
		options.Grep = "(?i)" + regexp.QuoteMeta(text)
	}
	return &pb.ReadLogsRequest{Target: &pb.JobRef{Namespace: r.formValue("namespace"), Name: r.formValue("target")}, Options: options}
}

// lineVisitor is given a line with its time, and reports whether it wants more.
type lineVisitor func(chunk *pb.LogChunk, line []byte, at time.Time) bool

// eachLine calls visit with the lines that a request finds. It returns the notices.
// A read that breaks off, as one for a slow download may, is resumed for as long as that gets it further.
func (r *request) eachLine(ctx context.Context, req *pb.ReadLogsRequest, visit lineVisitor) ([]string, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	notices := []string{}
	cursors := map[[3]string]*pb.LogCursor{}
	for {
		resume := slices.Collect(maps.Values(cursors))
		stream, err := r.control.ReadLogs(ctx, &pb.ReadLogsRequest{Target: req.Target, Options: req.Options, Resume: resume})
		gotFurther := false
		for err == nil {
			var chunk *pb.LogChunk
			chunk, err = stream.Recv()
			if notice := chunk.GetNotice(); notice != "" && len(notices) < 10 && !slices.Contains(notices, notice) {
				notices = append(notices, notice)
			}
			cursor := chunk.GetCursor()
			if cursor != nil {
				cursors[[...]string{cursor.Alloc, cursor.Task, cursor.Stream.String()}] = cursor
				gotFurther = gotFurther || len(chunk.Data) > 0
			}
			if wanted := r.formValue("stream"); err != nil || wanted != "" && wanted != cursor.GetStream().String() {
				continue
			}
			for line, at := range chunk.Lines() {
				if !visit(chunk, line, at) {
					return notices, nil
				}
			}
		}
		switch {
		case errors.Is(err, io.EOF):
			return notices, nil
		case !gotFurther || status.Code(err) != codes.Unavailable:
			return notices, err
		}
	}
}

func newPageLine(chunk *pb.LogChunk, line []byte, at time.Time) pageLine {
	return pageLine{
		Time:   at,
		Text:   showLine(string(line)),
		Alloc:  chunk.Cursor.GetAlloc(),
		Label:  chunk.Label,
		Node:   chunk.NodeName,
		Stream: chunk.Cursor.GetStream().String(),
	}
}

// lastLines keeps the last of the lines that it is given. It never parts those of one time, unless they are too large.
type lastLines struct {
	limit   int
	lines   []pageLine
	bytes   int
	dropped bool
}

func (l *lastLines) add(chunk *pb.LogChunk, line []byte, at time.Time) bool {
	if last := len(l.lines) - 1; last < 0 || !l.lines[last].Time.Equal(at) {
		l.trim()
	}
	l.lines = append(l.lines, newPageLine(chunk, line, at))
	l.bytes += len(l.lines[len(l.lines)-1].Text) + 100
	for l.bytes > maxPageBytes {
		l.drop(1)
	}
	return true
}

func (l *lastLines) trim() {
	for {
		sameTime := slices.IndexFunc(l.lines, func(line pageLine) bool { return !line.Time.Equal(l.lines[0].Time) })
		if sameTime < 0 || len(l.lines)-sameTime < l.limit {
			return
		}
		l.drop(sameTime)
	}
}

func (l *lastLines) drop(count int) {
	for _, line := range l.lines[:count] {
		l.bytes -= len(line.Text) + 100
	}
	l.lines = l.lines[count:]
	l.dropped = true
}

// readPage returns the last lines up to a request's until. A read begins at a time, so it tries ever earlier ones.
// Once one gives far too much, it halves the time between that and the last that gave too little.
func (r *request) readPage(ctx context.Context, req *pb.ReadLogsRequest, limit int) (page logPage, err error) {
	end := req.Options.Until.AsTime()
	if now := time.Now(); now.Before(end) {
		end = now
	}
	tooLate, tooEarly := end, time.Time{}
	for try := 0; ; try++ {
		var since time.Time
		isLastTry := !tooEarly.IsZero() && tooLate.Sub(tooEarly) <= time.Second
		switch {
		case isLastTry:
			since = tooEarly
		case !tooEarly.IsZero():
			since = tooEarly.Add(tooLate.Sub(tooEarly) / 2)
		case try < len(lookBack):
			since = end.Add(-lookBack[try])
		}
		req.Options.Since = nil
		if !since.IsZero() {
			req.Options.Since = pb.Time(since)
		}

		last := lastLines{limit: limit, lines: []pageLine{}}
		read, first := 0, time.Time{}
		page.Notices, err = r.eachLine(ctx, req, func(chunk *pb.LogChunk, line []byte, at time.Time) bool {
			read++
			if first.IsZero() {
				first = at
			}
			return last.add(chunk, line, at) && (isLastTry || first.IsZero() || read < maxSkippedLines)
		})
		if err == nil && !isLastTry && !first.IsZero() && read >= maxSkippedLines {
			tooEarly = slices.MaxFunc([]time.Time{since, first}, time.Time.Compare)
			continue
		}

		last.trim()
		page.Lines = last.lines
		// The last try has passed over all that came before its start.
		if (last.dropped || isLastTry) && len(last.lines) > 0 {
			page.Earlier = last.lines[0].Time.Add(-time.Nanosecond).Format(time.RFC3339Nano)
		}
		if err != nil || last.dropped || isLastTry || since.IsZero() {
			return page, err
		}
		tooLate = since
	}
}

// readAround returns the lines around the time that is a request's until.
func (r *request) readAround(ctx context.Context, req *pb.ReadLogsRequest) (logPage, error) {
	at := req.Options.Until.AsTime()
	req.Options.Until = pb.Time(at.Add(-time.Nanosecond))
	page, err := r.readPage(ctx, req, linesAround)
	if err != nil {
		return page, err
	}
	page.Earlier = ""
	page.Lines = page.Lines[max(0, len(page.Lines)-linesAround):]

	req.Options = &pb.LogOptions{Since: pb.Time(at)}
	later := 0
	_, err = r.eachLine(ctx, req, func(chunk *pb.LogChunk, line []byte, written time.Time) bool {
		page.Lines = append(page.Lines, newPageLine(chunk, line, written))
		if written.After(at) {
			later++
		}
		return later < linesAround && len(page.Lines) < maxPageLines
	})
	return page, err
}

// serveLogHistory answers with a page of lines that ends at the time "until", or with "around" set with the lines around it.
func serveLogHistory(w http.ResponseWriter, r *request) error {
	ctx, cancel := context.WithTimeout(r.ctx, historyTimeout)
	defer cancel()
	req := r.logQuery()
	if text := r.formValue("until"); text != "" {
		until, err := time.Parse(time.RFC3339Nano, text)
		if err != nil {
			return status.Errorf(codes.InvalidArgument, "until must be a time such as 2027-01-31T14:05:00Z, not %.40q", text)
		}
		req.Options.Until = pb.Time(until)
	}

	var page logPage
	var err error
	if r.formValue("around") != "" {
		page, err = r.readAround(ctx, req)
	} else {
		shown, _ := strconv.ParseUint(r.formValue("shown"), 10, 16) // The first page takes the place of these.
		page, err = r.readPage(ctx, req, min(int(shown)+defaultPageLines, maxPageLines))
	}
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(page) // This fails only if the client has gone.
	return nil
}

// serveLogDownload sends all the output as a file.
func serveLogDownload(w http.ResponseWriter, r *request) error {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": r.formValue("target") + ".log"}))
	out := bufio.NewWriter(w)
	begun := false
	notices, err := r.eachLine(r.ctx, r.logQuery(), func(chunk *pb.LogChunk, line []byte, at time.Time) bool {
		begun = true
		_, err := fmt.Fprintf(out, "%s %s %s %s | %s\n", at.UTC().Format("2006-01-02T15:04:05.000Z"), chunk.Label, chunk.NodeName,
			chunk.Cursor.GetStream(), strings.TrimSuffix(string(line), "\n"))
		return err == nil
	})
	switch {
	case err != nil && !begun:
		w.Header().Del("Content-Disposition")
		return err
	case err != nil:
		panic(http.ErrAbortHandler) // The browser then says that the download has failed, and keeps no part for the whole.
	}
	for _, notice := range notices {
		fmt.Fprintln(out, "[muster] "+notice)
	}
	_ = out.Flush() // This fails only if the client has gone.
	return nil
}
