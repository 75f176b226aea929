package cli

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"
)

// openStream starts a call that answers with a stream of T.
type openStream[T any] func(context.Context) (grpc.ServerStreamingClient[T], error)

// readStream calls handle for each message of a stream, and opens the stream
// again if the leader changes.
func readStream[T any](ctx context.Context, c *client, open openStream[T], handle func(*T) error) error {
	return c.retry(ctx, func(progress func()) error {
		stream, err := open(ctx)
		if err != nil {
			return err
		}

		opened := time.Now()
		for {
			message, err := stream.Recv()
			// A node without a leader fails a call within this time. So a quiet
			// stream that has lasted longer did have a leader.
			if err == nil || time.Since(opened) > leaderTimeout/2 {
				progress()
			}
			if errors.Is(err, io.EOF) {
				return nil
			}
			if err != nil {
				return err
			}
			if err := handle(message); err != nil {
				return err
			}
		}
	})
}

// watcher reads a stream in the background, so that its owner can wait for other
// things too.
type watcher[T any] struct {
	messages chan *T
	// done receives the stream's error, which may be nil, and is then closed.
	done   chan error
	cancel context.CancelFunc
}

// watchStream starts a watcher. The caller must stop it.
func watchStream[T any](ctx context.Context, c *client, open openStream[T]) *watcher[T] {
	ctx, cancel := context.WithCancel(ctx)
	w := &watcher[T]{messages: make(chan *T), done: make(chan error, 1), cancel: cancel}
	go func() {
		defer close(w.done)
		w.done <- readStream(ctx, c, open, func(message *T) error {
			select {
			case w.messages <- message:
			case <-ctx.Done():
			}
			return nil
		})
	}()
	return w
}

// stop ends the stream, and waits for that. It may be called more than once.
func (w *watcher[T]) stop() {
	w.cancel()
	<-w.done
}
