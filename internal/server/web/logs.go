package web

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/pb"
)

const (
	// Lines have no times, so the past comes one stream after another. An
	// alloc's streams each begin with maxTail lines, and several allocs share sharedTail.
	maxTail    = 500
	sharedTail = 100
	maxLine    = 16 << 10
)

// logView is the place on a page that the script fills with output.
type logView struct {
	Source string
	// Several says that lines need a label to tell where they are from.
	Several bool
	Tail    uint32
	Shared  bool
}

func newLogView(target *pb.JobRef, allocs uint32, several bool) logView {
	tail := uint32(maxTail)
	if allocs > 1 {
		tail = max(1, sharedTail/allocs)
	}
	query := url.Values{"namespace": {target.Namespace}, "target": {target.Name}, "tail": {strconv.Itoa(int(tail))}}
	return logView{"/logs?" + query.Encode(), several, tail, allocs > 1}
}

// logPiece is one line of the answer to followLogs.
type logPiece struct {
	Label  string   `json:"label,omitempty"`
	Node   string   `json:"node,omitempty"`
	Stream string   `json:"stream,omitempty"`
	Lines  []string `json:"lines,omitempty"`
	Notice string   `json:"notice,omitempty"`
	// The last Cursor of each Source, sent back as `resume`, takes a read up where it broke off.
	Source string `json:"source,omitempty"`
	Cursor string `json:"cursor,omitempty"`
	// End says that there will be no more.
	End bool `json:"end,omitempty"`
}

func followLogs(v *visit, w http.ResponseWriter) error {
	tail, _ := strconv.ParseUint(v.param("tail"), 10, 32)
	req := &pb.ReadLogsRequest{
		Target:  &pb.JobRef{Namespace: v.param("namespace"), Name: v.param("target")},
		Options: &pb.LogOptions{Follow: true, Tail: new(uint32(min(tail, maxTail)))},
	}
	for _, text := range v.request.PostForm["resume"] {
		var cursor pb.LogCursor
		if raw, err := base64.RawURLEncoding.DecodeString(text); err != nil || proto.Unmarshal(raw, &cursor) != nil {
			return status.Error(codes.InvalidArgument, "resume must be a cursor from an earlier read")
		}
		req.Resume = append(req.Resume, &cursor)
	}
	stream, err := v.control.ReadLogs(v.ctx, req)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/x-ndjson")
	w.Header().Set("X-Accel-Buffering", "no")
	out, flush := json.NewEncoder(w), http.NewResponseController(w).Flush
	for flush() == nil {
		chunk, err := stream.Recv()
		switch {
		case err == nil:
			_ = out.Encode(pieceOf(chunk)) // flush reports it
			continue
		case errors.Is(err, io.EOF):
			_ = out.Encode(logPiece{End: true})
		case !unreachable(err) && v.ctx.Err() == nil: // otherwise the script asks again
			_ = out.Encode(logPiece{Notice: status.Convert(err).Message(), End: true})
		}
		break
	}
	return nil
}

func pieceOf(chunk *pb.LogChunk) logPiece {
	piece, at := logPiece{Label: chunk.Label, Node: chunk.NodeName, Notice: chunk.Notice}, chunk.Cursor
	if chunk.Notice != "" {
		return piece
	}
	if piece.Stream = at.GetStream().String(); chunk.Gap {
		piece.Notice = "there is a gap here, as some of the " + piece.Stream + " was rotated away unread"
	}
	raw, _ := proto.Marshal(at) // it has just been unmarshalled
	piece.Source, piece.Cursor = fmt.Sprintf("%s/%s/%s", at.GetAlloc(), piece.Stream, at.GetTask()), base64.RawURLEncoding.EncodeToString(raw)
	for line := range strings.Lines(string(chunk.Data)) {
		line = strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r")
		piece.Lines = append(piece.Lines, textfmt.Printable(textfmt.Clip(line, maxLine), "\t"))
	}
	return piece
}
