package tasklog

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"muster/internal/testing/expect"
	"muster/internal/testing/property"
	"muster/pb"
)

var stdout = Stream{Task: "web.v1", Kind: pb.LogCursor_stdout}

// writeAttempt writes the output of one attempt at a task.
func writeAttempt(dir string, maxFiles uint32, maxSize int64, outputs ...string) {
	w := NewWriter(dir, stdout, maxFiles, maxSize)
	defer w.Close()
	for _, output := range outputs {
		w.Append([]byte(output))
	}
}

func fileContents(t rapid.TB, dir string) (contents []string) {
	for _, number := range List(dir)[stdout] {
		content, err := os.ReadFile(stdout.path(dir, number))
		if err != nil {
			t.Fatal(err)
		}
		contents = append(contents, string(content))
	}
	return contents
}

const gap = "<gap>"

// drain reads r to its end. It returns the text, with a mark for each gap, and the last cursor.
func drain(t rapid.TB, r *Reader, final bool) (text string, end *pb.LogCursor) {
	for {
		chunk, err := r.Next(context.Background(), List(r.dir)[stdout], final, minReadSize)
		if err != nil {
			t.Fatal(err)
		}
		if chunk == nil {
			return text, end
		}
		if chunk.Gap {
			text += gap
		}
		text += string(chunk.Data)
		end = chunk.Cursor
	}
}

func expectRead(t *testing.T, r *Reader, final bool, want string) *pb.LogCursor {
	t.Helper()
	t.Cleanup(r.Close)
	got, end := drain(t, r, final)
	if got != want {
		t.Errorf("read %.200q, want %.200q", got, want)
	}
	return end
}

func TestFilesEndOnLineBoundaries(t *testing.T) {
	endless := strings.Repeat("x", 8+maxLineSize)
	for name, c := range map[string]struct{ outputs, want []string }{
		"a file can be filled exactly":        {[]string{"one\ntwo\n"}, []string{"one\ntwo\n"}},
		"one write is split between lines":    {[]string{"one\nthree\n"}, []string{"one\n", "three\n"}},
		"a line that has begun is finished":   {[]string{"one\nth", "ree\nfour\n"}, []string{"one\nthree\n", "four\n"}},
		"a long line has a file to itself":    {[]string{"a\nlonger than a file\nb\n"}, []string{"a\n", "longer than a file\n", "b\n"}},
		"an endless line is cut":              {[]string{endless + "yz\n"}, []string{endless, "yz\n"}},
		"the oldest file goes":                {[]string{"first\nsecond\nthird\nfourth\n"}, []string{"second\n", "third\n", "fourth\n"}},
		"the last line is ended for the task": {[]string{"bye"}, []string{"bye\n"}},
		"a silent task has no file":           {},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			writeAttempt(dir, 3, 8, c.outputs...)
			if diff := cmp.Diff(c.want, fileContents(t, dir)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestListSortsByNumberAndSkipsOtherFiles(t *testing.T) {
	dir := t.TempDir()
	for _, name := range strings.Fields("web.v1.stdout.10 web.v1.stdout.9 db.stderr.0 db.stdout.old db.stdin.0 notes 7") {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
	}
	expect.NoError(t, os.Symlink("notes", filepath.Join(dir, "db.stderr.1")))
	want := map[Stream][]uint32{stdout: {9, 10}, {Task: "db", Kind: pb.LogCursor_stderr}: {0}}
	if diff := cmp.Diff(want, List(dir)); diff != "" {
		t.Error(diff)
	}
}

func TestReaderHoldsBackHalfALine(t *testing.T) {
	dir := t.TempDir()
	w := NewWriter(dir, stdout, 2, 1<<20)
	r := NewReader(dir, stdout, 0, 0)
	defer w.Close()
	expectRead(t, r, false, "")
	w.Append([]byte("one\ntw"))
	expectRead(t, r, false, "one\n")
	w.Append([]byte("o\nthr"))
	expectRead(t, r, false, "two\n")
	expectRead(t, r, true, "thr")

	tooLongToHold := strings.Repeat("x", maxLineSize)
	w.Append([]byte(tooLongToHold + "y"))
	expectRead(t, r, false, tooLongToHold)
}

func TestReaderFlagsWhatWasRotatedAwayUnread(t *testing.T) {
	dir := t.TempDir()
	writeAttempt(dir, 2, 4, "a\n")
	follower := NewReader(dir, stdout, 0, 0)
	at := expectRead(t, follower, false, "a\n")

	writeAttempt(dir, 2, 4, "b\nc\nd\ne\n")
	expectRead(t, NewReader(dir, stdout, 0, 0), false, gap+"c\nd\ne\n")
	expectRead(t, NewReader(dir, stdout, at.File, at.Offset), false, gap+"c\nd\ne\n")
	expectRead(t, follower, false, "b\nc\nd\ne\n") // It still has the first file open.

	writeAttempt(dir, 2, 4, "f\ng\nh\ni\nj\nk\n")
	expectRead(t, follower, false, "f\n"+gap+"i\nj\nk\n")
}

func TestTailLooksBackPastOneBuffer(t *testing.T) {
	dir := t.TempDir()
	long := strings.Repeat("x", 2*maxLineSize) + "\n"
	writeAttempt(dir, 2, 1<<20, "first\n", long, "last\n")
	for lines, want := range []string{"", "last\n", long + "last\n", "first\n" + long + "last\n", "first\n" + long + "last\n"} {
		expectRead(t, NewTailReader(dir, stdout, List(dir)[stdout], lines), false, want)
	}
}

func TestLogNotesOutputThatWasDropped(t *testing.T) {
	const notice = "[muster: 10 bytes of output were dropped, because the log could not be written]\n"
	for name, c := range map[string]struct{ before, after, want string }{
		"before the next output": {"a\n", "b\n", "a\n" + notice + "b\n"},
		"on a line of its own":   {"a", "b\n", "a\n" + notice + "b\n"},
		"when the task ends":     {"a\n", "", "a\n" + notice},
		"when it ends mid-line":  {"a", "", "a\n" + notice},
	} {
		t.Run(name, func(t *testing.T) {
			full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
			expect.SkipUnless(t, err == nil, "/dev/full")
			defer full.Close()
			dir := t.TempDir()
			w := NewWriter(dir, stdout, 2, 1<<20)
			w.Append([]byte(c.before))
			file := w.file
			w.file = full
			w.Append([]byte("lost\n"))
			w.Append([]byte("gone\n"))
			w.file = file
			if c.after != "" {
				w.Append([]byte(c.after))
			}
			w.Close()
			expectRead(t, NewReader(dir, stdout, 0, 0), true, c.want)
		})
	}
}

// This test compares random histories with a model, which is the text of all that was written.
func TestAnyHistoryReadsBackAsWritten(t *testing.T) {
	root := t.TempDir()
	property.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(root, "")
		if err != nil {
			t.Fatal(err)
		}
		maxFiles := rapid.Uint32Range(1, 4).Draw(t, "files")
		maxSize := rapid.Int64Range(1, 30).Draw(t, "size")
		w := NewWriter(dir, stdout, maxFiles, maxSize)
		r := NewReader(dir, stdout, 0, 0)
		defer func() {
			w.Close()
			r.Close()
		}()
		var written, seen string
		at := &pb.LogCursor{}
		wholeLines := func(s string) string { return s[:strings.LastIndexByte(s, '\n')+1] }

		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				output := rapid.SliceOfN(rapid.SampledFrom([]byte("abc\n")), 1, 20).Draw(t, "output")
				output = bytes.ReplaceAll(output, []byte("c"), fmt.Append(nil, len(written)))
				w.Append(output)
				written += string(output)
			},
			"restart the task": func(*rapid.T) {
				w.Close()
				if written != wholeLines(written) {
					written += "\n"
				}
				w = NewWriter(dir, stdout, maxFiles, maxSize)
			},
			"reconnect": func(*rapid.T) {
				r.Close()
				r = NewReader(dir, stdout, at.File, at.Offset)
			},
			"follow": func(t *rapid.T) {
				got, end := drain(t, r, false)
				seen += got
				pattern := strings.ReplaceAll(seen, gap, ".*")
				if r.gap { // The gap is reported only with the next whole line.
					pattern += ".*"
				}
				if !regexp.MustCompile("(?s)^" + pattern + "$").MatchString(wholeLines(written)) {
					t.Fatalf("read %q of %q", seen, written)
				}
				if end != nil {
					at = end
				}
			},
			"tail": func(t *rapid.T) {
				n := rapid.IntRange(0, 8).Draw(t, "lines")
				tail := NewTailReader(dir, stdout, List(dir)[stdout], n)
				defer tail.Close()
				kept := strings.SplitAfter(wholeLines(strings.Join(fileContents(t, dir), "")), "\n")
				want := strings.Join(kept[max(0, len(kept)-1-n):], "")
				if got, _ := drain(t, tail, false); got != want {
					t.Fatalf("the tail is %q, want %q", got, want)
				}
			},
			"": func(t *rapid.T) {
				files := fileContents(t, dir)
				if len(files) > int(maxFiles) || !strings.HasSuffix(written, strings.Join(files, "")) {
					t.Fatalf("the files hold %q of %q", files, written)
				}
				for i, content := range files {
					rotatedMidLine := i < len(files)-1 && content != wholeLines(content)
					overrunBeforeLastLine := int64(len(wholeLines(content[:len(content)-1]))) > maxSize
					if rotatedMidLine || overrunBeforeLastLine {
						t.Fatalf("file %d of %q ends in the wrong place", i, files)
					}
				}
			},
		})
	})
}
