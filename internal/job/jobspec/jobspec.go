// Package jobspec reads job files, which are written in Nomad's HCL job
// specification. No setting is passed over: it takes effect, or is an error, or
// gets a warning that it can have no effect here.
//
// The command line reads a file with Read and sends the resulting Source. The
// leader reads that with ParseUntrusted, which touches no disk, so there is one
// reader and the API takes nothing that it has not checked.
package jobspec

import (
	"fmt"
	"io/fs"
	"strings"
	"sync/atomic"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// The limits of a job.
const (
	// MaxSize bounds a job file with its variables and the files that it reads,
	// and also the spec that it expands to.
	MaxSize = 1 << 20
	// MaxCount bounds a group's count.
	MaxCount = 1_000_000
	// MaxAttempts bounds the attempts of a reschedule block.
	MaxAttempts = 100
	// MaxPayload bounds what a trigger gives a run: its payload, and also its meta.
	MaxPayload = 16 << 10

	maxNesting   = 64
	maxOperators = 5000
	maxName      = 128
	maxGroups    = 100
	maxTasks     = 32 // in a group, as are the next two
	maxPorts     = 32
	maxChecks    = 32
	maxServices  = 100  // in a group or a task
	maxMounts    = 100  // of each of a group's volumes, and a task's mounts and devices
	maxInputs    = 100  // of each of a task's artifacts and templates
	maxBlocks    = 1000 // of one kind in a block
	maxGenerated = 10_000
	maxRules     = 100 // of each of constraint, affinity and spread
	maxCrons     = 100
	maxAfter     = 100
	maxNotify    = 10
)

// The namespace and the priority of a job that gives none.
const (
	DefaultNamespace = "default"
	DefaultPriority  = 50
)

// Job is a job file that has been read.
type Job struct {
	Spec     *pb.JobSpec
	Source   *pb.Source
	Warnings []Problem

	schedule Problem // where the setting that ends its schedule is
}

// Inputs is what a job file is given from outside.
type Inputs struct {
	// Namespace applies if the file names none.
	Namespace string
	// Environ is searched for NOMAD_VAR_x and MUSTER_VAR_x. VarFiles beat it,
	// and Vars, each NAME=VALUE, beat those.
	Environ  []string
	VarFiles []string
	Vars     []string
	// Dir is where file() looks for a relative path.
	Dir string
	// Watch limits the time and memory of evaluating. It is for a process that
	// ends on an error, since the evaluation is then left running.
	Watch bool
}

// Read reads a job file from its bytes.
func Read(filename string, content []byte, in Inputs) (*Job, error) {
	text, err := Text(filename, content)
	if err != nil {
		return nil, err
	}
	r := newReader(&pb.Source{Filename: strings.ToValidUTF8(filename, "?"), Text: text, Namespace: in.Namespace})
	r.readFile = func(path string) (string, error) { return r.readFromDisk(in.Dir, path) }
	read := func() (*Job, error) {
		r.takeInputs(in)
		return r.read()
	}
	if in.Watch {
		return r.watch(read)
	}
	return read()
}

// Parse reads a job from a Source alone, which has been accepted before.
func Parse(source *pb.Source) (*Job, error) {
	r, err := readerOf(source)
	if err != nil {
		return nil, err
	}
	return r.read()
}

func readerOf(source *pb.Source) (*reader, error) {
	if proto.Size(source) > MaxSize {
		return nil, tooLarge(source.GetFilename())
	}
	text, err := Text(source.GetFilename(), []byte(source.GetText()))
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
		r.given[name] = given{origin: "the variable " + name, literal: literal}
	}
	return r, nil
}

// reader holds the state of reading one file.
type reader struct {
	source   *pb.Source
	given    map[string]given
	readFile func(path string) (string, error)

	ctx    *hcl.EvalContext
	budget int // what expressions may still produce, in about bytes
	// evaluating is where the work is, for watch. It is nil before any, and while a file is loaded.
	evaluating atomic.Pointer[hcl.Range]
	// generated counts the blocks that dynamic blocks have made, and generatedText their bytes.
	generated, generatedText int
	// unknown holds each bare ${name} that is neither a variable nor a run-time value.
	unknown map[string]hcl.Range

	errors, warnings []Problem
	schedule         Problem
}

func newReader(source *pb.Source) *reader {
	return &reader{source: source, given: map[string]given{}, budget: maxExpansion, unknown: map[string]hcl.Range{}}
}

func (r *reader) read() (*Job, error) {
	return r.job(r.parse(r.source.Filename, r.source.Text))
}

// job evaluates the file's syntax, which is nil if it has errors.
func (r *reader) job(body *hclsyntax.Body) (*Job, error) {
	var spec *pb.JobSpec
	if body != nil {
		spec = r.file(body)
	}
	if len(r.errors) == 0 && (proto.Size(spec) > MaxSize || proto.Size(r.source) > MaxSize) {
		return nil, tooLarge(r.source.Filename)
	}
	if len(r.errors) > 0 {
		return nil, &Error{Problems: tidied(r.errors)}
	}
	return &Job{Spec: spec, Source: r.source, Warnings: tidied(r.warnings), schedule: r.schedule}, nil
}

func (r *reader) file(body *hclsyntax.Body) *pb.JobSpec {
	r.ctx = &hcl.EvalContext{Variables: map[string]cty.Value{}, Functions: r.functions()}
	r.prepare(body)
	top := &block{reader: r, what: "the top of a job file", body: body, at: body.SrcRange, scope: r.ctx}
	before := len(r.errors)
	top.static("variable", "variables", "locals", "job")
	if len(r.errors) > before {
		return nil
	}
	r.variables(top)
	r.locals(top)
	jobs := top.labelled("job")
	top.done()
	switch {
	case len(r.errors) > 0:
		return nil
	case len(jobs) == 0:
		r.fail(hcl.Range{}, `there is no job in this file; it needs a block such as: job "web" { ... }`)
		return nil
	case len(jobs) > 1:
		r.fail(jobs[1].at, "a file holds one job; move this one to a file of its own")
	}
	spec := jobs[0].job()
	r.warnUnknown(spec)
	return spec
}
