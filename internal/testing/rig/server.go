package rig

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"strconv"
	"testing"
	"time"

	"muster/internal/testing/expect"
)

// ServeArgument makes the test binary the server that ServerConfig describes.
const ServeArgument = "serve-http"

// ServerConfig returns the config block of a task that serves HTTP on its port
// "http". It answers with $ANSWER, and with status 500 if that is "broken".
// The program is the test binary, so that tests need nothing installed.
func ServerConfig(tb testing.TB) string {
	tb.Helper()
	self, err := os.Executable()
	expect.NoError(tb, err)
	return fmt.Sprintf("config {\ncommand = %s\nargs = [%q]\n}", strconv.Quote(self), ServeArgument)
}

func serve() int {
	answer := os.Getenv("ANSWER")
	server := &http.Server{Addr: os.Getenv("NOMAD_ADDR_http"), Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if answer == "broken" {
			w.WriteHeader(http.StatusInternalServerError)
		}
		fmt.Fprint(w, answer)
	})}
	failed := make(chan error, 1)
	go func() { failed <- server.ListenAndServe() }()
	asked, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	select {
	case err := <-failed:
		fmt.Fprintln(os.Stderr, err)
		return 1
	case <-asked.Done():
	case <-time.After(15 * time.Minute): // in case its test was killed
	}
	_ = server.Shutdown(context.Background())
	return 0
}
