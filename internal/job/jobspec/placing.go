package jobspec

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/zclconf/go-cty/cty"

	"muster/internal/base/textfmt"
	"muster/internal/job/constraint"
	"muster/pb"
)

// placing is where a job, a group or a task may run, and would rather.
type placing struct {
	constraints []*pb.Constraint
	affinities  []*pb.Affinity
	spreads     []*pb.Spread
}

// placing returns what the block inherits with its own added.
func (b *block) placing(spec *pb.JobSpec, p placing) placing {
	p = placing{slices.Clip(p.constraints), slices.Clip(p.affinities), slices.Clip(p.spreads)}
	for _, child := range b.all("constraint") {
		if c := child.constraint(); c != nil {
			c.JobWide = constraint.Counts(c) && b.kind == "job"
			p.constraints = append(p.constraints, c)
		}
		child.done()
	}
	affinities, spreads := b.all("affinity"), []*block(nil)
	if b.kind != "task" {
		spreads = b.all("spread")
	}
	if spec.PerNode() {
		noEffect("the job runs on every node that suits it", slices.Concat(affinities, spreads)...)
		affinities, spreads = nil, nil
	}
	for _, child := range affinities {
		p.affinities = append(p.affinities, child.affinity())
	}
	for _, child := range spreads {
		p.spreads = append(p.spreads, child.spread())
	}
	if max(len(p.constraints), len(p.affinities), len(p.spreads)) > maxRules {
		b.fail(b.at, "a group can have at most %d each of constraint, affinity and spread", maxRules)
	}
	return p
}

// operators maps each spelling to the one that a spec has.
var operators = func() map[string]string {
	all := map[string]string{"==": "=", "is": "=", "not": "!=", "set_contains_all": "set_contains"}
	for _, operator := range constraint.Operators {
		all[operator] = operator
	}
	return all
}()

// constraint returns nil for one that asks nothing, or is wrong.
func (b *block) constraint() *pb.Constraint {
	c, before := &pb.Constraint{Operator: "="}, len(b.errors)
	valueFrom, attributeFrom := "value", "attribute"
	b.text("attribute", &c.Attribute)
	hasValue := b.text("value", &c.Value)
	choice(b, "operator", &c.Operator, operators)

	// An operator may also be written as a setting.
	for _, operator := range []string{"regexp", "version", "semver", "set_contains", "set_contains_any", constraint.DistinctHosts, constraint.DistinctProperty} {
		var text string
		switch {
		case !b.text(operator, &text):
			continue
		case b.has("operator") || c.Operator != "=":
			b.fail(b.where(operator), "this %s has two operators; give each a block of its own", b.kind)
		case operator == constraint.DistinctProperty:
			c.Attribute, attributeFrom = text, operator
		case hasValue:
			b.fail(b.where(operator), "%s gives the value already; remove value", operator)
		default:
			c.Value, valueFrom, hasValue = text, operator, true
		}
		c.Operator = operator
	}
	if len(b.errors) > before {
		return nil
	}

	switch c.Operator {
	case constraint.DistinctHosts:
		on, err := strconv.ParseBool(cmp.Or(c.Value, "true"))
		if err != nil {
			b.fail(b.where(valueFrom), "distinct_hosts is true or false")
		}
		if !on {
			return nil
		}
		return &pb.Constraint{Operator: c.Operator}
	case constraint.DistinctProperty:
		c.Value = cmp.Or(c.Value, "1")
		if n, err := strconv.Atoi(c.Value); err != nil || n < 1 || n > MaxCount {
			b.fail(b.where("value"), "value is how many allocs may share the property: a whole number from 1 to %d", MaxCount)
		}
	case constraint.IsSet, constraint.IsNotSet:
		if c.Value = ""; hasValue {
			b.warn(b.where("value"), "value has no effect: %s takes none", c.Operator)
		}
	default:
		if _, err := constraint.Compile(c); !hasValue {
			b.require("value")
		} else if err != nil {
			b.fail(b.where(valueFrom), "%v", err)
		} else if constraint.Reference(c.Value) != "" {
			b.nodeValue(valueFrom, c.Value)
			if constraint.Reference(c.Attribute) == "" && c.Attribute != "" { // written the other way round
				return c
			}
		}
	}
	b.nodeValue(attributeFrom, c.Attribute)
	return c
}

// nodeValue checks that a setting names something that a node can have.
func (b *block) nodeValue(setting, text string) {
	name := constraint.Reference(text)
	switch family, key, _ := strings.Cut(name, "."); {
	case !b.has(setting):
		b.require(setting)
	case name == "":
		b.fail(b.where(setting), `%s must name a value of the node, as "${attr.kernel.name}", "${meta.rack}" and "${node.class}" do; it is %q`, setting, text)
	case (family == "attr" || family == "meta") && key != "" || slices.Contains(constraint.Names, name):
	default:
		b.fail(b.where(setting), "a node has no ${%s}%s", name, textfmt.Suggest(name, constraint.Names, "; it has ${attr.*}, ${meta.*} and ${node.*}"))
	}
}

func (b *block) affinity() *pb.Affinity {
	before := len(b.errors)
	a := &pb.Affinity{When: b.constraint(), Weight: 50}
	// A distinct_hosts that is false gives no constraint and no error.
	turnedOff := a.When == nil && len(b.errors) == before
	counts := a.When != nil && constraint.Counts(a.When)
	if counts || turnedOff || b.has(constraint.DistinctHosts) {
		b.fail(b.at, "an affinity cannot count allocs; use spread, or a constraint")
	}
	const wanted = "a whole number from -100 to 100, and not 0"
	if value, ok := b.value("weight", cty.Number, wanted); ok {
		n, _ := value.AsBigFloat().Int64()
		if a.Weight = int32(n); !value.AsBigFloat().IsInt() || n < -100 || n > 100 || n == 0 {
			b.fail(b.where("weight"), "weight must be %s", wanted)
		}
	}
	b.done()
	return a
}

func (b *block) spread() *pb.Spread {
	s := &pb.Spread{Weight: 50, Targets: map[string]uint32{}}
	b.text("attribute", &s.Attribute)
	b.nodeValue("attribute", s.Attribute)
	b.number("weight", &s.Weight, 1, 100)
	var sum uint32
	for _, target := range b.named(b.labelled("target"), maxRules) {
		value, percent := target.label, uint32(0)
		target.text("value", &value)
		target.number("percent", &percent, 0, 100)
		if s.Targets[value], sum = percent, sum+percent; sum > 100 {
			b.fail(target.where("percent"), "the targets come to %d percent; they can be at most 100", sum)
		}
		target.done()
	}
	b.done()
	return s
}
