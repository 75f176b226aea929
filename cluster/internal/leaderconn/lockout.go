package leaderconn

import (
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/identity"
)

// Lockout records whether the dates of certificates keep this node from every member that is up.
// A node whose clock is far off fails every handshake, and would otherwise seem to be cut off.
type Lockout struct {
	NodeName string
	Log      *slog.Logger

	active atomic.Bool
}

// IsActive reports whether the node is locked out.
func (l *Lockout) IsActive() bool { return l.active.Load() }

// Err returns the error for a command on a node that is locked out. Its code is not
// Unavailable, because the command would take that for a lost quorum, and advise a recovery.
func (l *Lockout) Err() error { return status.Error(codes.FailedPrecondition, l.message()) }

// set logs a warning when a lockout begins.
func (l *Lockout) set(active bool) {
	wasActive := l.active.Swap(active)
	if active && !wasActive {
		l.Log.Warn(l.message())
	}
}

func (l *Lockout) message() string {
	return fmt.Sprintf("node %s cannot talk to the members, because a certificate has expired or is not yet valid "+
		"by its clock or by theirs. Its own clock says %s. Tasks keep running. To cure it, %s",
		l.NodeName, time.Now().UTC().Format(time.RFC3339), identity.ClockAdvice)
}
