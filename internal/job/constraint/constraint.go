// Package constraint tests nodes against the constraints and affinities of a job
// file, and resolves the ${name}s by which a job file refers to a node.
package constraint

import (
	"fmt"
	"strconv"

	"muster/pb"
)

// These two operators count allocs, so placement applies them and not this package.
const (
	DistinctHosts    = "distinct_hosts"
	DistinctProperty = "distinct_property"
)

// IsSet and IsNotSet are the operators that take no value.
const (
	IsSet    = "is_set"
	IsNotSet = "is_not_set"
)

// Operators lists every operator, in the one spelling that a spec has.
var Operators = []string{
	"=", "!=", ">", ">=", "<", "<=", "regexp", "set_contains", "set_contains_any", "version", "semver",
	IsSet, IsNotSet, DistinctHosts, DistinctProperty,
}

// CountsAllocs reports whether the constraint depends on where other allocs are, and
// not on the node alone.
func CountsAllocs(c *pb.Constraint) bool {
	return c.Operator == DistinctHosts || c.Operator == DistinctProperty
}

// Predicate reports whether a node meets a constraint.
type Predicate func(Node) bool

// Compile returns the predicate for a constraint. If the constraint is invalid
// it also returns an error, and the predicate then matches no node.
func Compile(c *pb.Constraint) (Predicate, error) {
	if c.Operator == IsSet || c.Operator == IsNotSet {
		wantSet := c.Operator == IsSet
		return func(n Node) bool {
			_, set := n.Resolve(c.Attribute)
			return set == wantSet
		}, nil
	}

	matcherFor := newMatcher
	if c.Attribute == kernelVersion {
		matcherFor = newKernelMatcher
	}

	// A plain value is parsed once. A reference differs from node to node.
	var constant matcher
	if ReferencedName(c.Value) == "" {
		var err error
		constant, err = matcherFor(c.Operator, c.Value)
		if err != nil {
			return func(Node) bool { return false }, err
		}
	}

	return func(n Node) bool {
		left, hasLeft := n.Resolve(c.Attribute)
		right, hasRight := n.Resolve(c.Value)
		if !hasLeft || !hasRight {
			// What is unset differs from any value, and stands in no other relation.
			return c.Operator == "!=" && hasLeft != hasRight
		}
		if constant != nil {
			return constant(left)
		}
		matches, err := matcherFor(c.Operator, right)
		return err == nil && matches(left)
	}, nil
}

// Describe returns a constraint as one phrase, such as ${meta.rack} = "r1".
func Describe(c *pb.Constraint) string {
	operand := func(text string) string {
		if ReferencedName(text) != "" {
			return text
		}
		return strconv.Quote(text)
	}
	switch c.Operator {
	case DistinctHosts:
		return c.Operator
	case DistinctProperty:
		return fmt.Sprintf("%s %s (at most %s each)", c.Operator, c.Attribute, c.Value)
	case IsSet, IsNotSet:
		return operand(c.Attribute) + " " + c.Operator
	}
	return operand(c.Attribute) + " " + c.Operator + " " + operand(c.Value)
}
