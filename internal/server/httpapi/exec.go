package httpapi

import (
	"context"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// execHandler replaces the generated route for Exec, whose body would have to be
// the client's half of a two-way stream. Here the body is one message, with the
// start and all of the input.
func execHandler(mux *runtime.ServeMux, control pb.ControlClient) runtime.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request, _ map[string]string) {
		ctx := runtime.NewServerMetadataContext(r.Context(), runtime.ServerMetadata{})
		inbound, outbound := runtime.MarshalerForRequest(mux, r)

		var input pb.ExecInput
		if err := inbound.NewDecoder(r.Body).Decode(&input); err != nil {
			writeError(w, badRequestf("the body must hold a start: %v", err))
			return
		}
		stream, err := startExec(ctx, control, &input)
		if err != nil {
			writeError(w, err)
			return
		}
		runtime.ForwardResponseStream(ctx, mux, outbound, w, r, func() (proto.Message, error) { return stream.Recv() })
	}
}

// startExec opens the stream, and sends the client's whole half of it.
func startExec(ctx context.Context, control pb.ControlClient, input *pb.ExecInput) (pb.Control_ExecClient, error) {
	start := &pb.ExecInput{Start: input.Start}
	if err := applyQuery(ctx, start); err != nil {
		return nil, err
	}
	stream, err := control.Exec(ctx)
	if err != nil {
		return nil, err
	}

	// If a send fails, receiving from the stream says why.
	_ = stream.Send(start)
	_ = stream.Send(&pb.ExecInput{}) // The second message lets the command start.
	_ = stream.Send(&pb.ExecInput{Stdin: input.Stdin, EndOfInput: true})
	return stream, earlyStreamError(stream)
}
