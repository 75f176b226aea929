package web

import (
	"cmp"
	"html/template"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/internal/job"
	"muster/pb"
)

// templateFuncs returns the functions that templates can call.
func templateFuncs(staticPath string) template.FuncMap {
	return template.FuncMap{
		"static":    func(name string) string { return staticPath + name },
		"link":      link,
		"jobLink":   jobLink,
		"eventLink": eventLink,

		"qualifiedName": qualifiedName,
		"shortID":       shortID,
		"printable":     printable,
		"sentence":      splitSentence,
		"address":       formatAddress,

		"number":  formatNumber,
		"count":   formatCount,
		"percent": func(part, whole uint32) string { return formatPercent(float64(part) / float64(max(1, whole))) },

		"iso":         func(t *timestamppb.Timestamp) string { return t.AsTime().Format(time.RFC3339Nano) },
		"utc":         func(t *timestamppb.Timestamp) string { return t.AsTime().Format(time.DateTime) + " UTC" },
		"since":       func(t *timestamppb.Timestamp) string { return textfmt.CoarseDuration(time.Since(t.AsTime())) },
		"until":       func(t *timestamppb.Timestamp) string { return textfmt.CoarseDuration(time.Until(t.AsTime())) },
		"runDuration": formatRunDuration,

		"totalRestarts": totalRestarts,
		"restartAt":     restartAt,
		"stepWord":      func(action pb.Step_Action) string { return stepWords[action] },
		"capitalize":    capitalize,
		"nodeGauges":    nodeGauges,
		"allocDots":     newAllocDots,

		"routeBadge":       routeBadge,
		"certificateBadge": certificateBadge,
		"latency":          pb.FormatLatency,
		"serviceBadge":     serviceBadge,
		"jobBadge":         jobBadge,
		"jobRowBadge":      jobRowBadge,
		"allocBadge":       allocBadge,
		"taskBadge":        taskBadge,
		"runBadge":         runBadge,
		"nodeBadge":        nodeBadge,
		"checkBadge":       checkBadge,
		"deploymentBadge":  deploymentBadge,
	}
}

// qualifiedName returns a name with its namespace, unless that is the default one.
func qualifiedName(namespace, name string) string {
	if namespace == "" || namespace == job.DefaultNamespace {
		return name
	}
	return namespace + "/" + name
}

func shortID(id string) string { return id[:min(8, len(id))] }

// printable spells out the control characters in text from a job or a task.
func printable(text string) string {
	return textfmt.EscapeControls(strings.ReplaceAll(text, "\r\n", "\n"), "\t\n")
}

// textSpan is a part of a sentence, which is either plain text or code.
type textSpan struct {
	Text   string
	IsCode bool
}

// splitSentence capitalizes one of Muster's own messages, and splits off what it has in `backticks` as code.
func splitSentence(message string) []textSpan {
	var spans []textSpan
	for i, text := range strings.Split(capitalize(message), "`") {
		spans = append(spans, textSpan{Text: text, IsCode: i%2 == 1})
	}
	return spans
}

func capitalize(s string) string {
	if s == "" || s[0] < 'a' || s[0] > 'z' {
		return s
	}
	return strings.ToUpper(s[:1]) + s[1:]
}

func formatAddress(instance *pb.Instance) string {
	if instance.Port == 0 {
		return instance.Address
	}
	return net.JoinHostPort(instance.Address, formatUint(instance.Port))
}

// formatUint returns plain digits, for a URL or a form.
func formatUint(n uint32) string { return strconv.FormatUint(uint64(n), 10) }

// formatNumber returns digits with commas between the thousands, for people.
func formatNumber(n uint32) string { return humanize.Comma(int64(n)) }

// formatCount returns "1 node" or "1,000 nodes".
func formatCount(n uint32, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return formatNumber(n) + " " + noun + "s"
}

// formatPercent returns a length for SVG, from 0% to 100%.
func formatPercent(fraction float64) string {
	return humanize.FtoaWithDigits(100*max(0, min(1, fraction)), 2) + "%"
}

// runDuration returns how long a run took, or has taken so far.
func runDuration(run *pb.Run) time.Duration {
	if run.Started == nil {
		return 0
	}
	end := cmp.Or(run.Ended, timestamppb.Now())
	return max(0, end.AsTime().Sub(run.Started.AsTime()))
}

// formatRunDuration returns "" for a run that has not started.
func formatRunDuration(run *pb.Run) string {
	if run.Started == nil {
		return ""
	}
	return formatDuration(runDuration(run))
}

// formatDuration rounds more coarsely the longer d is.
func formatDuration(d time.Duration) string {
	switch {
	case d < time.Second:
		return d.Round(time.Millisecond).String()
	case d < 10*time.Second:
		return d.Round(100 * time.Millisecond).String()
	default:
		return textfmt.Duration(d.Round(time.Second))
	}
}

func totalRestarts(a *pb.Alloc) uint32 {
	var total uint32
	for _, task := range a.Tasks {
		total += task.Restarts
	}
	return total
}

// restartAt returns when a live alloc's task starts again after a crash, or nil.
func restartAt(a *pb.Alloc) *timestamppb.Timestamp {
	isLive := a.State == pb.Alloc_pending || a.State == pb.Alloc_running
	for _, task := range a.Tasks {
		if isLive && !a.Stopping && task.RestartAt != nil {
			return task.RestartAt
		}
	}
	return nil
}
