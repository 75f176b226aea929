// Package throttle keeps thousands of goroutines that wake together from starving
// the rest. Go has no priorities: when 10,000 nodes connect or report at once,
// raft's heartbeats wait behind them all, and the leader loses its lead.
package throttle

import (
	"net"
	"runtime"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
)

// turnstile is one for the process, as the scheduler is.
var turnstile = make(chan struct{}, 16*runtime.GOMAXPROCS(0))

// Queue returns once the scheduler has got round to all else that could run. A
// few callers wait for that at a time, and the others sleep, so the run queue stays short.
func Queue() {
	turnstile <- struct{}{}
	runtime.Gosched()
	<-turnstile
}

// Listener accepts connections no faster than their handshakes are done.
type Listener struct{ net.Listener }

// Accept implements net.Listener.
func (l Listener) Accept() (net.Conn, error) {
	Queue()
	return l.Listener.Accept()
}

// Decoding has a server queue for the decoding of each message that is more than a heartbeat.
func Decoding() grpc.ServerOption {
	return grpc.ForceServerCodecV2(codec{encoding.GetCodecV2(proto.Name)})
}

type codec struct{ encoding.CodecV2 }

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	if data.Len() > 256 {
		Queue()
	}
	return c.CodecV2.Unmarshal(data, v)
}
