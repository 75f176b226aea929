package web

import (
	"bytes"
	"encoding/json"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// reply is the answer to a script's request. It is Reply in static/common.js.
type reply struct {
	Message string `json:"message,omitempty"`
	// Warning says that the action was taken, and has not done what the user hoped for.
	Warning bool `json:"warning,omitempty"`
	// Location is the page that shows the result, if that is not the current one.
	Location string `json:"location,omitempty"`
	// Key is the key of a session that has just begun.
	Key string `json:"key,omitempty"`
}

func writeReply(w http.ResponseWriter, httpStatus int, body reply) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(httpStatus)
	_ = json.NewEncoder(w).Encode(body) // This fails only if the client has gone.
}

func writeErrorReply(w http.ResponseWriter, err error) {
	writeReply(w, httpStatusOf(err), reply{Message: status.Convert(err).Message()})
}

// executeTemplate renders into memory, so that a template that fails half way sends nothing.
func (c *console) executeTemplate(name string, data any) ([]byte, error) {
	var html bytes.Buffer
	if err := c.templates.ExecuteTemplate(&html, name, data); err != nil {
		c.log.Error("a page of the console met a bug", "error", err)
		return nil, status.Error(codes.Internal, "this page met a bug in muster; the node's log has the details to report")
	}
	return html.Bytes(), nil
}

func (c *console) writeHTML(w http.ResponseWriter, httpStatus int, templateName string, data any) {
	html, err := c.executeTemplate(templateName, data)
	if err != nil {
		writeErrorReply(w, err)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(httpStatus)
	_, _ = w.Write(html) // This fails only if the client has gone.
}

// startStream sets the headers of a response that is sent bit by bit.
func startStream(w http.ResponseWriter, contentType string) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Accel-Buffering", "no") // This keeps nginx from holding it back.
}

// httpStatusOf returns the status for the error of a gRPC call, which is 200 for nil.
func httpStatusOf(err error) int { return runtime.HTTPStatusFromCode(status.Code(err)) }

// isLeaderUnreachable reports whether a call failed because no leader answered it.
func isLeaderUnreachable(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.DeadlineExceeded
}

// isUnknownCall reports whether the leader is of a release that lacks a call.
func isUnknownCall(err error) bool { return status.Code(err) == codes.Unimplemented }
