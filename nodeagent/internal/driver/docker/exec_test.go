package docker

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/moby/moby/client"

	"muster/internal/testing/expect"
	"muster/pb"
)

// A real engine gives these answers only now and then, so here they are scripted.
func TestAnAbandonedCommandIsKilledHoweverLateTheEngineNamesIt(t *testing.T) {
	const silence = ""
	for name, firstAnswer := range map[string]string{
		"not started": `{"Running": false}`,
		"no pid":      `{"Running": true}`,
		"silent":      silence,
	} {
		t.Run(name, func(t *testing.T) {
			command := exec.Command("sleep", "900")
			command.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
			expect.NoError(t, command.Start())
			var ended, asked atomic.Bool
			go func() {
				_ = command.Wait()
				ended.Store(true)
			}()
			defer func() { _ = command.Process.Kill() }()

			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				askedBefore := asked.Swap(true)
				switch {
				case askedBefore:
					fmt.Fprintf(w, `{"Running": true, "Pid": %d}`, command.Process.Pid)
				case firstAnswer == silence:
					<-r.Context().Done()
				default:
					fmt.Fprint(w, firstAnswer)
				}
			}))
			defer server.Close()
			engine, err := client.New(client.WithHost("tcp://"+server.Listener.Addr().String()), client.WithAPIVersion(client.MaxAPIVersion))
			expect.NoError(t, err)
			defer engine.Close()

			a := &attempt{Driver: &Driver{ctx: t.Context()}}
			a.connection.Store(&connection{client: engine})
			a.record.Store(&pb.Container{Id: "/"}) // every cgroup's path holds this id, so the command counts as the container's
			a.killExec("command")
			expect.Eventually(t, "the command to be killed", ended.Load)
			a.workers.Wait()
		})
	}
}
