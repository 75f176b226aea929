// Package specdiff compares job specs: which settings differ, and whether
// running tasks can take the difference or must be replaced.
package specdiff

import (
	"strconv"

	"muster/internal/job/redact"
	"muster/pb"
)

// Diff lists the settings that differ: first those that next has, in its order,
// and then those that only old has. old may be nil.
// It shows none of the secrets to anyone, because plans are passed around.
func Diff(old, next *pb.JobSpec, secrets *redact.Secrets) []*pb.FieldDiff {
	before, after := flatten(old), flatten(next)
	fixedBefore, fixedAfter := flattenFixed(old, next)

	var diff []*pb.FieldDiff
	compare := func(path string) {
		oldValue, newValue := before.get(path), after.get(path)
		if equal(oldValue, newValue) {
			return
		}
		replaces := !equal(fixedBefore.get(path), fixedAfter.get(path))
		diff = append(diff, &pb.FieldDiff{
			Path: secrets.Text(path), Old: hide(secrets, oldValue), New: hide(secrets, newValue), Replaces: replaces,
		})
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

// hide takes the secrets out of a value. One that is all secret loses its quotes, as it is no longer a string.
func hide(secrets *redact.Secrets, value *string) *string {
	if value == nil {
		return nil
	}
	shown := secrets.Text(*value)
	if shown == strconv.Quote(redact.Hidden) {
		shown = redact.Hidden
	}
	return &shown
}

// equal compares two values, of which nil is an unset one.
func equal(a, b *string) bool {
	if a == nil || b == nil {
		return a == b
	}
	return *a == *b
}
