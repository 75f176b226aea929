package cli

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/internal/job"
)

// textIf returns text if the condition holds, and otherwise "".
func textIf(condition bool, text string) string { return textIfElse(condition, text, "") }

func textIfElse(condition bool, text, otherwise string) string {
	if condition {
		return text
	}
	return otherwise
}

func formatUint(n uint32) string { return strconv.FormatUint(uint64(n), 10) }

// formatNonZero returns "" for zero, so that a table leaves out a column of zeros.
func formatNonZero(n uint32) string { return textIf(n != 0, formatUint(n)) }

func shortID(id string) string { return id[:min(8, len(id))] }

// formatAge returns roughly how long ago t was, or "" for nil.
func formatAge(t *timestamppb.Timestamp) string {
	if t == nil {
		return ""
	}
	return textfmt.CoarseDuration(time.Since(t.AsTime()))
}

// formatTime returns t in the local time zone.
func formatTime(t *timestamppb.Timestamp) string { return t.AsTime().Local().Format(time.DateTime) }

// formatPairs returns "a=1 b=2", in the order of the keys.
func formatPairs(m map[string]string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(m)) {
		pairs = append(pairs, key+"="+m[key])
	}
	return strings.Join(pairs, " ")
}

// formatNamespace returns "" for the default namespace, which goes without saying.
func formatNamespace(namespace string) string {
	return textIf(namespace != job.DefaultNamespace, namespace)
}
