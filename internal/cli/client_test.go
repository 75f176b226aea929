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

// runMain runs a command, and returns its exit code with all that it printed.
func runMain(t *testing.T, args ...string) (code int, output string) {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "output"))
	expect.NoError(t, err)
	defer file.Close()

	code = Main(args, nil, file, file)
	content, err := os.ReadFile(file.Name())
	expect.NoError(t, err)
	return code, string(content)
}

// startFakeNode serves control on a node's socket, and returns the data directory that has it.
func startFakeNode(t *testing.T, control pb.ControlServer, options ...grpc.ServerOption) string {
	t.Helper()
	t.Setenv("MUSTER_TOKEN", "")
	t.Setenv("MUSTER_ADDR", "")
	dir := t.TempDir()
	listener, err := unixsock.Listen(datadir.SocketPath(dir))
	expect.NoError(t, err)

	server := grpc.NewServer(options...)
	pb.RegisterControlServer(server, control)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	t.Cleanup(func() {
		server.Stop()
		serving.Wait()
	})
	return dir
}

func TestTokenAndVariableCommandsRetryWithOneRequestID(t *testing.T) {
	// The node loses its leader during the first try of each call.
	ids := make(chan string, 2)
	failFirstTry := func(_ context.Context, req any, _ *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
		ids <- req.(interface{ GetRequestId() string }).GetRequestId()
		if len(ids) == 1 {
			return nil, status.Error(codes.Unavailable, "the leader changed")
		}
		return &emptypb.Empty{}, nil
	}
	dir := startFakeNode(t, pb.UnimplementedControlServer{}, grpc.UnaryInterceptor(failFirstTry))

	for _, command := range []string{"token create --role viewer", "token revoke ci", "var put path k=v", "var delete path"} {
		code, output := runMain(t, append(strings.Fields(command), "--data-dir", dir)...)
		if code != 0 {
			t.Fatalf("%s exited with %d: %s", command, code, output)
		}
		first := <-ids
		second := <-ids
		if first == "" || first != second {
			t.Errorf("%s sent the ids %q and %q", command, first, second)
		}
	}
}

func TestAnArgumentThatIsNotUTF8IsBadUsage(t *testing.T) {
	dir := startFakeNode(t, pb.UnimplementedControlServer{})
	// These make a call, a stream from the server, and a stream both ways.
	for _, command := range []string{"status \xff", "logs \xff", "exec web -- \xff"} {
		code, output := runMain(t, append([]string{"--data-dir", dir}, strings.Fields(command)...)...)
		if code != exitUsage {
			t.Errorf("%q exited with %d", command, code)
		}
		expect.Contains(t, output, "an argument is not UTF-8 text")
	}
}
