package web

import (
	"strconv"
	"strings"

	"muster/pb"
)

// change is one setting that differs between two versions, as lines.
type change struct {
	Path     string
	Replaces bool
	// Line is where the lines begin in a longer text, or zero.
	Line           int
	Removed, Added []string
}

func changesOf(diff []*pb.FieldDiff) (changes []change) {
	for _, d := range diff {
		c := change{Path: d.Path, Replaces: d.Replaces, Removed: linesOf(d.Old), Added: linesOf(d.New)}
		// Of a text such as a template, only the stretch that differs is shown.
		for line := 2; len(c.Removed) > 0 && len(c.Added) > 0 && c.Removed[0] == c.Added[0]; line++ {
			c.Removed, c.Added, c.Line = c.Removed[1:], c.Added[1:], line
		}
		for len(c.Removed) > 0 && len(c.Added) > 0 && c.Removed[len(c.Removed)-1] == c.Added[len(c.Added)-1] {
			c.Removed, c.Added = c.Removed[:len(c.Removed)-1], c.Added[:len(c.Added)-1]
		}
		changes = append(changes, c)
	}
	return changes
}

func linesOf(value *string) []string {
	if value == nil {
		return nil
	}
	if text, err := strconv.Unquote(*value); err == nil && strings.Contains(text, "\n") {
		return strings.Split(text, "\n")
	}
	return []string{*value}
}
