package constraint

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// kernelVersion is the attribute whose values are not written as other versions are. In
// 5.15.0-91-generic or 4.18.0-513.el8.x86_64, what follows the hyphen is the distribution's
// build and no pre-release, and not all of it would be valid as one.
const kernelVersion = "${attr.kernel.version}"

// upstreamNumbers is how many of a kernel's numbers are Linux's own.
const upstreamNumbers = 3

var leadingNumbers = regexp.MustCompile(`^v?(\d+(?:\.\d+)*)(?:-(\d+(?:\.\d+)*))?`)

// newKernelMatcher is newMatcher for a left operand that is a kernel's version.
func newKernelMatcher(operator, right string) (matcher, error) {
	general, err := newMatcher(operator, right)
	if err != nil {
		return nil, err
	}
	switch operator {
	case "version", "semver":
	case ">", ">=", "<", "<=":
		right = operator + right
	default:
		return general, nil
	}

	var clauses []kernelClause
	for _, item := range splitList(right) {
		number := strings.TrimLeft(item, "<>=!~ ")
		clause := kernelClause{operator: cmp.Or(strings.TrimSpace(strings.TrimSuffix(item, number)), "="), bound: kernelNumbers(number)}
		if clause.bound == nil {
			return general, nil
		}
		clauses = append(clauses, clause)
	}
	return func(left string) bool {
		kernel := kernelNumbers(left)
		return kernel != nil && !slices.ContainsFunc(clauses, func(c kernelClause) bool { return !c.allows(kernel) })
	}, nil
}

// kernelClause is one part of a range, such as ">= 6.1".
type kernelClause struct {
	operator string
	bound    []uint64
}

// allows looks at the numbers of a distribution's build only as far as the bound has some.
func (c kernelClause) allows(kernel []uint64) bool {
	n := max(upstreamNumbers, len(c.bound))
	order := slices.Compare(resized(kernel, n), resized(c.bound, n))
	if c.operator == "~>" {
		fixed := len(c.bound) - 1
		return order >= 0 && slices.Equal(resized(kernel, fixed), c.bound[:fixed])
	}
	return allowsOrder(c.operator, order)
}

// kernelNumbers returns the numbers with which a version begins, or nil: 4, 18, 0 and 513 for 4.18.0-513.el8.x86_64.
func kernelNumbers(text string) []uint64 {
	parts := leadingNumbers.FindStringSubmatch(text)
	if parts == nil {
		return nil
	}
	upstream := dottedNumbers(parts[1])
	if parts[2] == "" {
		return upstream
	}
	return append(resized(upstream, max(upstreamNumbers, len(upstream))), dottedNumbers(parts[2])...)
}

func dottedNumbers(text string) []uint64 {
	var numbers []uint64
	for digits := range strings.SplitSeq(text, ".") {
		n, _ := strconv.ParseUint(digits, 10, 64) // one that is too large counts as the largest
		numbers = append(numbers, n)
	}
	return numbers
}

// resized returns the first n numbers, with zeros for those that are missing.
func resized(numbers []uint64, n int) []uint64 {
	result := make([]uint64, n)
	copy(result, numbers)
	return result
}
