package httpapi

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/emptypb"

	"muster/internal/base/textfmt"
	generated "muster/internal/server/httpapi/pb"
	"muster/pb"
)

const (
	// maxBody has room for the largest job file with its quotes and line ends escaped.
	maxBody = 3 << 20
	// smallBody is what is read before the token is known to be good.
	smallBody = 64 << 10
)

// newGateway returns the routes of pb/http.yaml.
func newGateway(conn grpc.ClientConnInterface) route {
	mux := runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, &lines{runtime.JSONPb{
			MarshalOptions: protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true},
		}}),
		runtime.WithUnescapingMode(runtime.UnescapingModeAllExceptReserved),
		runtime.WithOutgoingHeaderMatcher(func(string) (string, bool) { return "", false }),
		runtime.WithErrorHandler(func(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, _ *http.Request, err error) {
			writeError(w, err)
		}),
		runtime.WithRoutingErrorHandler(noRoute),
	)
	control := pb.NewControlClient(conn)
	// Only a bad pattern makes these fail. The later route wins.
	_ = generated.RegisterControlHandlerClient(context.Background(), mux, pb.NewControlClient(gatewayConn{conn}))
	_ = mux.HandlePath(http.MethodPost, "/api/v1/exec", execHandler(mux, control))

	return func(w http.ResponseWriter, r *http.Request) error {
		q, err := readQuery(r)
		if err != nil {
			return err
		}
		body, err := readBody(w, r, control)
		if err != nil {
			return err
		}
		r = r.Clone(context.WithValue(r.Context(), queryKey{}, q))
		// The gateway acts on headers that this API does not have, and without a raw path it unescapes twice.
		r.Header, r.URL.RawPath, r.Body = http.Header{}, r.URL.EscapedPath(), io.NopCloser(bytes.NewReader(body))
		mux.ServeHTTP(w, r)
		return nil
	}
}

func noRoute(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, r *http.Request, httpStatus int) {
	const hint = "/api/v1/openapi.json lists the routes"
	if path := textfmt.Clip(r.URL.Path, 200); httpStatus == http.StatusMethodNotAllowed {
		writeError(w, refusef(httpStatus, "%s does not take %s; %s", path, textfmt.Clip(r.Method, 20), hint))
	} else {
		writeError(w, status.Errorf(codes.NotFound, "there is no route %s; %s", path, hint))
	}
}

// readBody takes in the whole of it, so that a slow sender never has a call open.
func readBody(w http.ResponseWriter, r *http.Request, control pb.ControlClient) ([]byte, error) {
	tooLarge := refusef(http.StatusRequestEntityTooLarge, "the body is larger than the limit of %d MiB", maxBody>>20)
	if r.ContentLength > maxBody {
		return nil, tooLarge
	} else if r.ContentLength < 0 || r.ContentLength > smallBody {
		if err := vouch(r.Context(), control); err != nil {
			return nil, err
		}
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff")))
	switch _, over := errors.AsType[*http.MaxBytesError](err); {
	case over:
		return nil, tooLarge
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, refusef(http.StatusRequestTimeout, "the body did not arrive within %s", readPatience)
	case err != nil:
		return nil, refusef(http.StatusBadRequest, "cannot read the body: %v", err)
	case len(body) == 0:
		return nil, nil
	case !takesBody(r.Method):
		return nil, refusef(http.StatusBadRequest, "only POST and PATCH take a body; put the fields in the query")
	}
	if syntax, bad := errors.AsType[*json.SyntaxError](json.Unmarshal(body, new(json.RawMessage))); bad {
		return nil, refusef(http.StatusBadRequest, "the body is not JSON: %v, at byte %d", syntax, syntax.Offset)
	}
	return body, nil
}

func takesBody(method string) bool { return method == http.MethodPost || method == http.MethodPatch }

// lines writes each message as one line, the same in every build.
type lines struct{ runtime.JSONPb }

func (l *lines) Marshal(message any) ([]byte, error) {
	loose, err := l.JSONPb.Marshal(message)
	if err != nil {
		return nil, err
	}
	var line bytes.Buffer
	err = json.Compact(&line, loose)
	return append(line.Bytes(), '\n'), err
}

func (*lines) Delimiter() []byte            { return nil }
func (*lines) StreamContentType(any) string { return "application/x-ndjson" }

// gatewayConn finishes each request that the gateway has built.
type gatewayConn struct{ grpc.ClientConnInterface }

func (c gatewayConn) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	if err := applyQuery(ctx, req); err != nil {
		return err
	}
	return c.ClientConnInterface.Invoke(onlyToken(ctx), method, req, reply, opts...)
}

func (c gatewayConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := c.ClientConnInterface.NewStream(onlyToken(ctx), desc, method, opts...)
	return gatewayStream{stream, ctx}, err
}

type gatewayStream struct {
	grpc.ClientStream
	ctx context.Context
}

// SendMsg leaves it to Header to say why a stream has ended.
func (s gatewayStream) SendMsg(req any) error {
	err := applyQuery(s.ctx, req)
	if err == nil {
		err = s.ClientStream.SendMsg(req)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (s gatewayStream) Header() (metadata.MD, error) { return nil, firstError(s.ClientStream) }

// firstError returns why a stream has failed before its first message, if it
// has, so that it can be answered as any other call that fails.
func firstError(stream grpc.ClientStream) error {
	header, err := stream.Header()
	if header == nil && err == nil {
		err = stream.RecvMsg(&emptypb.Empty{})
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
