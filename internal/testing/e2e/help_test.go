package e2e

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"muster/internal/testing/rig"
)

var (
	helpExamples    = regexp.MustCompile(`(?s)Example: (.*?)\n\n`)
	helpSubcommands = regexp.MustCompile(`(?s)COMMANDS:\n(.*?)\n\n`)
)

// examplesUnder returns the examples in the help of a command, or of those under it if there are any.
func examplesUnder(t *testing.T, path ...string) (examples []string) {
	name := strings.Join(slices.Concat([]string{"muster"}, path), " ")
	help := rig.Run(t, slices.Concat(path, []string{"--help"})...).Exits(0).Stdout
	own := helpExamples.FindStringSubmatch(help)
	if own == nil || !strings.Contains(own[1], name) {
		t.Fatalf("the help of %s has no example of it:\n%s", name, help)
	}
	if subcommands := helpSubcommands.FindStringSubmatch(help); subcommands != nil {
		for line := range strings.Lines(subcommands[1]) {
			examples = append(examples, examplesUnder(t, slices.Concat(path, strings.Fields(line)[:1])...)...)
		}
		return examples
	}
	for line := range strings.Lines(own[1]) {
		examples = append(examples, strings.TrimSpace(line))
	}
	return examples
}

// The examples run in the order of the help, on one cluster.
func TestTheExamplesInTheHelpWork(t *testing.T) {
	t.Parallel()
	requireProgram(t, "python3")
	run := setUpDocsCluster(t)
	report := batch{name: "report", script: "true", job: `parameterized { meta_required = ["month"] }`}
	run("muster run " + rig.File(t, "report.hcl", report.String())).Wait().Exits(0)
	names := strings.NewReplacer(
		"node-1", "old-host",
		"cancel 4f1c", "cancel RUN",
		"web-app", "web",
		"--count 3", "--count 3 --detach",
		"4f1c", `"$(muster status web | awk '/ running .*healthy/ { print $1; exit }')"`,
	)
	// These start a node, never end, or need a stopped node, canaries or bash. Package cli checks their flags.
	skipped := regexp.MustCompile(`muster (dev|agent|shutdown|cluster recover|promote|completion)| -f$`)
	for _, example := range examplesUnder(t) {
		if !skipped.MatchString(example) {
			run(names.Replace(example)).Wait().Exits(0)
		}
	}
}

func TestHelpIsFoundHoweverItIsAskedFor(t *testing.T) {
	t.Parallel()
	for _, line := range []string{"help node drain", "node help drain", "node drain -h", "node drain a -help"} {
		rig.Run(t, strings.Fields(line)...).Exits(0, "muster node drain NODE")
	}
}
