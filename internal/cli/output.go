package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/term"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/internal/job/jobspec"
)

// printable spells out control characters, so that text from a job or a task
// cannot drive the terminal.
func printable(s string) string { return textfmt.Printable(s, "\t") }

func printableLines(s string) string { return textfmt.Printable(s, "\t\n") }

// output is standard output or standard error. It remembers a write that
// failed, so that a result that is cut short does not end in success.
type output struct {
	file   *os.File
	failed atomic.Pointer[error]
}

func (o *output) Write(p []byte) (int, error) {
	n, err := o.file.Write(p)
	if err != nil && !errors.Is(err, syscall.EPIPE) { // a reader that has gone wants no more
		o.failed.Store(&err)
	}
	return n, err
}

func (o *output) failure() error {
	if err := o.failed.Load(); err != nil {
		return fmt.Errorf("the command is done, but its result could not be written: %w", errors.Unwrap(*err))
	}
	return nil
}

func (o *output) isTerminal() bool { return term.IsTerminal(int(o.file.Fd())) }

// size returns zeros unless it is a terminal.
func (o *output) size() (columns, rows int) {
	columns, rows, _ = term.GetSize(int(o.file.Fd()))
	return max(0, columns), max(0, rows)
}

// show prints a result as JSON if that was asked for, and otherwise calls asText.
func (in *invocation) show(result proto.Message, asText func()) error {
	if !in.Bool("json") {
		asText()
		return nil
	}
	return in.writeJSON(result, "  ")
}

// writeJSON writes one line if indent is empty.
func (in *invocation) writeJSON(m proto.Message, indent string) error {
	loose, err := protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}.Marshal(m)
	if err != nil {
		return err
	}
	var tidy bytes.Buffer
	if indent == "" {
		err = json.Compact(&tidy, loose)
	} else {
		err = json.Indent(&tidy, loose, "", indent)
	}
	if err == nil {
		_, err = fmt.Fprintln(in.out, tidy.String())
	}
	return err
}

func number(n uint32) string { return strconv.FormatUint(uint64(n), 10) }

func shortID(id string) string { return id[:min(8, len(id))] }

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

func age(t *timestamppb.Timestamp) string {
	return when(t != nil, textfmt.Roughly(time.Since(t.AsTime())))
}

func clock(t *timestamppb.Timestamp) string { return t.AsTime().Local().Format(time.DateTime) }

// showing adapts a command that asks the cluster one thing, and prints the answer.
func showing[T proto.Message](ask func(*invocation, *client) (T, error), asText func(*invocation, T)) func(*invocation) error {
	return connected(func(in *invocation, c *client) error {
		answer, err := ask(in, c)
		if err != nil {
			return err
		}
		return in.show(answer, func() { asText(in, answer) })
	})
}

// printExactly writes text that a file or a program must get as it is. A terminal gets whole, harmless lines.
func (in *invocation) printExactly(text string) {
	if in.out.isTerminal() {
		text = printableLines(strings.TrimSuffix(text, "\n")) + "\n"
	}
	fmt.Fprint(in.out, text)
}

// say tells the user something that is not the command's result.
func (in *invocation) say(format string, args ...any) {
	fmt.Fprintln(in.err, printableLines(fmt.Sprintf(format, args...)))
}

// print writes a line of the result.
func (in *invocation) print(format string, args ...any) {
	fmt.Fprintln(in.out, printableLines(fmt.Sprintf(format, args...)))
}

func unlessDefault(namespace string) string {
	return when(namespace != jobspec.DefaultNamespace, namespace)
}
