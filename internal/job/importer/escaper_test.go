package importer_test

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"muster/internal/job/importer"
	"muster/internal/job/importer/importtest"
	"muster/internal/testing/property"
)

func TestTextArrivesUnchanged(t *testing.T) {
	pieces := []string{
		"$", "%", "{", "}", "${", "A", "PATH", "${A}", "${PATH}", "${HOME}", "${MUSTER_META_dollar}",
		`\`, `"`, "\n", "\r", "\t", "~", "é", "\u200b", "😀",
	}
	text := rapid.Map(rapid.SliceOf(rapid.SampledFrom(pieces)), func(s []string) string { return strings.Join(s, "") })
	property.Check(t, func(t *rapid.T) {
		j := &importer.Job{Name: "j", Argv: []string{"echo", text.Draw(t, "arg")}, Env: map[string]string{"A": text.Draw(t, "env")}}
		var r importer.Result
		if err := r.Add(1, j); err != nil {
			t.Fatal(err)
		}

		argv, env := importtest.Process(t, r.Files[0])
		if !slices.Equal(argv, j.Argv) || env["A"] != j.Env["A"] {
			t.Fatalf("got %q and A=%q", argv, env["A"])
		}
	})
}
