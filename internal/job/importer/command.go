package importer

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A command is the last column of a crontab entry.
type command struct{ script, input string }

// parseCommand follows cron: the first % that no backslash escapes begins
// standard input, and each later one is a line end.
func parseCommand(text string) command {
	var lines []string
	var line []byte
	for i := 0; i < len(text); i++ {
		switch {
		case text[i] == '%':
			lines, line = append(lines, string(line)), nil
		case text[i] == '\\' && i+1 < len(text):
			if i++; text[i] != '%' {
				line = append(line, '\\')
			}
			fallthrough
		default:
			line = append(line, text[i])
		}
	}
	lines = append(lines, string(line))
	input := strings.Join(lines[1:], "\n")
	if input != "" && !strings.HasSuffix(input, "\n") {
		input += "\n"
	}
	return command{lines[0], input}
}

// argv runs the command in a shell, on some weekdays only if any are given.
// The user's text is passed in arguments of its own, so it is never quoted.
func (c command) argv(shell string, onlyOn []time.Weekday, zone string) []string {
	if c.input == "" && onlyOn == nil {
		return []string{shell, "-c", c.script}
	}
	wrapper, args := `exec "$0" -c "$1"`, []string{shell, c.script}
	if c.input != "" {
		wrapper, args = `printf %s "$2" | "$0" -c "$1"`, append(args, c.input)
	}
	if onlyOn != nil {
		days := make([]string, len(onlyOn))
		for i, day := range onlyOn {
			days[i] = strconv.Itoa(int(day))
		}
		wrapper = fmt.Sprintf("case $(TZ=%s date +%%w) in %s) %s;; esac", zone, strings.Join(days, "|"), wrapper)
	}
	return append([]string{"/bin/sh", "-c", wrapper}, args...)
}

var (
	usesHome = regexp.MustCompile(`\$\{?HOME\b|(^|[\s=>])~(/|\s|$)|^\./`)

	separator = regexp.MustCompile(`&&|\|\||[;|()]`)
	telling   = regexp.MustCompile(`^[A-Za-z_][\w.-]*$`)

	// A command that starts with one of these only prepares for the real one.
	preludes = strings.Fields("cd test [ [[ . source export sleep command umask if")
	// These run the program that follows them.
	launchers = strings.Fields("sh bash env exec nice ionice nohup timeout flock chronic sudo then python python3 perl php ruby node")
)

// nameFor guesses which program a script is about.
func nameFor(script string) string {
	for _, simple := range separator.Split(script, -1) {
		words := strings.Fields(simple)
		if len(words) == 0 || slices.Contains(preludes, words[0]) {
			continue
		}
		for _, word := range words {
			program := path.Base(strings.Trim(word, `"'`))
			if telling.MatchString(program) && !strings.Contains(word, "=") && !slices.Contains(launchers, program) {
				return strings.TrimSuffix(program, path.Ext(program))
			}
		}
	}
	return "cron"
}
