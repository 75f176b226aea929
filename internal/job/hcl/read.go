package hcl

import (
	"fmt"
	"io/fs"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"google.golang.org/protobuf/proto"

	"muster/internal/job"
	"muster/pb"
)

// File is a job file that has been read.
type File struct {
	Spec     *pb.JobSpec
	Source   *pb.Source
	Warnings []Problem

	// scheduleEnd is the place of the setting that ends the job's schedule. It has no message.
	scheduleEnd Problem
}

// CheckDue refuses a schedule whose due times have all passed.
func (j *File) CheckDue(now time.Time) error {
	err := job.CheckDue(j.Spec, now)
	if err == nil {
		return nil
	}
	problem := j.scheduleEnd
	problem.Message = err.Error()
	return &Error{Problems: []Problem{problem}}
}

// Inputs is what a job file is given from outside.
type Inputs struct {
	// Namespace applies if the file names none.
	Namespace string
	// Environ is searched for NOMAD_VAR_x and MUSTER_VAR_x. VarFiles override
	// it, and Vars, each NAME=VALUE, override those.
	Environ  []string
	VarFiles []string
	Vars     []string
	// Dir is where file() looks for a relative path.
	Dir string
	// LimitCost limits the time and memory of evaluating. It is for a process that
	// exits on an error, because the evaluation is then left running.
	LimitCost bool
}

// Read reads a job file from its bytes.
func Read(filename string, content []byte, in Inputs) (*File, error) {
	text, err := DecodeText(filename, content)
	if err != nil {
		return nil, err
	}

	r := newReader(&pb.Source{Filename: strings.ToValidUTF8(filename, "?"), Text: text, Namespace: in.Namespace})
	r.readFile = func(path string) (string, error) { return r.readFromDisk(in.Dir, path) }
	read := func() (*File, error) {
		r.collectInputs(in)
		return r.read()
	}
	if in.LimitCost {
		return r.withinLimits(read)
	}
	return read()
}

// Parse reads a job from a Source alone. It does not limit the time or the memory
// that this takes, so a Source from a caller goes to ParseUntrusted.
func Parse(source *pb.Source) (*File, error) {
	r, err := newSourceReader(source)
	if err != nil {
		return nil, err
	}
	return r.read()
}

// reader holds the state of reading one file.
type reader struct {
	source *pb.Source
	// inputs holds the values of variables that come from outside the file.
	inputs map[string]input
	// readFile serves file() and fileexists().
	readFile func(path string) (string, error)

	ctx *hcl.EvalContext
	// budget is about how many more bytes expressions may produce.
	budget int
	// evaluating is the place of the expression under way, for withinLimits. It is
	// nil before the first, and while a file is loaded.
	evaluating atomic.Pointer[hcl.Range]
	// generatedBlocks counts the blocks that dynamic blocks have made, and generatedBytes their text.
	generatedBlocks, generatedBytes int
	// references holds the places of each ${name} that is left to the node, and is not escaped.
	references map[string][]hcl.Range

	sensitive sensitiveTexts

	// spec is the spec that is being decoded.
	spec             *pb.JobSpec
	errors, warnings []Problem
	scheduleEnd      Problem
}

func newReader(source *pb.Source) *reader {
	return &reader{
		source:     source,
		inputs:     map[string]input{},
		ctx:        &hcl.EvalContext{Variables: map[string]cty.Value{}},
		budget:     maxExpansion,
		references: map[string][]hcl.Range{},
	}
}

// newSourceReader returns a reader that takes its variables and its files from source.
func newSourceReader(source *pb.Source) (*reader, error) {
	if proto.Size(source) > job.MaxSize {
		return nil, tooLarge(source.GetFilename())
	}
	text, err := DecodeText(source.GetFilename(), []byte(source.GetText()))
	if err != nil {
		return nil, err
	}

	r := newReader(&pb.Source{Filename: source.Filename, Text: text, Namespace: source.Namespace, Files: source.Files})
	r.readFile = func(path string) (string, error) {
		if content, ok := source.Files[path]; ok {
			return content, nil
		}
		return "", fmt.Errorf("the file %s was not sent with the job: %w", path, fs.ErrNotExist)
	}
	for name, literal := range source.Variables {
		r.inputs[name] = input{origin: "the variable " + name, literal: literal}
	}
	return r, nil
}

func (r *reader) read() (*File, error) {
	return r.evaluateFile(r.parse(r.source.Filename, r.source.Text))
}

// evaluateFile makes a job of the file's syntax, which is nil if it has errors.
func (r *reader) evaluateFile(body *hclsyntax.Body) (*File, error) {
	if body != nil {
		r.refuseHidden()
		if b := r.jobBlock(body); b != nil {
			all := r.decodeJob(b)
			r.complete(all)
			r.warnOfLiterals(all)
		}
	}

	if len(r.errors) > 0 {
		return nil, r.err()
	}
	r.source.Sensitive = r.sensitive.sorted()
	if proto.Size(r.source) > job.MaxSize {
		return nil, tooLarge(r.source.Filename)
	}
	warnings := r.sensitive.hideIn(firstProblems(r.warnings))
	return &File{Spec: r.spec, Source: r.source, Warnings: warnings, scheduleEnd: r.scheduleEnd}, nil
}

// jobBlock evaluates the variables and locals of a file, and returns its job
// block. It returns nil if errors make it pointless to go on.
func (r *reader) jobBlock(body *hclsyntax.Body) *block {
	r.prepare(body)
	top := &block{reader: r, description: "the top of a job file", body: body, at: body.SrcRange, scope: r.ctx}
	before := len(r.errors)
	top.refuseDynamic("variable", "variables", "locals", "job")
	if len(r.errors) > before {
		return nil
	}

	r.evaluateVariables(top)
	r.evaluateLocals(top)
	jobs := top.labelled("job")
	top.done()
	switch {
	case len(r.errors) > 0:
		return nil
	case len(jobs) == 0:
		r.errorf(hcl.Range{}, `there is no job in this file; it needs a block such as: job "web" { ... }`)
		return nil
	case len(jobs) > 1:
		r.errorf(jobs[1].at, "a file holds one job; move this one to a file of its own")
	}
	return jobs[0]
}
