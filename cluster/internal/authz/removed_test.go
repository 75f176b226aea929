package authz

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// releasedMessage is the text by which nodes of earlier releases recognize their removal.
const releasedMessage = "this node has been removed from the cluster, and its tasks are stopped; " +
	"to join again, move its data directory away and start with a token"

func TestEarlierReleasesRecognizeARemoval(t *testing.T) {
	got := status.Convert(RemovedStatus())
	if got.Code() != codes.Unauthenticated || got.Message() != releasedMessage {
		t.Errorf("the refusal is %v", got)
	}
}

func TestARemovalIsRecognizedWhateverItsWords(t *testing.T) {
	reworded := status.Convert(RemovedStatus()).Proto()
	reworded.Message = "other words"
	if !IsRemovedStatus(status.ErrorProto(reworded)) {
		t.Error("a removal in other words is not recognized")
	}

	if !IsRemovedStatus(status.Error(codes.Unauthenticated, releasedMessage)) {
		t.Error("a removal with no reason, as the last release sends it, is not recognized")
	}

	for _, err := range []error{
		nil,
		ErrRemoved,
		status.Error(codes.Unauthenticated, "other words"),
		status.Error(codes.PermissionDenied, releasedMessage),
		unauthenticated(reasonNoCertificate, releasedMessage),
		refusal(pb.Directory_WatchLeader_FullMethodName, Nodes, Credentials{}),
	} {
		if IsRemovedStatus(err) {
			t.Errorf("%v is taken for a removal", err)
		}
	}
}
