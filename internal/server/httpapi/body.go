package httpapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"

	"muster/pb"
)

const (
	// maxBodyBytes has room for the largest job file with its quotes and line ends escaped.
	maxBodyBytes = 3 << 20
	// maxUnverifiedBodyBytes is the most that is read before the token is known to be valid.
	maxUnverifiedBodyBytes = 64 << 10

	byteOrderMark = "\ufeff"
)

var errBodyTooLarge = requestErrorf(http.StatusRequestEntityTooLarge,
	"the body is larger than the limit of %d MiB", maxBodyBytes>>20)

// readBody returns a request's body, which is JSON or empty. It reads all of it
// first, so that a slow sender never holds a gRPC call open.
func readBody(w http.ResponseWriter, r *http.Request, control pb.ControlClient) ([]byte, error) {
	if r.ContentLength > maxBodyBytes {
		return nil, errBodyTooLarge
	}
	unknownLength := r.ContentLength < 0
	if unknownLength || r.ContentLength > maxUnverifiedBodyBytes {
		if err := verifyToken(r.Context(), control); err != nil {
			return nil, err
		}
	}

	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBodyBytes))
	if err != nil {
		return nil, explainReadError(err)
	}
	body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte(byteOrderMark)))
	if len(body) == 0 {
		return nil, nil
	}

	if !takesBody(r.Method) {
		return nil, badRequestf("only POST and PATCH take a body; put the fields in the query")
	}
	err = json.Unmarshal(body, new(json.RawMessage))
	if syntaxErr, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, badRequestf("the body is not JSON: %v, at byte %d", syntaxErr, syntaxErr.Offset)
	}
	return body, nil
}

func explainReadError(err error) error {
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return errBodyTooLarge
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return requestErrorf(http.StatusRequestTimeout, "the body did not arrive within %s", readTimeout)
	}
	return badRequestf("cannot read the body: %v", err)
}

func takesBody(method string) bool { return method == http.MethodPost || method == http.MethodPatch }
