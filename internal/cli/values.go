package cli

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"muster/internal/base/textfmt"
)

// durationHint completes "must be ...". It shows hours, as there is no unit for days.
const durationHint = "a duration such as 30s, 10m or 168h"

// parseUint parses a whole number that is least or more. Its error completes a
// sentence that begins with the name of the value.
func parseUint(text string, least uint32) (uint32, error) {
	n, err := strconv.ParseUint(text, 10, 32)
	if errors.Is(err, strconv.ErrRange) {
		return 0, fmt.Errorf("is far too large, at %s", text)
	}
	if err != nil || uint32(n) < least {
		return 0, fmt.Errorf("must be a whole number from %d up, in digits alone, not %q", least, text)
	}
	return uint32(n), nil
}

// uintFlag returns the number that a flag holds, or fallback if it is empty.
func (in *invocation) uintFlag(flag string, fallback uint32) (uint32, error) {
	text := in.String(flag)
	if text == "" {
		return fallback, nil
	}
	n, err := parseUint(text, 0)
	if err != nil {
		return 0, flagErrorf(flag, "%v", err)
	}
	return n, nil
}

// optionalUintFlag returns the number that a flag holds, or nil if it was not given.
func (in *invocation) optionalUintFlag(flag string) (*uint32, error) {
	if !in.IsSet(flag) {
		return nil, nil
	}
	n, err := parseUint(in.String(flag), 0)
	if err != nil {
		return nil, flagErrorf(flag, "%v", err)
	}
	return &n, nil
}

// checkOneOf refuses a value that is not among the choices. The message calls the value what.
func checkOneOf(what, given string, choices []string) error {
	if slices.Contains(choices, given) {
		return nil
	}
	hint := textfmt.Suggest(given, choices, "")
	return exitf(exitUsage, "%s must be %s, not %q%s", what, textfmt.JoinOr(choices), given, hint)
}

// hasPort reports whether address is HOST:PORT with a valid port number.
func hasPort(address string) bool {
	_, port, _ := net.SplitHostPort(address)
	_, err := strconv.ParseUint(port, 10, 16)
	return err == nil
}

// splitNames splits a list that has commas or spaces between its items.
func splitNames(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' })
}

// cutSetting splits KEY=VALUE. The key may be typed in any case, and with dashes for its underscores.
func cutSetting(arg string) (key, value string, hasValue bool) {
	key, value, hasValue = strings.Cut(arg, "=")
	return strings.ReplaceAll(strings.ToLower(strings.TrimSpace(key)), "-", "_"), strings.TrimSpace(value), hasValue
}
