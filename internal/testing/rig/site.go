package rig

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
)

const siteArgument = "serve-site"

// SiteConfig is ServerConfig for an instance behind the ingress. The first signal kills it, with its requests.
// It listens at $LISTEN if that is set, serves gRPC's health service, and answers with an Echo but for these queries:
//
//	?wait=DURATION  answers after that long
//	?mirror         sends the body back as it comes
//	?socket         is a WebSocket that sends each message back
//	?drop=FILE      adds a line to the file, and closes the connection with no answer
//	?deaf           answers, and takes no more connections
//	?short          answers "ok"
func SiteConfig(tb testing.TB) string {
	tb.Helper()
	return strings.Replace(ServerConfig(tb), ServeArgument, siteArgument, 1)
}

// Echo is a request as such an instance has seen it.
type Echo struct {
	// Answer is the instance's $ANSWER.
	Answer, Alloc   string
	Host, URI, Body string
	Header          http.Header
}

func serveSite() int {
	rpc := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(rpc, health.NewServer())
	listener, err := net.Listen("tcp", cmp.Or(os.Getenv("LISTEN"), os.Getenv("NOMAD_ADDR_http")))
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	server := &http.Server{Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch query := r.URL.Query(); {
		case r.ProtoMajor == 2:
			rpc.ServeHTTP(w, r)
		case query.Has("short"):
			fmt.Fprint(w, "ok")
		case query.Has("mirror"):
			mirrorBody(w, r)
		case query.Has("socket"):
			mirrorMessages(w, r)
		case query.Has("drop"):
			if file, err := os.OpenFile(query.Get("drop"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644); err == nil {
				fmt.Fprintln(file, "received")
				file.Close()
			}
			panic(http.ErrAbortHandler)
		case query.Has("deaf"):
			server.SetKeepAlivesEnabled(false)
			listener.Close()
			fallthrough
		default:
			wait, _ := time.ParseDuration(query.Get("wait"))
			time.Sleep(wait)
			body, _ := io.ReadAll(r.Body)
			echo := Echo{Answer: os.Getenv("ANSWER"), Alloc: os.Getenv("NOMAD_ALLOC_ID"), Host: r.Host, URI: r.RequestURI, Body: string(body), Header: r.Header}
			_ = json.NewEncoder(w).Encode(echo)
		}
	})
	go func() { fmt.Fprintln(os.Stderr, server.Serve(listener)) }()
	time.Sleep(15 * time.Minute) // in case its test was killed
	return 0
}

func mirrorBody(w http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(w)
	err := control.EnableFullDuplex()
	for buffer, n := make([]byte, 1024), 0; err == nil; {
		n, err = r.Body.Read(buffer)
		_, _ = w.Write(buffer[:n])
		_ = control.Flush()
	}
}

func mirrorMessages(w http.ResponseWriter, r *http.Request) {
	socket, err := new(websocket.Upgrader).Upgrade(w, r, nil)
	if err != nil {
		return
	}
	defer socket.Close()
	for {
		kind, message, err := socket.ReadMessage()
		if err != nil || socket.WriteMessage(kind, message) != nil {
			return
		}
	}
}
