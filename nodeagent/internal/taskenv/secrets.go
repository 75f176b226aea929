package taskenv

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc/status"
)

// minSecretLength is the length below which a value is not redacted. Such a
// value is no secret, and replacing it would only garble the text.
const minSecretLength = 4

// WithSecrets returns a copy that has the variables which the task's templates
// set. They win over all others, and the task's env block may refer to them.
func (e *Env) WithSecrets(secrets map[string]string) *Env {
	next := *e
	next.secrets = secrets
	return &next
}

// SecretBytes returns the size of the variables that templates have set.
func (e *Env) SecretBytes() int {
	size := 0
	for name, value := range e.secrets {
		size += len(name) + len(value) + entryOverhead
	}
	return size
}

// Redact replaces the value of each secret with its ${name}, in text that is meant for a status.
func (e *Env) Redact(text string) string {
	if len(e.secrets) == 0 {
		return text
	}

	// The longest goes first, since one value may contain another.
	longestFirst := func(a, b string) int { return cmp.Compare(len(e.secrets[b]), len(e.secrets[a])) }
	var pairs []string
	for _, name := range slices.SortedFunc(maps.Keys(e.secrets), longestFirst) {
		value := e.secrets[name]
		if len(value) < minSecretLength {
			continue
		}
		quoted := strconv.Quote(value)
		escaped := quoted[1 : len(quoted)-1]
		pairs = append(pairs, value, "${"+name+"}", escaped, "${"+name+"}")
	}

	head, tail := e.splitClippedSecret(text)
	return strings.NewReplacer(pairs...).Replace(head) + tail
}

// splitClippedSecret handles text that was clipped in the middle of a secret. It
// returns what comes before the longest such fragment, and what stands in for that.
func (e *Env) splitClippedSecret(text string) (head, tail string) {
	clipped, ok := strings.CutSuffix(text, "…")
	if !ok {
		return text, ""
	}

	head = text
	for name, value := range e.secrets {
		for n := min(len(value), len(clipped)); n >= minSecretLength; n-- {
			if before, found := strings.CutSuffix(clipped, value[:n]); found && len(before) < len(head) {
				head, tail = before, "${"+name+"}…"
			}
		}
	}
	return head, tail
}

// RedactError is Redact for an error, which may be nil.
func (e *Env) RedactError(err error) error {
	if err == nil || len(e.secrets) == 0 {
		return err
	}
	return errors.New(e.Redact(status.Convert(err).Message()))
}
