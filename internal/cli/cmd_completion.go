package cli

import (
	"context"
	"embed"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/pb"
)

//go:embed completion
var completionScripts embed.FS

var shells = []string{"bash", "zsh", "fish"}

// completionTimeout is how long a press of Tab waits for the cluster.
const completionTimeout = 2 * time.Second

func completionCommand() *command {
	return &command{
		name:    "completion",
		args:    "SHELL",
		summary: "Print the script with which bash, zsh or fish completes commands and job names",
		example: "source <(muster completion bash)",
		run:     printCompletionScript,
	}
}

func printCompletionScript(in *invocation) error {
	shell := in.arg(0)
	if err := checkOneOf("the shell", shell, shells); err != nil {
		return err
	}
	script, err := completionScripts.ReadFile("completion/muster." + shell)
	if err != nil {
		return err
	}
	_, err = in.stdout.Write(script)
	return err
}

// completeCommand is what the scripts run. LINE is the command line up to the
// cursor, and WORD is the end of it that bash will replace. If it prints nothing,
// the shell offers file names.
func completeCommand() *command {
	return &command{
		name:    "complete",
		args:    "SHELL LINE [WORD]",
		summary: "Print what may come next; the completion scripts run this",
		hidden:  true,
		flags:   []cli.Flag{namespaceFlag(), dataDirFlag()},
		run:     printCompletions,
	}
}

// completion is a word that may come next.
type completion struct{ word, description string }

func printCompletions(in *invocation) error {
	shell, line, replaced := in.arg(0), in.arg(1), in.arg(2)
	words, openQuote := splitShellWords(line)
	if len(words) < 2 {
		return nil
	}
	before, current := words[1:len(words)-1], words[len(words)-1]

	for _, c := range in.completions(before, current) {
		rest, matches := strings.CutPrefix(c.word, current)
		if !matches {
			continue
		}
		switch shell {
		case "bash":
			fmt.Fprintln(in.stdout, replaced+quoteForBash(rest, openQuote))
		case "zsh":
			word := strings.NewReplacer(`\`, `\\`, ":", `\:`).Replace(c.word)
			fmt.Fprintln(in.stdout, word+textIf(c.description != "", ":"+c.description))
		default:
			fmt.Fprintln(in.stdout, c.word+"\t"+c.description)
		}
	}
	return nil
}

// completions returns what may follow the words before. The current word is the
// one that is being typed, and only decides whether flags are offered.
func (in *invocation) completions(before []string, current string) []completion {
	c := rootCommand()
	argCount := 0
	for len(before) > 0 {
		word := before[0]
		before = before[1:]

		if word == "--" {
			return nil
		}
		if sub := c.subcommand(word); sub != nil {
			c = sub
			continue
		}
		if !isFlag(word) {
			argCount++
			continue
		}

		name, value, hasValue := splitFlag(word)
		if !hasValue && !isBoolFlag(c.flag(name)) {
			if len(before) == 0 {
				return flagValueCompletions(name)
			}
			value = before[0]
			before = before[1:]
		}
		// This fails for all flags but --namespace and --data-dir, which say where to look for names.
		_ = in.Set(name, value)
	}

	if strings.HasPrefix(current, "-") {
		return flagCompletions(c)
	}
	var all []completion
	for _, sub := range c.subcommands {
		if !sub.hidden {
			all = append(all, completion{word: sub.name, description: sub.summary})
		}
	}
	if form := strings.Fields(c.args); argCount < len(form) {
		// Of "[JOB]" or "JOB|ALLOC", the kind is "JOB".
		kind, _, _ := strings.Cut(strings.Trim(form[argCount], "[]"), "|")
		all = append(all, in.argCompletions(kind)...)
	}
	return all
}

func flagCompletions(c *command) []completion {
	var all []completion
	for _, f := range c.flags {
		usage := f.(cli.DocGenerationFlag).GetUsage()
		all = append(all, completion{word: "--" + longName(f), description: strings.ReplaceAll(usage, "`", "")})
	}
	return all
}

func flagValueCompletions(flag string) []completion {
	switch flag {
	case "role":
		return wordCompletions(tokenRoles)
	case "by":
		return wordCompletions(topSubjects)
	default:
		return nil
	}
}

func wordCompletions(words []string) []completion {
	var all []completion
	for _, word := range words {
		all = append(all, completion{word: word})
	}
	return all
}

// argCompletions returns the values of one kind of argument.
func (in *invocation) argCompletions(kind string) []completion {
	switch kind {
	case "SHELL":
		return wordCompletions(shells)
	case "JOB", "NODE", "SERVICE":
		return in.nameCompletions(kind)
	default:
		return nil
	}
}

// nameCompletions asks the cluster for the names of its jobs, nodes or services.
// If anything goes wrong there are none, as a prompt has no place for an error.
func (in *invocation) nameCompletions(kind string) []completion {
	c, err := in.connect()
	if err != nil {
		return nil
	}
	defer c.close()
	ctx, cancel := context.WithTimeout(in.ctx, completionTimeout)
	defer cancel()

	var all []completion
	switch kind {
	case "JOB":
		list, _ := c.ListJobs(ctx, &pb.ListJobsRequest{Namespace: in.String("namespace")})
		for _, job := range list.GetJobs() {
			all = append(all, completion{word: job.Name, description: fmt.Sprintf("%s, %s", job.Type, job.State)})
		}
	case "NODE":
		list, _ := c.ListNodes(ctx, &pb.ListNodesRequest{})
		for _, node := range list.GetNodes() {
			all = append(all, completion{word: node.Name, description: node.State.String()})
		}
	case "SERVICE":
		list, _ := c.ListServices(ctx, &pb.ListServicesRequest{Namespace: in.String("namespace")})
		for _, service := range list.GetServices() {
			all = append(all, completion{word: service.Name})
		}
	}

	hasControlCharacters := func(c completion) bool { return textfmt.EscapeControls(c.word, "") != c.word }
	return slices.DeleteFunc(all, hasControlCharacters)
}
