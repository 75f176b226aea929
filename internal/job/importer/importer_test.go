package importer

import (
	"strings"
	"testing"
)

func TestOutputIsBounded(t *testing.T) {
	r := &Result{written: maxOutput}
	if err := r.Add(7, &Job{Argv: []string{"true"}}); err == nil || !strings.HasPrefix(err.Error(), "line 7:") {
		t.Errorf("got %v", err)
	}
}
