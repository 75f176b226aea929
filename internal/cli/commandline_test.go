package cli

import (
	"slices"
	"strings"
	"testing"

	"muster/internal/testing/expect"
)

func TestFlagsMayComeAnywhere(t *testing.T) {
	for typed, want := range map[string]string{
		"":                                  "--help",
		"-v --json":                         "version --json=true",
		"help node drain":                   "node drain --help",
		"logs web -f -n 5":                  "logs --follow=true --tail=5 -- web",
		"--data-dir d node drain n --d":     "node drain --data-dir=d --detach=true -- n",
		"scale web -1":                      "scale -- web -1",
		"status -- --json":                  "status -- --json",
		"exec web --task t -- ls --task -h": "exec --task=t -- web",
	} {
		line, err := parseCommandLine(rootCommand(), strings.Fields(typed))
		expect.NoError(t, err)
		if got := strings.Join(line.urfaveArgs()[1:], " "); got != want {
			t.Errorf("%q became %q, want %q", typed, got, want)
		}
	}
}

func TestShellWordsAreSplitAndNotExpanded(t *testing.T) {
	for _, test := range []struct {
		line      string
		words     []string
		openQuote rune
	}{
		{"muster  logs ", []string{"muster", "logs", ""}, 0},
		{`a\ b "" $c`, []string{"a b", "", "$c"}, 0},
		{`a 'b\ "c`, []string{"a", `b\ "c`}, '\''},
		{`"a\"b'`, []string{`a"b'`}, '"'},
	} {
		words, openQuote := splitShellWords(test.line)
		if !slices.Equal(words, test.words) || openQuote != test.openQuote {
			t.Errorf("%s became %q with %q open", test.line, words, openQuote)
		}
	}
}
