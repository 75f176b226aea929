package hcl

import (
	"cmp"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/internal/job"
	"muster/internal/job/constraint"
	"muster/pb"
)

// rule is a constraint, an affinity or a spread that has been read. The spec keeps
// all rules in the groups, so one of the job's is read once and added to each.
type rule struct {
	// field is the group's list that it belongs in.
	field string
	// root has read the rule, and has its origins.
	root decoder
}

// addRules adds a copy of each rule to the group that d reads.
func (d decoder) addRules(rules []rule) {
	for _, r := range rules {
		added := d.element(r.root.block, r.field, proto.Clone(r.root.message))
		for path, o := range r.root.origins {
			if path == "" {
				d.origins[added.path] = o
			} else {
				d.origins[added.path.Field(string(path))] = o
			}
		}
	}
}

// decodeRules reads the rules of a job, a group or a task.
func (b *block) decodeRules() []rule {
	var rules []rule
	add := func(field string, child *block, m proto.Message) decoder {
		root := newRootDecoder(child, m)
		rules = append(rules, rule{field: field, root: root})
		return root
	}

	for _, child := range b.unlabelled("constraint") {
		c := &pb.Constraint{JobWide: b.kind == "job"}
		add("constraints", child, c).decodeConstraint(c)
		child.done()
	}

	affinities := b.unlabelled("affinity")
	var spreads []*block
	if b.kind != "task" {
		spreads = b.unlabelled("spread")
	}
	if why := job.NoEffect(b.spec, (*pb.Group)(nil), "affinities"); why != "" {
		ignoreBlocks(why, slices.Concat(affinities, spreads)...)
		return rules
	}

	for _, child := range affinities {
		a := &pb.Affinity{When: &pb.Constraint{}}
		affinity := add("affinities", child, a)
		affinity.child(child, "when", a.When).decodeConstraint(a.When)
		affinity.read("weight")
		child.done()
	}
	for _, child := range spreads {
		s := &pb.Spread{Targets: map[string]uint32{}}
		add("spreads", child, s).decodeSpread(s)
	}
	return rules
}

// operatorAliases maps the other spellings of operators to those that a spec has.
var operatorAliases = map[string]string{"==": "=", "is": "=", "not": "!=", "set_contains_all": "set_contains"}

// shorthandOperators may also be written as a setting, as in regexp = "^a".
var shorthandOperators = []string{
	"regexp", "version", "semver", "set_contains", "set_contains_any", constraint.DistinctHosts, constraint.DistinctProperty,
}

func (d decoder) decodeConstraint(c *pb.Constraint) {
	before := len(d.errors)
	d.read("attribute", "value")
	if operator, ok := d.oneOf("operator", slices.AppendSeq(slices.Clone(constraint.Operators), maps.Keys(operatorAliases))...); ok {
		c.Operator = cmp.Or(operatorAliases[operator], operator)
	}

	for _, operator := range shorthandOperators {
		text, ok := d.text(operator)
		if !ok {
			continue
		}
		switch {
		case d.has("operator") || c.Operator != "":
			d.errorf(d.rangeOf(operator), "this %s has two operators; give each a block of its own", d.kind)
		case operator == constraint.DistinctProperty:
			c.Attribute = text
			d.derive(operator, "attribute", job.Given)
		case d.presence("value") == job.Given:
			d.errorf(d.rangeOf(operator), "%s gives the value already; remove value", operator)
		default:
			c.Value = text
			d.derive(operator, "value", job.Given)
		}
		c.Operator = operator
	}

	if len(d.errors) > before {
		d.markIncomplete(d.path)
	}
}

// decodeSpread reads a spread. It checks the targets itself, because the spec has
// neither their labels nor their order.
func (d decoder) decodeSpread(s *pb.Spread) {
	d.read("attribute", "weight")

	labels := job.NameSet{}
	var total int64
	for _, target := range d.limited("targets", d.labelled("target")) {
		d.check(target.at, labels.Add("target", target.label))
		d.check(target.at, job.CheckName(target.label))

		value, ok := target.text("value")
		if !ok {
			value = target.label
		}
		percent, _ := target.number("percent", job.PercentLimit)
		total += percent
		if d.check(target.rangeOf("percent"), job.CheckSpreadTotal(total)) {
			s.Targets[value] = uint32(percent)
		}
		target.done()
	}
	d.done()
}
