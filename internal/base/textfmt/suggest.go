package textfmt

import (
	"fmt"
	"slices"
	"strings"

	"github.com/agext/levenshtein"
)

// Suggest returns `; did you mean "x"?` for the candidate that given is most
// likely a typo of, or otherwise if none is near.
func Suggest(given string, candidates []string, otherwise string) string {
	if nearest := Nearest(given, candidates); nearest != "" {
		return fmt.Sprintf("; did you mean %q?", nearest)
	}
	return otherwise
}

// Nearest returns the candidate that given is most likely a typo of, or "". Of
// two that are as near, it returns the one that sorts first.
func Nearest(given string, candidates []string) string {
	best := ""
	bestDistance := min(3, len(given)/2+2) // A candidate must be nearer than this.
	for _, candidate := range candidates {
		distance := typoDistance(given, candidate)
		if distance >= max(len(given), len(candidate)) {
			continue // They have nothing in common.
		}
		winsTie := distance == bestDistance && best != "" && candidate < best
		if distance < bestDistance || winsTie {
			best = candidate
			bestDistance = distance
		}
	}
	return best
}

// typoDistance is the edit distance without regard to case, adjusted for the
// mistakes that people make.
func typoDistance(given, candidate string) int {
	distance := levenshtein.Distance(strings.ToLower(given), strings.ToLower(candidate), nil)
	switch {
	case distance > 1 && len(given) > 2 && strings.HasPrefix(candidate, given):
		return 2 // An abbreviation is near, however much it leaves off.
	case distance == 2 && slices.Equal(sortedLetters(candidate), sortedLetters(given)):
		return 1 // Two letters that were swapped are one mistake.
	default:
		return distance
	}
}

func sortedLetters(word string) []rune { return slices.Sorted(slices.Values([]rune(word))) }
