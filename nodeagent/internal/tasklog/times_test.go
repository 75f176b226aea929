package tasklog

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/types/known/timestamppb"
	"pgregory.net/rapid"

	"muster/internal/job/logline"
	"muster/internal/testing/expect"
	"muster/internal/testing/property"
	"muster/pb"
)

// second returns a time that is that many seconds into a test.
func second(n int) time.Time { return time.Unix(1_800_000_000+int64(n), 0) }

// timedLines reads a stream to its end, and returns each line after its second.
func timedLines(t rapid.TB, r *Reader) (lines []string) {
	defer r.Close()
	for {
		chunk, err := r.Next(context.Background(), List(r.dir)[stdout], true, minReadSize)
		if err != nil {
			t.Fatal(err)
		}
		if chunk == nil {
			return lines
		}
		if chunk.Gap {
			lines = append(lines, gap)
		}
		for line, at := range chunk.Lines() {
			lines = append(lines, fmt.Sprintf("%d %.10s", at.Unix()-second(0).Unix(), line))
		}
	}
}

func filtered(tb rapid.TB, dir string, options *pb.LogOptions) *Reader {
	filter, err := logline.NewFilter(options)
	if err != nil {
		tb.Fatal(err)
	}
	r := NewReader(dir, stdout, 0, 0)
	r.Filter = filter
	return r
}

func expectLines(t *testing.T, r *Reader, want ...string) {
	t.Helper()
	if diff := cmp.Diff(want, timedLines(t, r)); diff != "" {
		t.Error(diff)
	}
}

func TestALineHasTheTimeOfItsFirstByte(t *testing.T) {
	property.Check(t, func(rt *rapid.T) {
		dir := t.TempDir()
		maxSize := rapid.Int64Range(8, 200).Draw(rt, "size")
		since := rapid.IntRange(0, 10).Draw(rt, "since")
		until := rapid.IntRange(since, 30).Draw(rt, "until")
		grep := rapid.SampledFrom([]string{"", "a", "^ab", "(?i)B$"}).Draw(rt, "grep")

		var want []string
		line, began := "", 0
		w := NewWriter(dir, stdout, 1000, maxSize)
		writes := append(rapid.SliceOfN(rapid.StringMatching(`[ab\n]{1,6}`), 0, 25).Draw(rt, "writes"), "\n")
		for i, text := range writes {
			if rapid.Bool().Draw(rt, "restart") {
				w.Suspend()
				w = NewWriter(dir, stdout, 1000, maxSize)
			}
			w.AppendAt([]byte(text), second(i))
			for piece := range strings.Lines(text) {
				if line == "" {
					began = i
				}
				line += piece
				if body, ended := strings.CutSuffix(line, "\n"); ended {
					matches := map[string]bool{
						"": true, "a": strings.Contains(body, "a"), "^ab": strings.HasPrefix(body, "ab"), "(?i)B$": strings.HasSuffix(body, "b"),
					}
					if matches[grep] && since <= began && began <= until {
						want = append(want, fmt.Sprintf("%d %.10s", began, line))
					}
					line = ""
				}
			}
		}
		w.Close()

		options := &pb.LogOptions{Since: timestamppb.New(second(since)), Until: timestamppb.New(second(until)), Grep: grep}
		if diff := cmp.Diff(want, timedLines(rt, filtered(rt, dir, options))); diff != "" {
			rt.Fatal(diff)
		}
	})
}

func TestThePiecesOfALongLineShareItsTime(t *testing.T) {
	dir := t.TempDir()
	w := NewWriter(dir, stdout, 2, 1<<20)
	w.AppendAt([]byte(strings.Repeat("x", maxLineSize)), second(1))
	w.AppendAt([]byte("y\nnext\n"), second(2))
	w.Close()
	expectLines(t, NewReader(dir, stdout, 0, 0), "1 xxxxxxxxxx", "1 y\n", "2 next\n")
}

func TestLinesOfAnEarlierReleaseHaveTheNextTimeThatIsKnown(t *testing.T) {
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(stdout.path(dir, 0), []byte("old\n"), 0o644))
	expect.NoError(t, os.Chtimes(stdout.path(dir, 0), second(3), second(3)))
	expectLines(t, NewReader(dir, stdout, 0, 0), "3 old\n")

	w := NewWriter(dir, stdout, 2, 1<<20)
	w.AppendAt([]byte("new\n"), second(5))
	w.Close()
	expectLines(t, NewReader(dir, stdout, 0, 0), "5 old\n", "5 new\n")
}

func TestTimesOfOutputThatAPowerCutTookAreForgotten(t *testing.T) {
	dir := t.TempDir()
	w := NewWriter(dir, stdout, 2, 1<<20)
	for i, line := range []string{"kept\n", "a\n", "b\n"} {
		w.AppendAt([]byte(line), second(i))
	}
	w.Suspend()
	expect.NoError(t, os.Truncate(stdout.path(dir, 0), int64(len("kept\n"))))

	w = NewWriter(dir, stdout, 2, 1<<20)
	w.AppendAt([]byte("c\nd\n"), second(9))
	w.Close()
	expectLines(t, NewReader(dir, stdout, 0, 0), "0 kept\n", "9 c\n", "9 d\n")
}

func TestANoteStaysBeforeOutputThatIsCopiedLate(t *testing.T) {
	dir := t.TempDir()
	w := NewWriter(dir, stdout, 2, 1<<20)
	w.AppendAt([]byte("before\n"), second(1))
	w.Suspend()

	w = NewWriter(dir, stdout, 2, 1<<20)
	w.Note("a gap")
	w.AppendAt([]byte("after\n"), second(2))
	w.Close()
	expectLines(t, NewReader(dir, stdout, 0, 0), "1 before\n", "1 [muster: a", "2 after\n")
}

func TestASearchEndsWithItsContext(t *testing.T) {
	dir := t.TempDir()
	writeAttempt(dir, 2, 1<<20, "one\n")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := filtered(t, dir, &pb.LogOptions{Grep: "two"}).Next(ctx, List(dir)[stdout], true, minReadSize)
	if !errors.Is(err, context.Canceled) {
		t.Errorf("it has ended with %v", err)
	}
}

func TestDamagedTimesCostNoLine(t *testing.T) {
	property.Check(t, func(rt *rapid.T) {
		dir := t.TempDir()
		writeAttempt(dir, 2, 1<<20, "one\ntwo\nthree\n")
		damage := rapid.SliceOfN(rapid.SampledFrom([]byte{0, 0, 0, 0, 5, 9, 255}), 0, 5*markSize).Draw(rt, "marks")
		expect.NoError(t, os.WriteFile(stdout.timesPath(dir, 0), damage, 0o644))
		if lines := timedLines(rt, NewReader(dir, stdout, 0, 0)); len(lines) != 3 {
			rt.Fatalf("read %q", lines)
		}
	})
}

func TestTimesAreBoundedAsTheLogIs(t *testing.T) {
	dir := t.TempDir()
	const maxSize = 4 << 10
	w := NewWriter(dir, stdout, 2, maxSize)
	for i := range maxSize {
		w.AppendAt([]byte("\n"), second(i))
	}
	w.Close()

	entries, err := os.ReadDir(dir)
	expect.NoError(t, err)
	for _, entry := range entries {
		if info, _ := entry.Info(); len(entries) != 4 || info.Size() > maxSize+markSize {
			t.Errorf("of %d files, %s has %d bytes", len(entries), entry.Name(), info.Size())
		}
	}
}

func TestAGapIsToldOnlyIfItMayHaveHeldWantedLines(t *testing.T) {
	dir := t.TempDir()
	w := NewWriter(dir, stdout, 1, 8)
	w.AppendAt([]byte("rotated\n"), second(1))
	w.AppendAt([]byte("kept\n"), second(5))
	w.Close()
	expectLines(t, filtered(t, dir, &pb.LogOptions{Grep: "rotated"}), gap)
	expectLines(t, filtered(t, dir, &pb.LogOptions{Since: timestamppb.New(second(6))}))
}

func BenchmarkSearch(b *testing.B) {
	const line = "level=info msg=\"served a request\" method=GET path=/api/v1/orders/1234 status=200 took=12ms\n"
	const lines = 500_000
	dir := b.TempDir()
	w := NewWriter(dir, stdout, 10, 10<<20)
	for i := range lines {
		w.AppendAt([]byte(line), second(i))
	}
	w.Close()

	for _, grep := range []string{"timeout", `status=5\d\d`, "(?i)error", "panic|fatal"} {
		b.Run(grep, func(b *testing.B) {
			b.SetBytes(lines * int64(len(line)))
			for b.Loop() {
				if found := timedLines(b, filtered(b, dir, &pb.LogOptions{Grep: grep})); len(found) > 0 {
					b.Fatal(found)
				}
			}
		})
	}
}
