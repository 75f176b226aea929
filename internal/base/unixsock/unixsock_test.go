package unixsock

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"muster/internal/testing/expect"
)

func TestSocketWorksAtAnyPath(t *testing.T) {
	for name, below := range map[string]string{"short": "", "deep": strings.Repeat("directory/", 30), "odd": "a b%zz#?"} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), below, "s.sock")
			if _, err := Dial(t.Context(), path); !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("dialling nothing: %v", err)
			}
			expect.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
			expect.NoError(t, os.WriteFile(path, []byte("left by a crash"), 0o600))
			l, err := Listen(path)
			expect.NoError(t, err)
			if info, err := os.Stat(path); err != nil || info.Mode() != fs.ModeSocket|0o600 {
				t.Errorf("want a socket for this user alone, got %v, %v", info, err)
			}

			server := grpc.NewServer()
			healthpb.RegisterHealthServer(server, health.NewServer())
			var serving sync.WaitGroup
			serving.Go(func() { _ = server.Serve(l) })
			conn, err := NewClient(path)
			expect.NoError(t, err)
			defer conn.Close()
			if _, err := healthpb.NewHealthClient(conn).Check(t.Context(), &healthpb.HealthCheckRequest{}); err != nil {
				t.Error(err)
			}

			server.Stop()
			serving.Wait()
			if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("the socket outlives its listener: %v", err)
			}
		})
	}
}
