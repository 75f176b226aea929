package httpapi

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/textfmt"
)

// maxMessageBytes bounds an error's message, which may quote the request.
const maxMessageBytes = 16 << 10

// requestError is a fault in a request. It has an HTTP status of its own, since
// gRPC has no code for many of those.
type requestError struct {
	httpStatus int
	message    string
}

func (e requestError) Error() string { return e.message }

func requestErrorf(httpStatus int, format string, args ...any) error {
	return requestError{httpStatus: httpStatus, message: fmt.Sprintf(format, args...)}
}

func badRequestf(format string, args ...any) error {
	return requestErrorf(http.StatusBadRequest, format, args...)
}

// errorBody is a google.rpc.Status, which is also what ends a stream that fails.
type errorBody struct {
	Code    codes.Code `json:"code"`
	Message string     `json:"message"`
	Details []struct{} `json:"details"`
}

// writeError answers with a requestError, or with the error of a gRPC call.
func writeError(w http.ResponseWriter, err error) {
	s := status.Convert(err)
	body := errorBody{Code: s.Code(), Message: textfmt.Truncate(s.Message(), maxMessageBytes), Details: []struct{}{}}
	if bad, ok := errors.AsType[requestError](err); ok {
		body.Code = codes.InvalidArgument
		writeJSON(w, bad.httpStatus, body)
		return
	}

	httpStatus := runtime.HTTPStatusFromCode(s.Code())
	switch s.Code() {
	case codes.FailedPrecondition:
		httpStatus = http.StatusConflict
	case codes.ResourceExhausted:
		// This is the database's quota. The usual 429 would suggest that asking less often helps.
		httpStatus = http.StatusInsufficientStorage
	case codes.Unauthenticated:
		w.Header().Set("WWW-Authenticate", "Bearer")
	case codes.Unavailable:
		w.Header().Set("Retry-After", "1")
	}
	writeJSON(w, httpStatus, body)
}

func writeJSON(w http.ResponseWriter, httpStatus int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(httpStatus)
	_ = json.NewEncoder(w).Encode(body) // This fails only if the client has gone.
}
