package httpapi

import (
	"context"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// execHandler stands in for the generated route, which would have the body play
// the client's half of a dialogue. Here it is one message: the start, and all of the input.
func execHandler(mux *runtime.ServeMux, control pb.ControlClient) runtime.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request, _ map[string]string) {
		ctx := runtime.NewServerMetadataContext(r.Context(), runtime.ServerMetadata{})
		in, out := runtime.MarshalerForRequest(mux, r)
		var input pb.ExecInput
		if err := in.NewDecoder(r.Body).Decode(&input); err != nil {
			writeError(w, refusef(http.StatusBadRequest, "the body must hold a start: %v", err))
			return
		}
		stream, err := startExec(ctx, control, &input)
		if err != nil {
			writeError(w, err)
			return
		}
		runtime.ForwardResponseStream(ctx, mux, out, w, r, func() (proto.Message, error) { return stream.Recv() })
	}
}

func startExec(ctx context.Context, control pb.ControlClient, input *pb.ExecInput) (pb.Control_ExecClient, error) {
	start := &pb.ExecInput{Start: input.Start}
	if err := applyQuery(ctx, start); err != nil {
		return nil, err
	}
	stream, err := control.Exec(ctx)
	if err != nil {
		return nil, err
	}
	for _, message := range []*pb.ExecInput{start, {}, {Stdin: input.Stdin, EndOfInput: true}} {
		_ = stream.Send(message) // Recv says why
	}
	return stream, firstError(stream)
}
