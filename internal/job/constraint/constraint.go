// Package constraint tests nodes against the constraints and affinities of a job
// file, and resolves the ${name}s by which a job file refers to a node.
package constraint

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/go-version"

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
var Operators = strings.Fields(`= != > >= < <= regexp set_contains set_contains_any version semver
	is_set is_not_set distinct_hosts distinct_property`)

// Counts reports whether the constraint is about other allocs, and not the node alone.
func Counts(c *pb.Constraint) bool {
	return c.Operator == DistinctHosts || c.Operator == DistinctProperty
}

// Test reports whether a node meets a constraint.
type Test func(Node) bool

// Compile returns the test for a constraint, or what is wrong with its value.
func Compile(c *pb.Constraint) (Test, error) {
	if c.Operator == IsSet || c.Operator == IsNotSet {
		return func(n Node) bool {
			_, set := n.Value(c.Attribute)
			return set == (c.Operator == IsSet)
		}, nil
	}
	var fixed func(string) bool
	if Reference(c.Value) == "" {
		var err error
		if fixed, err = comparison(c.Operator, c.Value); err != nil {
			return func(Node) bool { return false }, err
		}
	}
	return func(n Node) bool {
		left, hasLeft := n.Value(c.Attribute)
		right, hasRight := n.Value(c.Value)
		if !hasLeft || !hasRight {
			return c.Operator == "!=" && hasLeft != hasRight
		} else if fixed != nil {
			return fixed(left)
		}
		holds, err := comparison(c.Operator, right)
		return err == nil && holds(left)
	}, nil
}

func comparison(operator, right string) (func(left string) bool, error) {
	switch operator {
	case "=", "!=":
		return func(left string) bool { return (left == right) == (operator == "=") }, nil
	case ">", ">=", "<", "<=":
		return func(left string) bool { return ordered(operator, compare(left, right)) }, nil
	case "regexp":
		pattern, err := regexp.Compile(right)
		if err != nil {
			return nil, err
		}
		return pattern.MatchString, nil
	case "set_contains":
		return func(left string) bool { return shared(left, right) == len(items(right)) }, nil
	case "set_contains_any":
		return func(left string) bool { return shared(left, right) > 0 }, nil
	case "version":
		wanted, err := version.NewConstraint(right)
		if err != nil {
			return nil, badRange(right)
		}
		return func(left string) bool {
			v, err := version.NewVersion(left)
			return err == nil && wanted.Check(v)
		}, nil
	case "semver":
		return semverRange(right)
	}
	return nil, fmt.Errorf("there is no operator %q", operator)
}

// compare orders numbers as numbers, and all else as text.
func compare(left, right string) int {
	if a, err := strconv.ParseInt(left, 10, 64); err == nil {
		if b, err := strconv.ParseInt(right, 10, 64); err == nil {
			return cmp.Compare(a, b)
		}
	}
	if a, err := strconv.ParseFloat(left, 64); err == nil {
		if b, err := strconv.ParseFloat(right, 64); err == nil {
			return cmp.Compare(a, b)
		}
	}
	return cmp.Compare(left, right)
}

func ordered(operator string, order int) bool {
	if operator == "!=" {
		return order != 0
	}
	return strings.Contains(operator, [...]string{"<", "=", ">"}[order+1])
}

func items(list string) []string {
	all := strings.Split(list, ",")
	for i, item := range all {
		all[i] = strings.TrimSpace(item)
	}
	return all
}

// shared counts the items of wanted that have holds.
func shared(have, wanted string) int {
	held := items(have)
	return len(slices.DeleteFunc(items(wanted), func(item string) bool { return !slices.Contains(held, item) }))
}

// semverRange differs from version in that a pre-release is ordered like any other.
func semverRange(text string) (func(string) bool, error) {
	var clauses []func(*version.Version) bool
	for _, clause := range items(text) {
		number := strings.TrimLeft(clause, "<>=! ")
		operator := cmp.Or(strings.TrimSpace(strings.TrimSuffix(clause, number)), "=")
		bound, err := version.NewSemver(number)
		if err != nil || !slices.Contains(Operators, operator) {
			return nil, badRange(text)
		}
		clauses = append(clauses, func(v *version.Version) bool { return ordered(operator, v.Compare(bound)) })
	}
	return func(left string) bool {
		v, err := version.NewSemver(left)
		return err == nil && !slices.ContainsFunc(clauses, func(holds func(*version.Version) bool) bool { return !holds(v) })
	}, nil
}

func badRange(text string) error {
	return fmt.Errorf(`%q is not a range of versions, such as ">= 1.2, < 2.0"`, text)
}

// Describe returns a constraint as one phrase, such as ${meta.rack} = "r1".
func Describe(c *pb.Constraint) string {
	operand := func(text string) string {
		if Reference(text) != "" {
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
