package pb

import "strings"

// Label returns a problem's kind in a few words, for a list that has no room for more. It returns "" for nil.
func (p *Problem) Label() string {
	switch p.GetKind() {
	case Problem_no_kind:
		return ""
	case Problem_crash_loop:
		return "crashing"
	case Problem_failed_rollout:
		return "rollout failed"
	case Problem_failed_canary:
		return "canary failed"
	case Problem_awaiting_promotion:
		return "awaits promotion"
	case Problem_failed_run:
		return "last run failed"
	default:
		return strings.ReplaceAll(p.Kind.String(), "_", " ")
	}
}

// ShellWord returns a name as one word of a command that a message tells people to type.
func ShellWord(name string) string {
	if !strings.ContainsAny(name, " \t!\"#$&'()*;<>?[\\]`{|}~") {
		return name
	}
	return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
}
