package httpapi

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"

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

// newGateway returns the routes of pb/http.yaml. The generated handlers of
// grpc-gateway turn a request into a call. The handler here checks the request
// before that, and gatewayConn checks the call after it.
func newGateway(conn grpc.ClientConnInterface) handler {
	marshaler := &lineMarshaler{JSONPb: runtime.JSONPb{
		MarshalOptions: protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true},
	}}
	mux := runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, marshaler),
		runtime.WithUnescapingMode(runtime.UnescapingModeAllExceptReserved),
		runtime.WithOutgoingHeaderMatcher(func(string) (string, bool) { return "", false }),
		runtime.WithErrorHandler(handleCallError),
		runtime.WithRoutingErrorHandler(handleRoutingError),
	)

	// Only a bad pattern makes these fail. Of two routes for a path, the later one wins.
	control := pb.NewControlClient(conn)
	gatewayControl := pb.NewControlClient(gatewayConn{ClientConnInterface: conn})
	_ = generated.RegisterControlHandlerClient(context.Background(), mux, gatewayControl)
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
		r.Body = io.NopCloser(bytes.NewReader(body))
		r.Header = http.Header{}            // The gateway would act on headers that this API does not have.
		r.URL.RawPath = r.URL.EscapedPath() // Without a raw path, the gateway unescapes twice.
		mux.ServeHTTP(w, r)
		return nil
	}
}

func handleCallError(
	_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, _ *http.Request, err error,
) {
	writeError(w, err)
}

func handleRoutingError(
	_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, r *http.Request, httpStatus int,
) {
	const hint = "/api/v1/openapi.json lists the routes"
	path := textfmt.Truncate(r.URL.Path, 200)
	if httpStatus == http.StatusMethodNotAllowed {
		writeError(w, requestErrorf(httpStatus, "%s does not take %s; %s", path, textfmt.Truncate(r.Method, 20), hint))
		return
	}
	writeError(w, status.Errorf(codes.NotFound, "there is no route %s; %s", path, hint))
}

// lineMarshaler writes each message as one line of compact JSON. On its own,
// protojson varies its spacing from build to build.
type lineMarshaler struct{ runtime.JSONPb }

func (m *lineMarshaler) Marshal(message any) ([]byte, error) {
	encoded, err := m.JSONPb.Marshal(message)
	if err != nil {
		return nil, err
	}
	var line bytes.Buffer
	if err := json.Compact(&line, encoded); err != nil {
		return nil, err
	}
	return append(line.Bytes(), '\n'), nil
}

// Delimiter is empty, because each message of a stream already ends its line.
func (*lineMarshaler) Delimiter() []byte { return nil }

func (*lineMarshaler) StreamContentType(any) string { return "application/x-ndjson" }

// gatewayConn is the connection of the generated handlers. It applies the query
// to each request that they have built, and drops all metadata but the token.
type gatewayConn struct{ grpc.ClientConnInterface }

func (c gatewayConn) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	if err := applyQuery(ctx, req); err != nil {
		return err
	}
	return c.ClientConnInterface.Invoke(withTokenMetadata(ctx), method, req, reply, opts...)
}

func (c gatewayConn) NewStream(
	ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := c.ClientConnInterface.NewStream(withTokenMetadata(ctx), desc, method, opts...)
	if err != nil {
		return nil, err
	}
	return gatewayStream{ClientStream: stream, ctx: ctx}, nil
}

// gatewayStream does for a stream what gatewayConn does for a call.
type gatewayStream struct {
	grpc.ClientStream
	// ctx carries the query.
	ctx context.Context
}

func (s gatewayStream) SendMsg(req any) error {
	if err := applyQuery(s.ctx, req); err != nil {
		return err
	}
	err := s.ClientStream.SendMsg(req)
	if errors.Is(err, io.EOF) {
		return nil // The server has ended the stream, and Header says why.
	}
	return err
}

// Header is the last thing that a generated handler calls before it begins its
// answer. So an error from here still gets its HTTP status.
func (s gatewayStream) Header() (metadata.MD, error) { return nil, earlyStreamError(s.ClientStream) }

// earlyStreamError returns the error of a stream that has failed before its first
// message, so that it can be answered like any other call that fails.
func earlyStreamError(stream grpc.ClientStream) error {
	header, err := stream.Header()
	// A stream that has ended without a header gives its status only to a receive.
	if header == nil && err == nil {
		err = stream.RecvMsg(&emptypb.Empty{})
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
