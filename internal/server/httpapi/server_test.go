package httpapi

import (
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
)

func TestAClientThatStopsReadingIsDropped(t *testing.T) {
	writeErr := make(chan error)
	writeForever := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		chunk := make([]byte, 1<<20)
		for {
			if _, err := w.Write(chunk); err != nil {
				writeErr <- err
				return
			}
		}
	})
	server := httptest.NewServer(withWriteTimeout(writeForever, 20*time.Millisecond))
	defer server.Close()

	conn, err := net.Dial("tcp", server.Listener.Addr().String())
	expect.NoError(t, err)
	defer conn.Close()
	fmt.Fprint(conn, "GET / HTTP/1.1\r\nHost: x\r\n\r\n")

	if err := <-writeErr; !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the answer ended with %v", err)
	}
}

// Over HTTP/2 a deadline that is left set ends a stream, even with no write under way.
func TestAQuietStreamIsKept(t *testing.T) {
	const timeout = 500 * time.Millisecond
	writeWithPause := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Proto)
		w.(http.Flusher).Flush()
		time.Sleep(2 * timeout) // The silence is what is tested, and a socket's deadline runs on the real clock.
		fmt.Fprint(w, " still")
	})
	server := httptest.NewUnstartedServer(withWriteTimeout(writeWithPause, timeout))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()

	response, err := server.Client().Get(server.URL)
	expect.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	expect.NoError(t, err)
	expect.Contains(t, string(body), "HTTP/2.0 still")
}
