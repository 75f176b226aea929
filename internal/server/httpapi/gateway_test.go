package httpapi

import (
	"encoding/json"
	"testing"

	"muster/internal/testing/expect"
	"muster/pb"
)

func TestEveryCallHasARoute(t *testing.T) {
	var file struct {
		Paths map[string]map[string]struct{ OperationID string }
	}
	expect.NoError(t, json.Unmarshal(openAPI, &file))
	routed := map[string]bool{}
	for _, methods := range file.Paths {
		for _, operation := range methods {
			routed[operation.OperationID] = true
		}
	}

	calls := pb.File_pb_control_proto.Services().ByName("Control").Methods()
	for i := range calls.Len() {
		if name := string(calls.Get(i).Name()); !routed[name] {
			t.Errorf("%s has no route; add one to pb/http.yaml, and run `task generate`", name)
		}
	}
}
