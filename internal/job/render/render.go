// Package render checks and renders the templates of a job file. A template
// sees only what its Source gives it, runs within fixed limits, and never has a
// value that it read quoted in an error.
//
// Templates are those of text/template, which has no limits of its own. So
// parsing adds a call of a hook to each loop and each defined template
// (parse.go), and every function is wrapped to check the deadline and to count
// the size of its result (limits.go).
package render

import (
	"context"
	"crypto/sha256"
	"strings"
	"text/template"
	"time"

	"muster/pb"
)

// MaxTextBytes bounds a template's text, in bytes.
const MaxTextBytes = 1 << 20

// LargeBytes is the size from which a template's text, or the text and values that it makes, count as large.
const LargeBytes = 32 << 10

// Source is all that a template can read.
type Source struct {
	Namespace string
	Job       string
	Env       func(name string) (string, bool)
	// Query waits until the answer to a query is known. Instances come whole, in order of id.
	Query func(ctx context.Context, kind pb.Query_Kind, name string) (*pb.Answer, error)
	// AwaitRoom, unless it is nil, waits until there is memory for a large template. It is called at most once.
	AwaitRoom func(context.Context) error
}

// Result is a rendered template.
type Result struct {
	Text string
	// Digest is the same for two results that differ only by the time of day.
	Digest [sha256.Size]byte
}

// Check reports what is wrong with a template, as an *Error. Empty delimiters are the usual ones.
func Check(text, left, right string) error {
	_, err := new(renderer).parse(text, left, right)
	return err
}

// Render renders text with the settings of spec. A mistake in the template is an
// *Error. Any other error comes from the source or from ctx.
func Render(ctx context.Context, text string, spec *pb.Template, source Source) (Result, error) {
	r := &renderer{ctx: ctx, source: source, text: text, answers: map[queryKey]*pb.Answer{}}
	if len(text) > LargeBytes {
		if err := r.awaitRoom(); err != nil {
			return Result{}, err
		}
	}
	t, err := r.parse(text, spec.LeftDelimiter, spec.RightDelimiter)
	if err != nil {
		return Result{}, err
	}
	if spec.ErrorOnMissingKey {
		t.Option("missingkey=error")
	} else {
		t.Option("missingkey=zero")
	}
	r.template = t.Funcs(r.hooks())

	// The first pass has the clock at zero, so that the digest does not depend
	// on it. Only a template that reads the clock needs a second.
	var result Result
	result.Text, err = r.execute()
	result.Digest = sha256.Sum256([]byte(result.Text))
	if err == nil && r.readClock {
		r.now = time.Now()
		result.Text, err = r.execute()
	}
	return result, err
}

// renderer is the state of one call of Render.
type renderer struct {
	ctx      context.Context
	source   Source
	text     string
	template *template.Template

	answers    map[queryKey]*pb.Answer
	hasRoom    bool // AwaitRoom has been called
	readClock  bool // the template has called timestamp
	readSecret bool // the template has read a variable, so any value may hold a secret

	// These belong to one pass.
	now     time.Time
	budget  budget
	scratch *scratch
}

type queryKey struct {
	kind pb.Query_Kind
	name string
}

// execute makes one pass over the template.
func (r *renderer) execute() (string, error) {
	r.budget = newBudget()
	r.scratch = &scratch{charge: r.chargeValue, values: map[string]any{}}
	text, err := r.executeTemplate(rootName)
	if err != nil {
		return text, redactError(err)
	}
	return text, nil
}

// executeTemplate returns the output of a defined template. Templates can call it too.
func (r *renderer) executeTemplate(name string, data ...any) (string, error) {
	if r.template.Lookup(name) == nil {
		return "", safeError("no template is defined with that name")
	}
	out := &limitedWriter{renderer: r}
	err := r.template.ExecuteTemplate(out, name, first(data))
	return out.text.String(), err
}

// query asks the source. It gives one answer to a query however often that is
// made, so that the parts of a result agree with each other.
func (r *renderer) query(kind pb.Query_Kind, name string) (*pb.Answer, error) {
	key := queryKey{kind: kind, name: name}
	if answer := r.answers[key]; answer != nil {
		return answer, nil
	}
	if len(r.answers) == maxQueries || len(name) > maxQueryName {
		return nil, safeErrorf("it may read %d services and variables, with names of up to %d bytes", maxQueries, maxQueryName)
	}

	// The wait for an answer does not count against the template's time.
	began := time.Now()
	answer, err := r.source.Query(r.ctx, kind, name)
	r.budget.deadline = r.budget.deadline.Add(time.Since(began))
	if err != nil {
		return nil, externalError{err}
	}
	r.answers[key] = answer
	return answer, nil
}

// awaitRoom is called once the template has proved to be large. The wait does not count against its time.
func (r *renderer) awaitRoom() error {
	if r.hasRoom || r.source.AwaitRoom == nil {
		return nil
	}
	r.hasRoom = true
	began := time.Now()
	err := r.source.AwaitRoom(r.ctx)
	r.budget.deadline = r.budget.deadline.Add(time.Since(began))
	return err
}

// limitedWriter collects a template's output, within the limits.
type limitedWriter struct {
	renderer *renderer
	text     strings.Builder
}

func (w *limitedWriter) Write(p []byte) (int, error) {
	if w.text.Len()+len(p) > maxOutput {
		return 0, errOutputLimit
	}
	if err := w.renderer.charge(len(p)); err != nil {
		return 0, err
	}
	return w.text.Write(p)
}
