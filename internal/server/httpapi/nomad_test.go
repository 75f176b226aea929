package httpapi

import (
	"testing"

	"muster/internal/testing/expect"
)

func TestTagFilterTakesBothFormsAndNothingElse(t *testing.T) {
	for _, expression := range []string{`Tags contains "a b"`, ` "a b"  in Tags `, "Tags contains `a b`"} {
		matches, err := parseTagFilter(expression)
		expect.NoError(t, err)
		if !matches([]string{"x", "a b"}) || matches([]string{"a"}) {
			t.Errorf("%s does not pick the tag %q alone", expression, "a b")
		}
	}
	for _, expression := range []string{`Tags contains a`, `Name == "a"`, `Tags contains "a" and Tags contains "b"`} {
		if _, err := parseTagFilter(expression); err == nil {
			t.Errorf("%s was accepted", expression)
		}
	}
}
