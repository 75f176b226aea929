package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
)

// line is a command line, sorted. urfave/cli stops reading flags at the first
// argument, and people put them anywhere.
type line struct {
	path, flags, args []string
	argv              []string // after "--"
}

func (l *line) commandName() string {
	return strings.Join(slices.Concat([]string{"muster"}, l.path), " ")
}

func (l *line) forUrfave() []string {
	all := slices.Concat([]string{"muster"}, l.path, l.flags)
	if len(l.args) > 0 {
		all = slices.Concat(all, []string{"--"}, l.args)
	}
	return all
}

func isFlag(word string) bool {
	_, notNumber := strconv.ParseFloat(word, 64)
	return len(word) > 1 && word[0] == '-' && notNumber != nil
}

func splitFlag(word string) (name, value string, hasValue bool) {
	return strings.Cut(strings.TrimLeft(word, "-"), "=")
}

func isSwitch(f cli.Flag) bool {
	_, is := f.(*cli.BoolFlag)
	return is
}

func parseLine(root *command, rest []string) (l line, err error) {
	if len(rest) > 0 && slices.Contains([]string{"--version", "-version", "-v"}, rest[0]) {
		rest = slices.Concat([]string{"version"}, rest[1:])
	}
	if i := slices.Index(rest, "--"); i >= 0 {
		rest, l.argv = rest[:i], rest[i+1:]
	}
	c, rest, err := l.findCommand(root, rest)
	if err != nil {
		return l, err
	}
	if slices.Contains(rest, "--help") || slices.Contains(rest, "-help") || slices.Contains(rest, "-h") || c == root && len(rest) == 0 {
		l.flags = []string{"--help"}
		return l, nil
	}
	if c.run == nil {
		return l, exitf(exitUsage, "%s needs one of: %s", l.commandName(), strings.Join(c.subcommandNames(), ", "))
	}
	if err := l.sort(c, rest); err != nil || c.takesCommand() { // which has several forms, and checks for itself
		return l, err
	}
	l.args, l.argv = append(l.args, l.argv...), nil // "--" has only ended the flags
	return l, l.checkArgs(c)
}

// findCommand takes the command's words out of rest. Flags that say which
// cluster is meant may come before them.
func (l *line) findCommand(root *command, rest []string) (*command, []string, error) {
	var skipped []string
	c := root
	for ; len(rest) > 0 && len(c.subcommands) > 0; rest = rest[1:] {
		switch word := rest[0]; {
		case word == "help":
			skipped = append(skipped, "--help")
		case isFlag(word):
			skipped = append(skipped, word)
			if name := strings.TrimLeft(word, "-"); (name == "data-dir" || name == "namespace") && len(rest) > 1 {
				skipped, rest = append(skipped, rest[1]), rest[1:]
			}
		case c.subcommand(word) == nil:
			return nil, nil, exitf(exitUsage, "%s has no command %q%s", l.commandName(), word, suggestCommand(root, c, rest))
		default:
			c, l.path = c.subcommand(word), append(l.path, word)
		}
	}
	return c, append(skipped, rest...), nil
}

// suggestCommand also knows a group's name that was left out, as in `muster
// drain`, or put in, as in `muster job run`.
func suggestCommand(root, c *command, rest []string) string {
	if c != root {
		return textfmt.Suggest(rest[0], c.subcommandNames(), "; it has "+strings.Join(c.subcommandNames(), ", "))
	}
	var meant []string
	for _, g := range root.subcommands {
		if g.subcommand(rest[0]) != nil {
			meant = append(meant, "`muster "+g.name+" "+rest[0]+"`")
		}
	}
	if rest[0] == "job" && len(rest) > 1 && root.subcommand(rest[1]) != nil {
		meant = append(meant, "`muster "+rest[1]+"`")
	}
	if len(meant) > 0 {
		return "; did you mean " + textfmt.Either(meant) + "?"
	}
	return textfmt.Suggest(rest[0], root.subcommandNames(), "; see `muster --help`")
}

func (l *line) sort(c *command, rest []string) error {
	for ; len(rest) > 0; rest = rest[1:] {
		if !isFlag(rest[0]) {
			l.args = append(l.args, rest[0])
			continue
		}
		name, value, hasValue := splitFlag(rest[0])
		f := c.flag(name)
		if f == nil {
			typed, _, _ := strings.Cut(rest[0], "=")
			return exitf(exitUsage, "%s has no flag %s%s", l.commandName(), typed, l.suggestFlag(c, name))
		}
		if !hasValue && isSwitch(f) {
			value = "true"
		} else if !hasValue {
			// A flag follows when a shell variable that was to be the value is empty.
			if rest = rest[1:]; len(rest) == 0 || strings.HasPrefix(rest[0], "--") && c.flag(rest[0][2:]) != nil {
				return exitf(exitUsage, "--%s needs a value; see `%s --help`", f.Names()[0], l.commandName())
			}
			value = rest[0]
		}
		if wanted := misfit(f, value); wanted != "" {
			return exitf(exitUsage, "--%s must be %s, not %q", f.Names()[0], wanted, value)
		}
		l.flags = append(l.flags, "--"+f.Names()[0]+"="+value)
	}
	return nil
}

func (l *line) suggestFlag(c *command, name string) string {
	var known []string
	for _, f := range c.flags {
		known = append(known, f.Names()[0])
	}
	if near := textfmt.Nearest(name, known); near != "" {
		return fmt.Sprintf("; did you mean %q?", "--"+near)
	}
	if c.takesCommand() && l.argv == nil && len(l.args) > 0 {
		return "; if it is for the command, put -- before that"
	}
	return "; see `" + l.commandName() + " --help`"
}

// misfit says what a flag takes, if value is not that. urfave/cli says only "parse error".
func misfit(f cli.Flag, value string) string {
	switch f.(type) {
	case *cli.BoolFlag:
		_, err := strconv.ParseBool(value)
		return when(err != nil, "true or false")
	case *cli.DurationFlag:
		d, err := time.ParseDuration(value)
		return cmp.Or(when(err != nil, aDuration), when(d < 0, "0s or longer"))
	}
	return ""
}

func (l *line) checkArgs(c *command) error {
	form := strings.Fields(c.words)
	required := slices.DeleteFunc(slices.Clone(form), func(word string) bool { return word[0] == '[' })
	switch {
	case len(l.args) < len(required):
		return misuse(l.commandName(), c, required[len(l.args)]+" is missing")
	case len(l.args) > len(form) && !strings.Contains(c.words, "..."):
		return misuse(l.commandName(), c, fmt.Sprintf("%q is one argument too many", l.args[len(form)]))
	}
	if i := slices.Index(l.args, ""); i >= 0 && i < len(required) && !c.hidden {
		return misuse(l.commandName(), c, required[i]+" is empty")
	}
	return nil
}

func misuse(name string, c *command, problem string) error {
	return exitf(exitUsage, "%s; the form is: %s\n%s", problem, strings.TrimSpace(name+" "+c.words), c.exampleText())
}
