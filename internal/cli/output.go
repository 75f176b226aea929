package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"syscall"

	"golang.org/x/term"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
)

// output is standard output or standard error. It remembers a write that
// failed, so that a command whose result is cut short does not end in success.
type output struct {
	file    *os.File
	lastErr atomic.Pointer[error]
}

func (o *output) Write(p []byte) (int, error) {
	n, err := o.file.Write(p)
	// A closed pipe is no failure: its reader wants no more.
	if err != nil && !errors.Is(err, syscall.EPIPE) {
		o.lastErr.Store(&err)
	}
	return n, err
}

// writeError returns an error if any write has failed.
func (o *output) writeError() error {
	if err := o.lastErr.Load(); err != nil {
		return fmt.Errorf("the command is done, but its result could not be written: %w", errors.Unwrap(*err))
	}
	return nil
}

func (o *output) isTerminal() bool { return term.IsTerminal(int(o.file.Fd())) }

// size returns the size of the terminal, or zeros if the output is not one.
func (o *output) size() (columns, rows int) {
	columns, rows, _ = term.GetSize(int(o.file.Fd()))
	return max(0, columns), max(0, rows)
}

// escapeLine spells out control characters, so that text from a job or a task
// cannot drive the terminal.
func escapeLine(s string) string { return textfmt.EscapeControls(s, "\t") }

// escapeLines is escapeLine for text that may have several lines.
func escapeLines(s string) string { return textfmt.EscapeControls(s, "\t\n") }

// printf writes a line of the command's result to standard output.
func (in *invocation) printf(format string, args ...any) {
	fmt.Fprintln(in.stdout, escapeLines(fmt.Sprintf(format, args...)))
}

// notef writes a line that is not the command's result to standard error.
func (in *invocation) notef(format string, args ...any) {
	fmt.Fprintln(in.stderr, escapeLines(fmt.Sprintf(format, args...)))
}

func (in *invocation) warnf(format string, args ...any) {
	in.notef("warning: %s", fmt.Sprintf(format, args...))
}

func (in *invocation) printWarnings(warnings []string) {
	for _, warning := range warnings {
		in.warnf("%s", warning)
	}
}

// printVerbatim writes text that a file or a program must get unchanged. Only a
// terminal gets it escaped, and with a newline at its end.
func (in *invocation) printVerbatim(text string) {
	if in.stdout.isTerminal() {
		text = escapeLines(strings.TrimSuffix(text, "\n")) + "\n"
	}
	fmt.Fprint(in.stdout, text)
}

// printJSON writes a message as indented JSON.
func (in *invocation) printJSON(m proto.Message) error {
	return in.writeJSON(m, func(dst *bytes.Buffer, src []byte) error { return json.Indent(dst, src, "", "  ") })
}

// printJSONLine writes a message as one line of JSON.
func (in *invocation) printJSONLine(m proto.Message) error {
	return in.writeJSON(m, json.Compact)
}

// writeJSON passes the JSON through reformat, because protojson varies its
// spacing from build to build.
func (in *invocation) writeJSON(m proto.Message, reformat func(dst *bytes.Buffer, src []byte) error) error {
	encoded, err := protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}.Marshal(m)
	if err != nil {
		return err
	}
	var formatted bytes.Buffer
	if err := reformat(&formatted, encoded); err != nil {
		return err
	}
	_, err = fmt.Fprintln(in.stdout, formatted.String())
	return err
}
