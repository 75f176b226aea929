package cli

import (
	"regexp"
	"slices"
	"strings"
	"testing"
)

// musterCall finds muster's arguments in a line for the shell.
var musterCall = regexp.MustCompile(`(?:^|[(|&] ?)muster ([^|&>)]*)`)

func TestEachCommandHasAnExampleThatParses(t *testing.T) {
	root := rootCommand()
	var check func(c *command, path []string)
	check = func(c *command, path []string) {
		shown := false
		for example := range strings.SplitSeq(c.example, "\n") {
			for _, call := range musterCall.FindAllStringSubmatch(example, -1) {
				words, _ := splitShellWords(strings.TrimSpace(call[1]))
				line, err := parseCommandLine(root, words)
				if err != nil {
					t.Errorf("%s: %v", example, err)
					continue
				}
				if len(line.path) >= len(path) && slices.Equal(line.path[:len(path)], path) {
					shown = true
				}
			}
		}
		if !shown {
			t.Errorf("muster %s has no example", strings.Join(path, " "))
		}

		for _, name := range c.subcommandNames() {
			check(c.subcommand(name), slices.Concat(path, []string{name}))
		}
	}
	check(root, nil)
}
