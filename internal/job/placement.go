package job

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"muster/internal/base/textfmt"
	"muster/internal/job/constraint"
	"muster/pb"
)

// This file holds the rules that say where a group may run, and where it would rather.

const defaultWeight = 50

func (s scope) completePlacement(g *pb.Group) {
	var kept []*pb.Constraint
	for i, c := range g.Constraints {
		if s.element("constraints", i, c).completeConstraint(c) {
			kept = append(kept, c)
		}
	}
	g.Constraints = kept

	s.dropIneffective("affinities", "spreads")
	for i, a := range g.Affinities {
		s.element("affinities", i, a).completeAffinity(a)
	}
	for i, spread := range g.Spreads {
		s.element("spreads", i, spread).completeSpread(spread)
	}

	if max(len(g.Constraints), len(g.Affinities), len(g.Spreads)) > MaxRules {
		s.errorf(self, "a group can have at most %d each of constraint, affinity and spread", MaxRules)
	}
}

// completeConstraint returns false for a constraint that asks nothing, or that cannot be understood.
func (s scope) completeConstraint(c *pb.Constraint) bool {
	if s.setting(self).Incomplete {
		return false
	}
	c.Operator = cmp.Or(c.Operator, "=")
	c.JobWide = c.JobWide && constraint.CountsAllocs(c)
	if !slices.Contains(constraint.Operators, c.Operator) {
		s.errorf("operator", "there is no operator %q", c.Operator)
		return false
	}

	switch c.Operator {
	case constraint.DistinctHosts:
		on, err := strconv.ParseBool(cmp.Or(c.Value, "true"))
		if err != nil {
			s.errorf("value", "distinct_hosts is true or false")
		}
		c.Attribute, c.Value = "", ""
		return on
	case constraint.DistinctProperty:
		c.Value = cmp.Or(c.Value, "1")
		if n, err := strconv.Atoi(c.Value); err != nil || n < 1 || n > MaxCount {
			s.errorf("value", "value is how many allocs may share the property: a whole number from 1 to %d", MaxCount)
		}
	case constraint.IsSet, constraint.IsNotSet:
		if s.isSet("value") {
			s.warnf("value", "value has no effect: %s takes none", c.Operator)
		}
		c.Value = ""
	default:
		valueIsOfNode := s.checkComparedValue(c)
		attributeIsText := c.Attribute != "" && constraint.ReferencedName(c.Attribute) == ""
		if valueIsOfNode && attributeIsText {
			return true // The comparison is written the other way round.
		}
	}
	s.checkNodeValue("attribute", c.Attribute)
	return true
}

// checkComparedValue checks the right side of a comparison, and returns whether it names a value of the node.
func (s scope) checkComparedValue(c *pb.Constraint) bool {
	if !s.require("value") {
		return false
	}
	if _, err := constraint.Compile(c); err != nil {
		s.check("value", err)
		return false
	}
	if constraint.ReferencedName(c.Value) == "" {
		return false
	}
	s.checkNodeValue("value", c.Value)
	return true
}

// checkNodeValue checks that a field names something that a node can have.
func (s scope) checkNodeValue(field, text string) {
	name := constraint.ReferencedName(text)
	family, key, _ := strings.Cut(name, ".")
	anyKey := family == "attr" || family == "meta"
	switch {
	case !s.isMentioned(field):
		s.missing(field)
	case name == "":
		s.errorf(field, `%s must name a value of the node, as "${attr.kernel.name}", "${meta.rack}" and "${node.class}" do; it is %q`,
			s.name(field), text)
	case anyKey && key != "":
	case !slices.Contains(constraint.NodeProperties, name):
		hint := textfmt.Suggest(name, constraint.NodeProperties, "; it has ${attr.*}, ${meta.*} and ${node.*}")
		s.errorf(field, "a node has no ${%s}%s", name, hint)
	}
}

func (s scope) completeAffinity(a *pb.Affinity) {
	a.Weight = cmp.Or(a.Weight, defaultWeight)
	when := ensure(&a.When)
	s.child("when", when).completeConstraint(when)
	if constraint.CountsAllocs(when) {
		s.errorf(self, "an affinity cannot count allocs; use spread, or a constraint")
	}
}

func (s scope) completeSpread(spread *pb.Spread) {
	spread.Weight = cmp.Or(spread.Weight, defaultWeight)
	s.checkNodeValue("attribute", spread.Attribute)

	var total int64
	for _, percent := range spread.Targets {
		total += int64(percent)
	}
	s.check("targets", CheckSpreadTotal(total))
}

// CheckSpreadTotal says whether the targets of a spread may come to that many percent.
func CheckSpreadTotal(percent int64) error {
	if !PercentLimit.Allows(percent) {
		return fmt.Errorf("the targets come to %d percent; they can be at most %d", percent, PercentLimit.Max)
	}
	return nil
}
