// Package specdiff compares job specs: which settings differ, and whether
// running tasks can take the difference or must be replaced.
package specdiff

import (
	"regexp"

	"muster/pb"
)

// credentialPath matches the paths whose values a diff hides, because plans are passed around.
var credentialPath = regexp.MustCompile(`(?i)\.config\.auth\.password$|\]\.sshkey$|\]\.headers\.authorization$`)

// Diff lists the settings that differ: first those that next has, in its order,
// and then those that only old has. old may be nil.
func Diff(old, next *pb.JobSpec) []*pb.FieldDiff {
	before, after := flatten(old), flatten(next)
	fixedBefore, fixedAfter := flattenFixed(old, next)

	var diff []*pb.FieldDiff
	compare := func(path string) {
		oldValue, newValue := before.get(path), after.get(path)
		if equal(oldValue, newValue) {
			return
		}
		if credentialPath.MatchString(path) {
			oldValue, newValue = hide(oldValue), hide(newValue)
		}
		replaces := !equal(fixedBefore.get(path), fixedAfter.get(path))
		diff = append(diff, &pb.FieldDiff{Path: path, Old: oldValue, New: newValue, Replaces: replaces})
	}

	for _, path := range after.paths {
		compare(path)
	}
	for _, path := range before.paths {
		if after.get(path) == nil {
			compare(path)
		}
	}
	return diff
}

// flattenFixed returns the settings of each spec that cannot change in place. It
// takes only the groups that both have, as no other has allocs to replace.
func flattenFixed(old, next *pb.JobSpec) (before, after *settings) {
	var oldFixed, nextFixed pb.JobSpec
	for _, group := range next.GetGroups() {
		if oldGroup := old.Group(group.Name); oldGroup != nil {
			oldFixed.Groups = append(oldFixed.Groups, fixedAtStart(oldGroup))
			nextFixed.Groups = append(nextFixed.Groups, fixedAtStart(group))
		}
	}
	return flatten(&oldFixed), flatten(&nextFixed)
}

// hide replaces a value, and still shows whether there is one.
func hide(value *string) *string {
	if value == nil {
		return nil
	}
	return new("(hidden)")
}

// equal compares two values, of which nil is an unset one.
func equal(a, b *string) bool {
	if a == nil || b == nil {
		return a == b
	}
	return *a == *b
}
