package constraint

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/go-version"
)

// matcher reports whether a left operand stands in some relation to a fixed right one.
type matcher func(left string) bool

// newMatcher returns the matcher for an operator and its right operand, or what is wrong with them.
func newMatcher(operator, right string) (matcher, error) {
	switch operator {
	case "=":
		return func(left string) bool { return left == right }, nil
	case "!=":
		return func(left string) bool { return left != right }, nil
	case ">", ">=", "<", "<=":
		return func(left string) bool { return allowsOrder(operator, compare(left, right)) }, nil
	case "regexp":
		pattern, err := regexp.Compile(right)
		if err != nil {
			return nil, err
		}
		return pattern.MatchString, nil
	case "set_contains":
		return func(left string) bool { return countContained(left, right) == len(splitList(right)) }, nil
	case "set_contains_any":
		return func(left string) bool { return countContained(left, right) > 0 }, nil
	case "version":
		return newVersionMatcher(right)
	case "semver":
		return newSemverMatcher(right)
	default:
		return nil, fmt.Errorf("there is no operator %q", operator)
	}
}

// compare orders numbers as numbers, and all else as text. Integers are tried
// first, because a float cannot tell large ones apart.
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

// allowsOrder reports whether an operator holds for two operands, given the result of comparing them.
func allowsOrder(operator string, order int) bool {
	switch operator {
	case "=":
		return order == 0
	case "!=":
		return order != 0
	case "<":
		return order < 0
	case "<=":
		return order <= 0
	case ">":
		return order > 0
	case ">=":
		return order >= 0
	default:
		return false
	}
}

// splitList returns the items of a list with commas, without the spaces around them.
func splitList(list string) []string {
	items := strings.Split(list, ",")
	for i, item := range items {
		items[i] = strings.TrimSpace(item)
	}
	return items
}

// countContained counts the items of the list wanted that are in the list have.
func countContained(have, wanted string) int {
	items := splitList(have)
	n := 0
	for _, item := range splitList(wanted) {
		if slices.Contains(items, item) {
			n++
		}
	}
	return n
}

// newVersionMatcher matches the versions in a range such as ">= 1.2, < 2.0" or "~> 1.4".
func newVersionMatcher(text string) (matcher, error) {
	wanted, err := version.NewConstraint(text)
	if err != nil {
		return nil, badRangeError(text)
	}
	return func(left string) bool {
		v, err := version.NewVersion(left)
		return err == nil && wanted.Check(v)
	}, nil
}

// newSemverMatcher differs from newVersionMatcher in that a pre-release is ordered like any other version.
func newSemverMatcher(text string) (matcher, error) {
	type clause struct {
		operator string
		bound    *version.Version
	}
	var clauses []clause
	for _, item := range splitList(text) {
		number := strings.TrimLeft(item, "<>=! ")
		operator := cmp.Or(strings.TrimSpace(strings.TrimSuffix(item, number)), "=")
		bound, err := version.NewSemver(number)
		if err != nil || !slices.Contains(Operators, operator) {
			return nil, badRangeError(text)
		}
		clauses = append(clauses, clause{operator: operator, bound: bound})
	}

	return func(left string) bool {
		v, err := version.NewSemver(left)
		if err != nil {
			return false
		}
		for _, c := range clauses {
			if !allowsOrder(c.operator, v.Compare(c.bound)) {
				return false
			}
		}
		return true
	}, nil
}

func badRangeError(text string) error {
	return fmt.Errorf(`%q is not a range of versions, such as ">= 1.2, < 2.0"`, text)
}
