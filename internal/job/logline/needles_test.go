package logline

import (
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"muster/internal/testing/property"
)

func TestNeedlesHideNoMatch(t *testing.T) {
	parts := rapid.SampledFrom([]string{"s", "K", "ks", "σ", "|", "(?i)", "(s|k)", "(?i:sk)", "s*", "k+", "(sk)?", ".", "^", "[sS]"})
	letters := rapid.SampledFrom([]string{"s", "S", "k", "K", longS, "\u212a", "ς", "Σ", "\xff"})
	property.Check(t, func(t *rapid.T) {
		pattern := strings.Join(rapid.SliceOfN(parts, 1, 4).Draw(t, "pattern"), "")
		needles, re := needlesOf(pattern), regexp.MustCompile(pattern)
		for _, letters := range rapid.SliceOfN(rapid.SliceOfN(letters, 0, 4), 20, 20).Draw(t, "texts") {
			if text := []byte(strings.Join(letters, "")); re.Match(text) && !needles.foundIn(text) {
				t.Fatalf("%q matches %q, which has none of %q", pattern, text, needles.texts)
			}
		}
	})
}
