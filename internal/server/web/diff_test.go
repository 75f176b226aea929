package web

import (
	"slices"
	"testing"

	"muster/pb"
)

func TestADiffKeepsOnlyTheLinesThatDiffer(t *testing.T) {
	for _, test := range []struct {
		before, after  *string
		line           int
		removed, added []string
	}{
		{new("1"), new("2"), 0, []string{"1"}, []string{"2"}},
		{nil, new(`"a"`), 0, nil, []string{`"a"`}},
		{new(`"a\nb\nc"`), new(`"a\nx\ny\nc"`), 2, []string{"b"}, []string{"x", "y"}},
		{new(`"a\nb"`), new(`"x\nb"`), 0, []string{"a"}, []string{"x"}},
		{new(`"a\na"`), new(`"a\na\na"`), 3, nil, []string{"a"}},
	} {
		diff := newSettingDiff(&pb.FieldDiff{Old: test.before, New: test.after})
		if diff.Line != test.line || !slices.Equal(diff.Removed, test.removed) || !slices.Equal(diff.Added, test.added) {
			t.Errorf("the diff is %+v, want line %d with %q removed and %q added", diff, test.line, test.removed, test.added)
		}
	}
}
