// Package throttle keeps thousands of goroutines that wake together from starving
// the rest. Go has no priorities: when 10,000 nodes connect or report at once,
// raft's heartbeats wait behind them all, and the leader loses its leadership.
package throttle

import (
	"net"
	"runtime"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
)

// maxHeartbeatBytes is the size up to which a message is decoded without waiting.
const maxHeartbeatBytes = 256

// yielding is a semaphore for the callers that are in the scheduler's run queue.
// The process has one, as it has one scheduler.
var yielding = make(chan struct{}, 16*runtime.GOMAXPROCS(0))

// Yield lets every other runnable goroutine go first. Only a few callers wait in
// the scheduler's run queue at a time, and the rest sleep, so that queue stays short.
func Yield() {
	yielding <- struct{}{}
	runtime.Gosched()
	<-yielding
}

// Listener yields before it accepts each connection, so that it accepts them no
// faster than their handshakes are done.
type Listener struct{ net.Listener }

// Accept implements net.Listener.
func (l Listener) Accept() (net.Conn, error) {
	Yield()
	return l.Listener.Accept()
}

// ServerCodec returns the option that has a gRPC server yield before it decodes
// each message that is larger than a heartbeat.
func ServerCodec() grpc.ServerOption {
	return grpc.ForceServerCodecV2(codec{CodecV2: encoding.GetCodecV2(proto.Name)})
}

type codec struct{ encoding.CodecV2 }

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	if data.Len() > maxHeartbeatBytes {
		Yield()
	}
	return c.CodecV2.Unmarshal(data, v)
}
