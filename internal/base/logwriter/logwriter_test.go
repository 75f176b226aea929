package logwriter

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"muster/internal/testing/expect"
)

func TestAStalledDestinationBlocksNoWriteAndLearnsWhatItMissed(t *testing.T) {
	const records = 5000
	reader, pipe := io.Pipe()
	w := New(pipe, func(dropped int) []byte { return fmt.Appendf(nil, "dropped %d\n", dropped) })
	for i := range records {
		fmt.Fprintf(w, "%d %s\n", i, strings.Repeat("x", 1000))
	}

	go func() {
		w.Flush(expect.Timeout)
		pipe.Close()
	}()
	written, err := io.ReadAll(reader)
	expect.NoError(t, err)

	next, missed := 0, 0
	for line := range strings.Lines(string(written)) {
		var dropped int
		if _, err := fmt.Sscanf(line, "dropped %d", &dropped); err == nil {
			next += dropped
			missed += dropped
			continue
		}
		if !strings.HasPrefix(line, fmt.Sprint(next, " ")) {
			t.Fatalf("record %.10s came in place of %d", line, next)
		}
		next++
	}
	if next != records || missed == 0 {
		t.Errorf("%d of %d records are accounted for, and %d were dropped", next, records, missed)
	}
}
