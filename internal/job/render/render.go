// Package render checks and renders the templates of a job file. A template
// sees only what its Source gives it, runs within fixed limits, and never has a
// value that it read quoted in an error.
package render

import (
	"context"
	"crypto/sha256"
	"strings"
	"text/template"
	"time"

	"muster/pb"
)

// MaxSource bounds a template's text, in bytes.
const MaxSource = 1 << 20

// Source is the world as a template sees it.
type Source struct {
	Namespace string
	Job       string
	Env       func(name string) (string, bool)
	// Ask waits until the answer is known. Instances come whole, in order of id.
	Ask func(ctx context.Context, kind pb.Query_Kind, name string) (*pb.Answer, error)
}

// Result is a rendered template.
type Result struct {
	Text string
	// Digest is the same for two results that differ only by the time of day.
	Digest [sha256.Size]byte
}

// Check reports what is wrong with a template, as an *Error. Empty delimiters are the usual ones.
func Check(text, left, right string) error {
	_, err := new(rendering).parse(text, left, right)
	return err
}

// Render renders text with the settings of spec. A fault of the template is an *Error.
func Render(ctx context.Context, text string, spec *pb.Template, source Source) (Result, error) {
	r := &rendering{ctx: ctx, source: source, text: text, answers: map[question]*pb.Answer{}}
	t, err := r.parse(text, spec.LeftDelimiter, spec.RightDelimiter)
	if err != nil {
		return Result{}, err
	}
	if t.Option("missingkey=zero"); spec.ErrorOnMissingKey {
		t.Option("missingkey=error")
	}
	r.template = t.Funcs(r.meters())

	timeless, err := r.execute()
	result := Result{timeless, sha256.Sum256([]byte(timeless))}
	if err == nil && r.readClock {
		r.now = time.Now()
		result.Text, err = r.execute()
	}
	return result, err
}

// rendering is the state of one call of Render.
type rendering struct {
	ctx      context.Context
	source   Source
	text     string
	template *template.Template
	budget   budget

	answers    map[question]*pb.Answer
	scratch    *scratch
	now        time.Time
	readClock  bool
	readSecret bool
}

type question struct {
	kind pb.Query_Kind
	name string
}

func (r *rendering) execute() (string, error) {
	r.budget, r.scratch = newBudget(), &scratch{r.pay, map[string]any{}}
	text, err := r.executeTemplate(rootName)
	return text, explain(err)
}

func (r *rendering) executeTemplate(name string, data ...any) (string, error) {
	if r.template.Lookup(name) == nil {
		return "", fault("no template is defined with that name")
	}
	out := &output{rendering: r}
	err := r.template.ExecuteTemplate(out, name, append(data, nil)[0])
	return out.text.String(), err
}

// ask gives one answer to a question however often it is put, so that a result is of one piece.
func (r *rendering) ask(kind pb.Query_Kind, name string) (*pb.Answer, error) {
	if answer := r.answers[question{kind, name}]; answer != nil {
		return answer, nil
	}
	if len(r.answers) == maxQuestions || len(name) > maxName {
		return nil, faultf("it may read %d services and variables, with names of up to %d bytes", maxQuestions, maxName)
	}
	began := time.Now()
	answer, err := r.source.Ask(r.ctx, kind, name)
	r.budget.deadline = r.budget.deadline.Add(time.Since(began))
	if err != nil {
		return nil, unanswered{err}
	}
	r.answers[question{kind, name}] = answer
	return answer, nil
}

type output struct {
	*rendering
	text strings.Builder
}

func (o *output) Write(p []byte) (int, error) {
	if o.text.Len()+len(p) > maxOutput {
		return 0, errTooLong
	}
	if err := o.spend(len(p)); err != nil {
		return 0, err
	}
	return o.text.Write(p)
}
