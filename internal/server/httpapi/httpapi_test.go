package httpapi

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
)

func TestEveryCallHasARoute(t *testing.T) {
	var file struct {
		Paths map[string]map[string]struct{ OperationID string }
	}
	expect.NoError(t, json.Unmarshal(openAPI, &file))
	routed := map[string]bool{}
	for _, methods := range file.Paths {
		for _, operation := range methods {
			routed[operation.OperationID] = true
		}
	}
	calls := pb.File_pb_control_proto.Services().ByName("Control").Methods()
	for i := range calls.Len() {
		if name := string(calls.Get(i).Name()); !routed[name] {
			t.Errorf("%s has no route; add one to pb/http.yaml, and run `task generate`", name)
		}
	}
}

func TestAClientThatStopsReadingIsDropped(t *testing.T) {
	dropped := make(chan error)
	server := httptest.NewServer(impatient(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		var err error
		for piece := make([]byte, 1<<20); err == nil; {
			_, err = w.Write(piece)
		}
		dropped <- err
	}), 20*time.Millisecond))
	defer server.Close()
	conn, err := net.Dial("tcp", server.Listener.Addr().String())
	expect.NoError(t, err)
	defer conn.Close()
	fmt.Fprint(conn, "GET / HTTP/1.1\r\nHost: x\r\n\r\n")
	if err := <-dropped; !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the answer ended with %v", err)
	}
}

// Over HTTP/2 a deadline that is left set ends a stream, even with no write under way.
func TestAQuietStreamIsKept(t *testing.T) {
	const patience = 500 * time.Millisecond
	server := httptest.NewUnstartedServer(impatient(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Proto)
		w.(http.Flusher).Flush()
		time.Sleep(2 * patience)
		fmt.Fprint(w, " still")
	}), patience))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	answer, err := server.Client().Get(server.URL)
	expect.NoError(t, err)
	defer answer.Body.Close()
	body, err := io.ReadAll(answer.Body)
	expect.NoError(t, err)
	expect.Contains(t, string(body), "HTTP/2.0 still")
}
