package template

import (
	"context"
	"errors"
	"time"
)

const (
	// maxLargeRenders is how many large templates a node renders at once.
	maxLargeRenders = 4
	// turnTimeout is how long a large template may keep its turn while it waits for an answer.
	turnTimeout = 250 * time.Millisecond
)

var errTurnTimeout = errors.New("the answer is slow to come")

// Limiter bounds the memory that a node's templates take while they are rendered and
// written. Small ones never wait for it, and large ones take turns.
type Limiter chan struct{}

// NewLimiter returns the limiter for one node.
func NewLimiter() Limiter { return make(Limiter, maxLargeRenders) }

// turn is one template's place among the large ones. It is taken when the template proves to be large.
type turn struct {
	limiter Limiter
	taken   bool
}

func (t *turn) take(ctx context.Context) error {
	if t.taken {
		return nil
	}
	select {
	case t.limiter <- struct{}{}:
		t.taken = true
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (t *turn) release() {
	if t.taken {
		<-t.limiter
		t.taken = false
	}
}
