package cli

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"muster/internal/base/datadir"
	"muster/internal/base/unixsock"
	"muster/internal/testing/expect"
	"muster/pb"
)

func TestTokenAndVariableCommandsRetryWithOneRequestID(t *testing.T) {
	t.Setenv("MUSTER_TOKEN", "")
	t.Setenv("MUSTER_ADDR", "")
	dir := t.TempDir()
	output, err := os.Create(filepath.Join(dir, "output"))
	expect.NoError(t, err)
	defer output.Close()

	// The node loses its leader during the first try of each call.
	ids := make(chan string, 2)
	server := grpc.NewServer(grpc.UnaryInterceptor(func(_ context.Context, req any, _ *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
		ids <- req.(interface{ GetRequestId() string }).GetRequestId()
		if len(ids) == 1 {
			return nil, status.Error(codes.Unavailable, "the leader changed")
		}
		return &emptypb.Empty{}, nil
	}))
	pb.RegisterControlServer(server, pb.UnimplementedControlServer{})
	listener, err := unixsock.Listen(datadir.Socket(dir))
	expect.NoError(t, err)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	defer serving.Wait()
	defer server.Stop()

	for _, command := range []string{"token create --role viewer", "token revoke ci", "var put path k=v", "var delete path"} {
		if code := Main(append(strings.Fields(command), "--data-dir", dir), nil, output, output); code != 0 {
			t.Fatalf("%s exited with %d", command, code)
		}
		if first, second := <-ids, <-ids; first == "" || first != second {
			t.Errorf("%s sent the ids %q and %q", command, first, second)
		}
	}
}
