package cli

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
)

// commandLine is a command line with its words sorted by kind. People put flags
// anywhere, but urfave/cli stops reading them at the first argument.
type commandLine struct {
	// path names the command, as in {"node", "drain"}.
	path []string
	// flags are each one word, as in "--name=value".
	flags []string
	args  []string
	// argv is what followed "--", for a command that takes another to run.
	argv []string
}

// parseCommandLine sorts the words that follow "muster", and checks them against
// the command that they name.
func parseCommandLine(root *command, words []string) (*commandLine, error) {
	l := &commandLine{}
	if len(words) > 0 && isVersionFlag(words[0]) {
		words = slices.Concat([]string{"version"}, words[1:])
	}
	if i := slices.Index(words, "--"); i >= 0 {
		l.argv = words[i+1:]
		words = words[:i]
	}

	c, words, err := l.findCommand(root, words)
	if err != nil {
		return nil, err
	}
	bare := c == root && len(words) == 0
	if bare || slices.ContainsFunc(words, isHelpFlag) {
		l.flags = []string{"--help"}
		return l, nil
	}
	if c.run == nil {
		return nil, exitf(exitUsage, "%s needs one of: %s", l.commandName(), strings.Join(c.subcommandNames(), ", "))
	}

	if err := l.splitFlagsAndArgs(c, words); err != nil {
		return nil, err
	}
	if c.takesCommand() {
		return l, nil // Such a command has several forms, and checks its own arguments.
	}

	// For any other command, "--" only ends the flags.
	l.args = append(l.args, l.argv...)
	l.argv = nil
	if err := l.checkArgs(c); err != nil {
		return nil, err
	}
	return l, nil
}

// commandName returns the command's full name, as in "muster node drain".
func (l *commandLine) commandName() string {
	return strings.Join(slices.Concat([]string{"muster"}, l.path), " ")
}

// urfaveArgs returns the words in the order that urfave/cli needs.
func (l *commandLine) urfaveArgs() []string {
	words := slices.Concat([]string{"muster"}, l.path, l.flags)
	if len(l.args) > 0 {
		words = slices.Concat(words, []string{"--"}, l.args)
	}
	return words
}

// findCommand moves the words that name the command into l.path, and returns the
// command with the remaining words. Flags may come before the name, but only
// --data-dir and --namespace can have their value in a word of its own there.
func (l *commandLine) findCommand(root *command, words []string) (*command, []string, error) {
	var earlyFlags []string
	c := root
	for len(words) > 0 && len(c.subcommands) > 0 {
		word := words[0]
		words = words[1:]

		switch {
		case word == "help":
			earlyFlags = append(earlyFlags, "--help")
		case isFlag(word):
			earlyFlags = append(earlyFlags, word)
			name := strings.TrimLeft(word, "-")
			takesValue := name == "data-dir" || name == "namespace"
			if takesValue && len(words) > 0 {
				earlyFlags = append(earlyFlags, words[0])
				words = words[1:]
			}
		case c.subcommand(word) == nil:
			hint := suggestCommand(root, c, word, words)
			return nil, nil, exitf(exitUsage, "%s has no command %q%s", l.commandName(), word, hint)
		default:
			c = c.subcommand(word)
			l.path = append(l.path, word)
		}
	}
	return c, append(earlyFlags, words...), nil
}

// suggestCommand returns a hint for a name that is no subcommand of parent.
// Besides typos, it recognizes a group's name that was left out, as in `muster
// drain`, or put in, as in `muster job run`.
func suggestCommand(root, parent *command, name string, following []string) string {
	known := parent.subcommandNames()
	if parent != root {
		return textfmt.Suggest(name, known, "; it has "+strings.Join(known, ", "))
	}

	var candidates []string
	for _, group := range root.subcommands {
		if group.subcommand(name) != nil {
			candidates = append(candidates, "`muster "+group.name+" "+name+"`")
		}
	}
	if name == "job" && len(following) > 0 && root.subcommand(following[0]) != nil {
		candidates = append(candidates, "`muster "+following[0]+"`")
	}
	if len(candidates) > 0 {
		return "; did you mean " + textfmt.JoinOr(candidates) + "?"
	}
	return textfmt.Suggest(name, known, "; see `muster --help`")
}

// splitFlagsAndArgs sorts words into l.flags and l.args, and checks each flag.
func (l *commandLine) splitFlagsAndArgs(c *command, words []string) error {
	for len(words) > 0 {
		word := words[0]
		words = words[1:]
		if !isFlag(word) {
			l.args = append(l.args, word)
			continue
		}

		name, value, hasValue := splitFlag(word)
		f := c.flag(name)
		if f == nil {
			asTyped, _, _ := strings.Cut(word, "=")
			return exitf(exitUsage, "%s has no flag %s%s", l.commandName(), asTyped, l.suggestFlag(c, name))
		}

		switch {
		case hasValue:
		case isBoolFlag(f):
			value = "true"
		case len(words) == 0 || isLongFlagOf(c, words[0]):
			// Another flag comes next when the value was an empty shell variable.
			return flagErrorf(longName(f), "needs a value; see `%s --help`", l.commandName())
		default:
			value = words[0]
			words = words[1:]
		}
		if err := checkFlagValue(f, value); err != nil {
			return err
		}
		l.flags = append(l.flags, "--"+longName(f)+"="+value)
	}
	return nil
}

// suggestFlag returns a hint for a name that is no flag of c.
func (l *commandLine) suggestFlag(c *command, name string) string {
	if nearest := textfmt.Nearest(name, c.flagNames()); nearest != "" {
		return fmt.Sprintf("; did you mean %q?", "--"+nearest)
	}
	if c.takesCommand() && l.argv == nil && len(l.args) > 0 {
		return "; if it is for the command, put -- before that"
	}
	return "; see `" + l.commandName() + " --help`"
}

// checkFlagValue says what a flag takes if value does not fit its type.
// urfave/cli would say only "parse error".
func checkFlagValue(f cli.Flag, value string) error {
	switch f.(type) {
	case *cli.BoolFlag:
		if _, err := strconv.ParseBool(value); err != nil {
			return flagErrorf(longName(f), "must be true or false, not %q", value)
		}
	case *cli.DurationFlag:
		d, err := time.ParseDuration(value)
		if err != nil {
			return flagErrorf(longName(f), "must be %s, not %q", durationHint, value)
		}
		if d < 0 {
			return flagErrorf(longName(f), "must be 0s or longer, not %q", value)
		}
	}
	return nil
}

// checkArgs compares the arguments with the command's form.
func (l *commandLine) checkArgs(c *command) error {
	form := strings.Fields(c.args)
	isOptional := func(word string) bool { return word[0] == '[' }
	required := slices.DeleteFunc(slices.Clone(form), isOptional)

	if len(l.args) < len(required) {
		return argsError(l.commandName(), c, required[len(l.args)]+" is missing")
	}
	if len(l.args) > len(form) && !strings.Contains(c.args, "...") {
		return argsError(l.commandName(), c, fmt.Sprintf("%q is one argument too many", l.args[len(form)]))
	}
	if i := slices.Index(l.args[:len(required)], ""); i >= 0 && !c.hidden {
		return argsError(l.commandName(), c, required[i]+" is empty")
	}
	return nil
}

// isFlag reports whether word is a flag. A negative number and "-" are not.
func isFlag(word string) bool {
	_, err := strconv.ParseFloat(word, 64)
	isNumber := err == nil
	return len(word) > 1 && word[0] == '-' && !isNumber
}

func isHelpFlag(word string) bool { return word == "--help" || word == "-help" || word == "-h" }

func isVersionFlag(word string) bool {
	return word == "--version" || word == "-version" || word == "-v"
}

// isLongFlagOf reports whether word is "--" and the name of one of c's flags.
func isLongFlagOf(c *command, word string) bool {
	name, isLong := strings.CutPrefix(word, "--")
	return isLong && c.flag(name) != nil
}

// splitFlag takes apart "--name" or "--name=value".
func splitFlag(word string) (name, value string, hasValue bool) {
	return strings.Cut(strings.TrimLeft(word, "-"), "=")
}
