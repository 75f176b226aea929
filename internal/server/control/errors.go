package control

import (
	"errors"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/job/hcl"
	"muster/store"
)

// Status gives an error from the store or a job file its gRPC code.
func Status(err error) error {
	_, refused := errors.AsType[store.Refusal](err)
	_, denied := errors.AsType[store.Denial](err)
	_, badFile := errors.AsType[*hcl.Error](err)
	switch {
	case refused:
		return status.Error(codes.FailedPrecondition, err.Error())
	case denied:
		return status.Error(codes.PermissionDenied, err.Error())
	case badFile:
		return status.Error(codes.InvalidArgument, err.Error())
	case errors.Is(err, store.ErrDeposed):
		return status.Error(codes.Unavailable, err.Error())
	case errors.Is(err, store.ErrFull):
		return status.Error(codes.ResourceExhausted, err.Error())
	}
	return err
}

// lazyError is a gRPC error that is made inside a view, and worded when it is
// first shown. That is for a message that looks through many names, as "did you
// mean" does. The function that words it may use only snapshots and what never changes.
type lazyError struct {
	code    codes.Code
	message func() string
}

func newLazyError(code codes.Code, message func() string) error {
	return &lazyError{code: code, message: sync.OnceValue(message)}
}

func (e *lazyError) GRPCStatus() *status.Status { return status.New(e.code, e.message()) }

func (e *lazyError) Error() string { return e.GRPCStatus().String() }

// isNotFound tests an error's code without having a lazyError worded.
func isNotFound(err error) bool {
	if lazy, ok := errors.AsType[*lazyError](err); ok {
		return lazy.code == codes.NotFound
	}
	return status.Code(err) == codes.NotFound
}
