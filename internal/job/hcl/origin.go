package hcl

import (
	"errors"
	"strings"

	"github.com/hashicorp/hcl/v2"

	"muster/internal/job"
	"muster/internal/job/render"
)

// origin is where in the file a field of the spec comes from.
type origin struct {
	block *block
	// name is that of the setting in the block, or "" if the field comes from the whole block.
	name string
	// These are as in job.Setting.
	presence              job.Presence
	inherited, incomplete bool
}

func (o origin) at() hcl.Range {
	if o.name == "" {
		return o.block.at
	}
	return o.block.rangeOf(o.name)
}

// origins maps the paths of a spec to the file. It is the file's job.Document.
type origins map[job.Path]origin

// Setting implements job.Document.
func (all origins) Setting(path job.Path) job.Setting {
	o, ok := all[path]
	if !ok {
		return job.Setting{}
	}

	s := job.Setting{Presence: o.presence, Name: o.name, Line: o.at().Start.Line, Inherited: o.inherited, Incomplete: o.incomplete}
	if o.name == "" {
		s.Name = o.block.kind
	}
	return s
}

// find returns the origin of any path. A field that has none of its own is taken
// to be a setting of the same name in its message's block, whether or not the
// block has it. Failing that, it has the origin of what holds it.
func (all origins) find(path job.Path) origin {
	if o, ok := all[path]; ok {
		return o
	}
	if parent, ok := all[path.Parent()]; ok && parent.name == "" {
		return origin{block: parent.block, name: path.Base()}
	}
	return all.find(path.Parent())
}

// complete has package job complete the spec, and places each of its problems in the file.
func (r *reader) complete(all origins) {
	report := job.Complete(r.spec, all)
	for _, p := range report.Errors {
		r.placeError(all.find(p.Path), p)
	}
	for _, p := range report.Warnings {
		r.warnf(all.find(p.Path).at(), "%s", p.Message)
	}
}

func (r *reader) placeError(o origin, p job.Problem) {
	if fault, ok := errors.AsType[*render.Error](p.Cause); ok {
		if at, ok := r.lineOfHeredoc(o, fault.Line); ok {
			r.errorf(at, "in the template: %s", fault.Cause)
			return
		}
	}

	switch p.Kind {
	case job.Missing:
		o.block.require(o.name)
	case job.NotAllowed:
		r.errorf(o.block.at, "%s", p.Message)
	case job.TooLarge:
		r.errorf(hcl.Range{}, "%s", tooLargeMessage)
	case job.BadValue:
		r.errorf(o.at(), "%s", p.Message)
	}
}

// lineOfHeredoc returns the place in the file of a line of a setting's value, if that is a heredoc.
func (r *reader) lineOfHeredoc(o origin, line int) (hcl.Range, bool) {
	at := o.block.body.Attributes[o.name].SrcRange
	lines := strings.SplitAfter(r.source.Text[at.Start.Byte:at.End.Byte], "\n")
	if line == 0 || line >= len(lines) || !strings.Contains(lines[0], "<<") {
		return hcl.Range{}, false
	}

	at.Start.Line += line
	at.Start.Byte += len(strings.Join(lines[:line], ""))
	return at, true
}
