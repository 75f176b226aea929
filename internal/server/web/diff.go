package web

import (
	"strconv"
	"strings"

	"muster/pb"
)

// settingDiff is one setting that differs between two versions of a job.
type settingDiff struct {
	Path string
	// Replaces says that the change replaces tasks.
	Replaces       bool
	Removed, Added []string
	// Line is the number of the first line that differs, if lines before it are left out. Otherwise it is zero.
	Line int
}

// Lines returns the lines that differ, with the words that do marked.
func (d settingDiff) Lines() []diffLine {
	removed, added := markWords(d.Removed, d.Added)
	var lines []diffLine
	for _, words := range removed {
		lines = append(lines, diffLine{Kind: "removed", Words: words})
	}
	for _, words := range added {
		lines = append(lines, diffLine{Kind: "added", Words: words})
	}
	return lines
}

func newSettingDiffs(fields []*pb.FieldDiff) []settingDiff {
	var diffs []settingDiff
	for _, field := range fields {
		diffs = append(diffs, newSettingDiff(field))
	}
	return diffs
}

// newSettingDiff keeps only the lines that differ, which matters for a long text such as a template.
func newSettingDiff(field *pb.FieldDiff) settingDiff {
	removed, added := valueLines(field.Old), valueLines(field.New)
	skipped := 0
	for len(removed) > 0 && len(added) > 0 && removed[0] == added[0] {
		removed, added = removed[1:], added[1:]
		skipped++
	}
	for len(removed) > 0 && len(added) > 0 && removed[len(removed)-1] == added[len(added)-1] {
		removed, added = removed[:len(removed)-1], added[:len(added)-1]
	}

	diff := settingDiff{Path: field.Path, Replaces: field.Replaces, Removed: removed, Added: added}
	if skipped > 0 {
		diff.Line = skipped + 1
	}
	return diff
}

// valueLines returns the lines of a quoted text that has several, and any other value as it is.
func valueLines(value *string) []string {
	if value == nil {
		return nil
	}
	if text, err := strconv.Unquote(*value); err == nil && strings.Contains(text, "\n") {
		return strings.Split(text, "\n")
	}
	return []string{*value}
}
