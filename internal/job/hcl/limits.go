package hcl

import (
	"runtime/metrics"
	"time"

	"github.com/hashicorp/hcl/v2/hclsyntax"

	"muster/internal/job"
)

// These bound the syntax of a file.
const (
	maxNesting   = 64
	maxOperators = 5000
	// maxBlocks bounds the blocks of one kind in a block.
	maxBlocks = 1000
	// maxGeneratedBlocks and maxGeneratedBytes bound what dynamic blocks make.
	maxGeneratedBlocks = 10_000
	maxGeneratedBytes  = 2 * job.MaxSize
)

// maxExpansion is the budget, in bytes, for what all of a file's expressions produce.
const maxExpansion = 16 * job.MaxSize

// The budget does not bound what one call into HCL's libraries costs on the way:
// text may become a number of a billion digits, YAML may alias itself into a
// billion values, and some conversions are quadratic. Such a call cannot be
// interrupted, so its time and memory are watched, and its process then exits.
const (
	maxEvaluation = 3 * time.Second
	maxMemory     = 512 << 20
	// maxTrivialSize bounds the text of a file that needs no watching.
	maxTrivialSize = 8 << 10
)

// withinLimits returns what read does, unless evaluating takes too much time or
// memory. Then read is left running, and the caller must end the process.
func (r *reader) withinLimits(read func() (*File, error)) (*File, error) {
	var file *File
	done := make(chan error, 1)
	go func() {
		var err error
		file, err = read()
		done <- err
	}()

	// Time is counted in ticks, so as to leave out any for which the process was suspended.
	const tick = 50 * time.Millisecond
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var spent time.Duration
	for {
		select {
		case err := <-done:
			return file, err
		case <-ticker.C:
		}

		at := r.evaluating.Load()
		if at == nil {
			continue
		}
		spent += tick
		if spent > maxEvaluation || memoryInUse() > maxMemory {
			const message = "evaluating the job takes more than the limit of 3 s or 512 MiB, which it reached here; " +
				"work this value out beforehand"
			return nil, &Error{Problems: []Problem{r.problem(*at, message)}}
		}
	}
}

func memoryInUse() uint64 {
	sample := []metrics.Sample{{Name: "/memory/classes/total:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// readUntimed is ReadFile with the clock stopped, since a path may be a pipe from a slow program.
func (r *reader) readUntimed(path string) ([]byte, error) {
	at := r.evaluating.Swap(nil)
	defer r.evaluating.Store(at)
	return ReadFile(path)
}

// isTrivial reports whether a file is small and computes nothing, so that it is sure to be cheap.
func (r *reader) isTrivial(body *hclsyntax.Body) bool {
	trivial := len(r.source.Text) <= maxTrivialSize && len(body.Blocks) == 1 && body.Blocks[0].Type == "job"
	visit(body, func(node hclsyntax.Node) {
		switch n := node.(type) {
		case *hclsyntax.Block:
			trivial = trivial && n.Type != "dynamic"
		case *hclsyntax.Body, hclsyntax.Blocks, hclsyntax.Attributes, *hclsyntax.Attribute,
			*hclsyntax.LiteralValueExpr, *hclsyntax.TemplateExpr, *hclsyntax.TemplateWrapExpr, *hclsyntax.ScopeTraversalExpr,
			*hclsyntax.TupleConsExpr, *hclsyntax.ObjectConsExpr, *hclsyntax.ObjectConsKeyExpr:
		default:
			trivial = false
		}
	})
	return trivial
}
