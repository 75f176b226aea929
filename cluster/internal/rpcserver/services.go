package rpcserver

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Services holds the handlers of some gRPC services, by full method name.
type Services map[string]func(grpc.ServerStream) error

// RegisterService implements grpc.ServiceRegistrar.
func (s Services) RegisterService(desc *grpc.ServiceDesc, impl any) {
	prefix := "/" + desc.ServiceName + "/"
	for _, method := range desc.Methods {
		s[prefix+method.MethodName] = func(stream grpc.ServerStream) error {
			reply, err := method.Handler(impl, stream.Context(), stream.RecvMsg, nil)
			if err != nil {
				return err
			}
			return stream.SendMsg(reply)
		}
	}
	for _, method := range desc.Streams {
		s[prefix+method.StreamName] = func(stream grpc.ServerStream) error { return method.Handler(impl, stream) }
	}
}

func (s Services) serve(method string, stream grpc.ServerStream) error {
	handler := s[method]
	if handler == nil {
		return status.Errorf(codes.Unimplemented, "the leader does not know %s; it may be an older muster", method)
	}
	return handler(stream)
}

// drainTimeout bounds the wait for calls to end. One that takes longer is blocked on a slow client, and touches nothing more.
const drainTimeout = time.Second

var errSteppedDown = status.Error(codes.Unavailable, "the node that was serving this call has stepped down")

// drainer serves Services until it is drained.
type drainer struct {
	services Services
	open     context.Context // ends when draining begins
	close    context.CancelFunc
	calls    sync.RWMutex // held for reading by each call
}

func newDrainer(services Services) *drainer {
	open, cancel := context.WithCancel(context.Background())
	return &drainer{services: services, open: open, close: cancel}
}

func (d *drainer) serve(method string, stream grpc.ServerStream) error {
	admitted := d.calls.TryRLock()
	if !admitted {
		return errSteppedDown
	}
	defer d.calls.RUnlock()
	if d.open.Err() != nil {
		return errSteppedDown
	}

	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	unregister := context.AfterFunc(d.open, cancel)
	defer unregister()

	err := d.services.serve(method, withContext(ctx, stream))
	if err != nil && d.open.Err() != nil {
		return errSteppedDown
	}
	return err
}

// drain ends the calls that are in progress, waits for them, and refuses any more.
func (d *drainer) drain() {
	d.close()
	drained := make(chan struct{})
	go func() {
		d.calls.Lock()
		close(drained)
		d.calls.Unlock()
	}()

	select {
	case <-drained:
	case <-time.After(drainTimeout):
	}
}

// withContext returns the same stream with another context.
func withContext(ctx context.Context, stream grpc.ServerStream) grpc.ServerStream {
	return contextStream{ServerStream: stream, ctx: ctx}
}

type contextStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s contextStream) Context() context.Context { return s.ctx }
