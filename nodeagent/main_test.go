package nodeagent_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/nodeagent"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/keeper"
	"muster/pb"
)

// TestMain is also the keeper, since an agent starts its own program as that.
func TestMain(m *testing.M) {
	if len(os.Args) == 5 && os.Args[1] == "keeper" {
		if err := keeper.Run(os.Args[3], os.Args[4] == "--ephemeral=true", slog.Default()); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	os.Setenv("GORACE", "atexit_sleep_ms=0") // without this, each keeper lingers for a second
	rig.Main(m)
}

// runAgent runs an agent that offers raw_exec, until stop is called or the test ends. Its tasks end with it.
func runAgent(t *testing.T, config nodeagent.Config, leader *grpc.ClientConn) (stop func()) {
	return runAgentWith(t, config, leader, nodeagent.Registry, "raw_exec")
}

// runAgentWith is runAgent with other drivers.
func runAgentWith(
	t *testing.T, config nodeagent.Config, leader *grpc.ClientConn, registry driver.Registry, offered ...string,
) (stop func()) {
	config.Ephemeral = true
	config.Log = slog.New(slog.NewTextHandler(t.Output(), nil))
	config.Leader = func(context.Context) (*grpc.ClientConn, error) { return leader, nil }
	config.Info = &pb.NodeInfo{Address: "127.0.0.1:7460", Datacenter: "dc1", Drivers: offered, Timeout: durationpb.New(expect.Timeout)}
	nodeagent.Describe(config.Info)

	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- nodeagent.RunWithRegistry(ctx, config, registry) }()
	stop = sync.OnceFunc(func() {
		cancel()
		expect.NoError(t, errors.Join(<-ended, keeper.KillLeftovers(config.DataDir)))
	})
	t.Cleanup(stop)
	return stop
}

// startCounter is a file to which a task adds a line each time that it starts.
type startCounter string

func newStartCounter(t *testing.T) startCounter {
	return startCounter(filepath.Join(rig.TempDir(t), "starts"))
}

// job returns a job file whose task counts its start, and then runs script. group holds more settings of its group.
func (c startCounter) job(name, jobType, group, script string) string {
	return fmt.Sprintf(`job %q {
		type = %q
		group "app" {
			%s
			task "main" {
				driver = "raw_exec"
				config {
					command = "sh"
					args = ["-c", %q]
				}
			}
		}
	}`, name, jobType, group, fmt.Sprintf("echo >>%s; %s", c, script))
}

func (c startCounter) starts() int {
	content, _ := os.ReadFile(string(c))
	return strings.Count(string(content), "\n")
}
