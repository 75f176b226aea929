package web

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/pb"
)

const (
	// A view of one alloc begins with maxTailLines of each stream.
	// In a view of several allocs, they divide sharedTailLines among them.
	maxTailLines    = 500
	sharedTailLines = 100

	maxLogLineBytes = 16 << 10
)

// logView is the data of the template "log", which static/logs.js fills with output.
type logView struct {
	// Query names the output in the URLs from which the script reads it.
	Query string
	// ShowLabels says that each line needs a label to tell where it is from.
	ShowLabels bool
	// Tail is how many earlier lines of each stream are shown.
	Tail uint32
	// TailIsShared says that Tail is short because there are several allocs.
	TailIsShared bool
}

// newLogView returns the view of a job, a run or an alloc that has this many allocs.
func newLogView(target *pb.JobRef, allocs uint32, showLabels bool) logView {
	tail := uint32(maxTailLines)
	if allocs > 1 {
		tail = max(1, sharedTailLines/allocs)
	}
	query := url.Values{"namespace": {target.Namespace}, "target": {target.Name}, "tail": {formatUint(tail)}}
	return logView{
		Query:        query.Encode(),
		ShowLabels:   showLabels,
		Tail:         tail,
		TailIsShared: allocs > 1,
	}
}

// logMessage is one line of JSON in the answer of serveLogs. It is LogMessage in static/logs.js.
type logMessage struct {
	Label  string   `json:"label,omitempty"`
	Node   string   `json:"node,omitempty"`
	Stream string   `json:"stream,omitempty"`
	Lines  []string `json:"lines,omitempty"`
	// Times has one entry for each line, unless the node gives none.
	Times  []time.Time `json:"times,omitempty"`
	Notice string      `json:"notice,omitempty"`
	// Source names one stream of one task. To resume a read that broke off, the
	// script sends the last Cursor of each Source back in the field "resume".
	Source string `json:"source,omitempty"`
	Cursor string `json:"cursor,omitempty"`
	// End says that there will be no more, so the script must not ask again.
	End bool `json:"end,omitempty"`
}

// serveLogs follows the output of a job, a run or an alloc. With "once" set it sends only what there is.
func serveLogs(w http.ResponseWriter, r *request) error {
	cursors, err := parseCursors(r.httpRequest.PostForm["resume"])
	if err != nil {
		return err
	}
	tail, _ := strconv.ParseUint(r.formValue("tail"), 10, 32) // A malformed one is 0.
	follow := r.formValue("once") == ""
	stream, err := r.control.ReadLogs(r.ctx, &pb.ReadLogsRequest{
		Target:  &pb.JobRef{Namespace: r.formValue("namespace"), Name: r.formValue("target")},
		Options: &pb.LogOptions{Follow: follow, Tail: new(uint32(min(tail, maxTailLines)))},
		Resume:  cursors,
	})
	if err != nil {
		return err
	}

	startStream(w, "application/x-ndjson")
	encoder := json.NewEncoder(w)
	controller := http.NewResponseController(w)
	for {
		// The first flush sends the headers. A later one also reports a write that has failed.
		if err := controller.Flush(); err != nil {
			return nil // The client has gone.
		}

		chunk, err := stream.Recv()
		switch {
		case err == nil:
			_ = encoder.Encode(newLogMessage(chunk))
		case errors.Is(err, io.EOF):
			_ = encoder.Encode(logMessage{End: follow})
			return nil
		case isLeaderUnreachable(err) || r.ctx.Err() != nil:
			return nil // With no End, the script asks again.
		default:
			_ = encoder.Encode(logMessage{Notice: status.Convert(err).Message(), End: true})
			return nil
		}
	}
}

func newLogMessage(chunk *pb.LogChunk) logMessage {
	message := logMessage{Label: chunk.Label, Node: chunk.NodeName, Notice: chunk.Notice}
	if chunk.Notice != "" {
		return message
	}

	cursor := chunk.Cursor
	message.Stream = cursor.GetStream().String()
	message.Source = fmt.Sprintf("%s/%s/%s", cursor.GetAlloc(), message.Stream, cursor.GetTask())
	message.Cursor = formatCursor(cursor)
	if chunk.Gap {
		message.Notice = "there is a gap here, as some of the " + message.Stream + " was rotated away unread"
	}

	for line, at := range chunk.Lines() {
		message.Lines = append(message.Lines, showLine(string(line)))
		if !at.IsZero() {
			message.Times = append(message.Times, at)
		}
	}
	return message
}

// colourSequence is what static/colours.js turns into a style.
var colourSequence = regexp.MustCompile(`\x1b\[[0-9;]{0,60}m`)

// showLine cuts a line short, and spells out its control characters apart from those that set a colour.
func showLine(line string) string {
	line = textfmt.Truncate(strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r"), maxLogLineBytes)
	var shown strings.Builder
	done := 0
	for _, at := range colourSequence.FindAllStringIndex(line, -1) {
		shown.WriteString(textfmt.EscapeControls(line[done:at[0]], "\t") + line[at[0]:at[1]])
		done = at[1]
	}
	return shown.String() + textfmt.EscapeControls(line[done:], "\t")
}

func formatCursor(cursor *pb.LogCursor) string {
	encoded, _ := proto.Marshal(cursor) // This cannot fail for a message that has just been unmarshalled.
	return base64.RawURLEncoding.EncodeToString(encoded)
}

var errBadCursor = status.Error(codes.InvalidArgument, "resume must be a cursor from an earlier read")

func parseCursors(texts []string) ([]*pb.LogCursor, error) {
	var cursors []*pb.LogCursor
	for _, text := range texts {
		encoded, err := base64.RawURLEncoding.DecodeString(text)
		if err != nil {
			return nil, errBadCursor
		}
		cursor := &pb.LogCursor{}
		if err := proto.Unmarshal(encoded, cursor); err != nil {
			return nil, errBadCursor
		}
		cursors = append(cursors, cursor)
	}
	return cursors, nil
}
