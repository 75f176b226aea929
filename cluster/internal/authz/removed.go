package authz

import (
	"errors"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// ErrRemoved is how a node ends that has been removed from the cluster.
//
// Its text must not change. Nodes of earlier releases recognize RemovedStatus by its code and its message.
var ErrRemoved = errors.New("this node has been removed from the cluster, and its tasks are stopped; " +
	"to join again, move its data directory away and start with a token")

// These identify the google.rpc.ErrorInfo in RemovedStatus. They are part of the protocol.
const (
	errorDomain   = "muster"
	reasonRemoved = "NODE_REMOVED"
)

// RemovedStatus returns the refusal that tells a node that it has been removed.
func RemovedStatus() error {
	refusal, err := status.New(codes.Unauthenticated, ErrRemoved.Error()).
		WithDetails(&errdetails.ErrorInfo{Domain: errorDomain, Reason: reasonRemoved})
	if err != nil {
		return err
	}
	return refusal.Err()
}

// IsRemovedStatus reports whether a call failed with RemovedStatus.
func IsRemovedStatus(err error) bool {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == errorDomain && info.Reason == reasonRemoved {
			return true
		}
	}
	return false
}
