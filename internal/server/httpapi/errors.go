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

// maxReason bounds a reason, which may quote the request.
const maxReason = 16 << 10

// refusal is a bad request, with a status for which gRPC may have no code.
type refusal struct {
	status int
	reason string
}

func (r refusal) Error() string { return r.reason }

func refusef(status int, format string, args ...any) error {
	return refusal{status, fmt.Sprintf(format, args...)}
}

// writeError writes a google.rpc.Status, which is also what ends a stream that fails.
func writeError(w http.ResponseWriter, err error) {
	s := status.Convert(err)
	code, httpStatus := s.Code(), runtime.HTTPStatusFromCode(s.Code())
	if r, ok := errors.AsType[refusal](err); ok {
		code, httpStatus = codes.InvalidArgument, r.status
	}
	switch code {
	case codes.FailedPrecondition:
		httpStatus = http.StatusConflict
	case codes.ResourceExhausted: // the quota, which asking less often does not cure
		httpStatus = http.StatusInsufficientStorage
	case codes.Unauthenticated:
		w.Header().Set("WWW-Authenticate", "Bearer")
	case codes.Unavailable:
		w.Header().Set("Retry-After", "1")
	}
	writeJSON(w, httpStatus, struct {
		Code    codes.Code `json:"code"`
		Message string     `json:"message"`
		Details []struct{} `json:"details"`
	}{code, textfmt.Clip(s.Message(), maxReason), []struct{}{}})
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the client has gone
}
