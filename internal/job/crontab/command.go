package crontab

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// command is the last column of a crontab entry.
type command struct{ script, stdin string }

// parseCommand follows cron: the first % that no backslash escapes begins
// standard input, and each later one ends a line of it.
func parseCommand(text string) command {
	var lines []string
	var line []byte
	for i := 0; i < len(text); i++ {
		switch {
		case text[i] == '%':
			lines = append(lines, string(line))
			line = nil
		case text[i] == '\\' && i+1 < len(text):
			// A backslash takes the next character with it, and is dropped only before a %.
			i++
			if text[i] != '%' {
				line = append(line, '\\')
			}
			line = append(line, text[i])
		default:
			line = append(line, text[i])
		}
	}
	lines = append(lines, string(line))

	stdin := strings.Join(lines[1:], "\n")
	if stdin != "" && !strings.HasSuffix(stdin, "\n") {
		stdin += "\n"
	}
	return command{script: lines[0], stdin: stdin}
}

// argv returns the arguments that run the command in a shell, and only on those
// weekdays if any are given. The user's text is passed in arguments of its own,
// so it never needs quoting.
func (c command) argv(shell string, weekdays []time.Weekday, zone string) []string {
	if c.stdin == "" && weekdays == nil {
		return []string{shell, "-c", c.script}
	}

	wrapper := `exec "$0" -c "$1"`
	args := []string{shell, c.script}
	if c.stdin != "" {
		wrapper = `printf %s "$2" | "$0" -c "$1"`
		args = append(args, c.stdin)
	}
	if weekdays != nil {
		numbers := make([]string, len(weekdays))
		for i, day := range weekdays {
			numbers[i] = strconv.Itoa(int(day))
		}
		wrapper = fmt.Sprintf("case $(TZ=%s date +%%w) in %s) %s;; esac", zone, strings.Join(numbers, "|"), wrapper)
	}
	return append([]string{"/bin/sh", "-c", wrapper}, args...)
}

var (
	commandSeparator = regexp.MustCompile(`&&|\|\||[;|()]`)
	programName      = regexp.MustCompile(`^[A-Za-z_][\w.-]*$`)

	// A command that starts with one of these only prepares for the real one.
	setupCommands = []string{"cd", "test", "[", "[[", ".", "source", "export", "sleep", "command", "umask", "if"}
	// These run the program that follows them.
	launchers = []string{
		"sh", "bash", "env", "exec", "nice", "ionice", "nohup", "timeout", "flock", "chronic", "sudo", "then",
		"python", "python3", "perl", "php", "ruby", "node",
	}
)

// guessName returns the name of the program that a script seems to be about.
func guessName(script string) string {
	for _, simple := range commandSeparator.Split(script, -1) {
		words := strings.Fields(simple)
		if len(words) == 0 || slices.Contains(setupCommands, words[0]) {
			continue
		}
		for _, word := range words {
			program := path.Base(strings.Trim(word, `"'`))
			if programName.MatchString(program) && !strings.Contains(word, "=") && !slices.Contains(launchers, program) {
				return strings.TrimSuffix(program, path.Ext(program))
			}
		}
	}
	return "cron"
}
