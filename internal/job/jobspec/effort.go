package jobspec

import (
	"runtime/metrics"
	"time"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
)

// The budget bounds what expressions produce, but not what one call into HCL's
// libraries costs on the way: text may become a number of a billion digits, YAML
// may alias itself into a billion values, and some conversions are quadratic.
// Such a call cannot be interrupted, so it is watched, and its process then ends.
const (
	maxEvaluation = 3 * time.Second
	maxMemory     = 512 << 20
	// maxPlain bounds the text of a file that needs no watching.
	maxPlain = 8 << 10
)

// watch returns what read does, unless evaluating takes too much time or memory.
// Then read is left running, and the caller must end the process.
func (r *reader) watch(read func() (*Job, error)) (*Job, error) {
	var job *Job
	done := make(chan error, 1)
	go func() {
		var err error
		job, err = read()
		done <- err
	}()

	// Ticks are counted, so that time for which the process was stopped is not.
	const step = 50 * time.Millisecond
	ticker := time.NewTicker(step)
	defer ticker.Stop()
	for spent := time.Duration(0); ; {
		select {
		case err := <-done:
			return job, err
		case <-ticker.C:
		}
		if at := r.evaluating.Load(); at != nil {
			if spent += step; spent > maxEvaluation || memoryHeld() > maxMemory {
				return nil, &Error{[]Problem{r.problem(*at,
					"evaluating the job takes more than the limit of 3 s or 512 MiB, which it reached here; work this value out beforehand")}}
			}
		}
	}
}

func memoryHeld() uint64 {
	sample := []metrics.Sample{{Name: "/memory/classes/total:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// load is ReadFile off the clock, since a path may be a pipe from a slow program.
func (r *reader) load(path string) ([]byte, error) {
	at := r.evaluating.Swap(nil)
	defer r.evaluating.Store(at)
	return ReadFile(path)
}

// plain reports whether a file is small and computes nothing, so that it is sure to be cheap.
func (r *reader) plain(body *hclsyntax.Body) bool {
	plain := len(r.source.Text) <= maxPlain && len(body.Blocks) == 1 && body.Blocks[0].Type == "job"
	hclsyntax.VisitAll(body, func(node hclsyntax.Node) hcl.Diagnostics { //nolint:errcheck // the visitor returns none
		switch n := node.(type) {
		case *hclsyntax.Block:
			plain = plain && n.Type != "dynamic"
		case *hclsyntax.Body, hclsyntax.Blocks, hclsyntax.Attributes, *hclsyntax.Attribute,
			*hclsyntax.LiteralValueExpr, *hclsyntax.TemplateExpr, *hclsyntax.TemplateWrapExpr, *hclsyntax.ScopeTraversalExpr,
			*hclsyntax.TupleConsExpr, *hclsyntax.ObjectConsExpr, *hclsyntax.ObjectConsKeyExpr:
		default:
			plain = false
		}
		return nil
	})
	return plain
}
