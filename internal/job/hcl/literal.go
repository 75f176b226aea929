package hcl

import (
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"

	"muster/internal/job"
)

// warnOfLiterals warns of each ${name} that nothing will resolve, unless it was written as $${name}.
func (r *reader) warnOfLiterals(all origins) {
	if len(r.references) == 0 || len(r.errors) > 0 {
		return
	}

	warned := map[hcl.Range]bool{}
	unescaped := func(name string) bool { return len(r.references[name]) > 0 }
	for _, literal := range job.Literals(r.spec, unescaped) {
		at, found := r.placeReference(all.find(literal.Path), literal.Name)
		if found && !warned[at] {
			warned[at] = true
			r.warnf(at, "${%s} %s, and stays as typed; write $${%[1]s} if that is what you want", literal.Name, literal.Why)
		}
	}
}

// placeReference returns where the file has the ${name} that has ended up in a setting.
// It returns false if the setting has the name only in its escaped form.
func (r *reader) placeReference(o origin, name string) (hcl.Range, bool) {
	places := r.references[name]
	slices.SortFunc(places, func(a, b hcl.Range) int { return a.Start.Byte - b.Start.Byte })

	setting := o.block.body.SrcRange
	if attribute := o.block.body.Attributes[o.name]; attribute != nil {
		setting = attribute.SrcRange
	}
	if i := slices.IndexFunc(places, setting.Overlaps); i >= 0 {
		return places[i], true
	}
	if strings.Contains(string(setting.SliceBytes([]byte(r.source.Text))), "$${"+name+"}") {
		return hcl.Range{}, false
	}
	// It has come through a local or a variable, or from a block further out.
	return places[0], true
}
