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

// These identify the google.rpc.ErrorInfo in a refusal. They are part of the protocol.
const (
	errorDomain         = "muster"
	reasonRemoved       = "NODE_REMOVED"
	reasonNoCertificate = "NO_CERTIFICATE"
)

// RemovedStatus returns the refusal that tells a node that it has been removed.
func RemovedStatus() error { return unauthenticated(reasonRemoved, ErrRemoved.Error()) }

// unauthenticated returns a refusal with a reason.
func unauthenticated(reason, message string) error {
	refusal, err := status.New(codes.Unauthenticated, message).
		WithDetails(&errdetails.ErrorInfo{Domain: errorDomain, Reason: reason})
	if err != nil {
		return err
	}
	return refusal.Err()
}

// IsRemovedStatus reports whether a member's answer says that this node has been removed.
// It is only for calls in which the node has shown its certificate, or has proved that it
// holds the key of one.
//
// A member of the last release gives no reason, so its refusal is known by its text.
func IsRemovedStatus(err error) bool {
	refusal := status.Convert(err)
	for _, detail := range refusal.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == errorDomain {
			return info.Reason == reasonRemoved
		}
	}
	return refusal.Code() == codes.Unauthenticated && refusal.Message() == ErrRemoved.Error()
}
