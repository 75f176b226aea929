package cli

import (
	"context"
	"embed"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/pb"
)

//go:embed completion
var completionScripts embed.FS

var shells = []string{"bash", "zsh", "fish"}

// completionPatience is how long a press of Tab waits for the cluster.
const completionPatience = 2 * time.Second

func completionCommand() *command {
	return &command{
		name: "completion", words: "SHELL", summary: "Print the script with which bash, zsh or fish completes commands and job names",
		example: "source <(muster completion bash)",
		run: func(in *invocation) error {
			if err := oneOf("the shell", in.arg(0), shells); err != nil {
				return err
			}
			script, err := completionScripts.ReadFile("completion/muster." + in.arg(0))
			if err == nil {
				_, err = in.out.Write(script)
			}
			return err
		},
	}
}

// completeCommand prints nothing where the shell is to offer files. WORD is the end of LINE that bash will replace.
func completeCommand() *command {
	return &command{
		name: "complete", words: "SHELL LINE [WORD]", hidden: true, summary: "Print what may come next; the completion scripts run this",
		flags: []cli.Flag{namespaceFlag(), dataDirFlag()},
		run: func(in *invocation) error {
			typed, quote := splitTyped(in.arg(1))
			if len(typed) < 2 {
				return nil
			}
			for _, c := range in.choices(typed[1:len(typed)-1], typed[len(typed)-1]) {
				rest, fits := strings.CutPrefix(c.word, typed[len(typed)-1])
				switch shell := in.arg(0); {
				case !fits:
				case shell == "bash":
					fmt.Fprintln(in.out, in.arg(2)+quoteForBash(rest, quote))
				case shell == "zsh":
					fmt.Fprintln(in.out, strings.NewReplacer(`\`, `\\`, ":", `\:`).Replace(c.word)+when(c.about != "", ":"+c.about))
				default:
					fmt.Fprintln(in.out, c.word+"\t"+c.about)
				}
			}
			return nil
		},
	}
}

type choice struct{ word, about string }

// choices returns what may follow the words before. current is the one that is being typed.
func (in *invocation) choices(before []string, current string) (all []choice) {
	c, args := rootCommand(), 0
	for i := 0; i < len(before); i++ {
		word := before[i]
		name, value, hasValue := splitFlag(word)
		switch sub := c.subcommand(word); {
		case word == "--":
			return nil
		case sub != nil:
			c = sub
		case !isFlag(word):
			args++
		case hasValue || isSwitch(c.flag(name)):
			_ = in.Set(name, value) // which takes only the flags that say where to look
		case i+1 < len(before):
			i++
			_ = in.Set(name, before[i])
		case name == "role":
			return plainChoices(roles)
		default:
			return nil
		}
	}
	if strings.HasPrefix(current, "-") {
		for _, f := range c.flags {
			all = append(all, choice{"--" + f.Names()[0], strings.ReplaceAll(f.(cli.DocGenerationFlag).GetUsage(), "`", "")})
		}
		return all
	}
	for _, sub := range c.subcommands {
		if !sub.hidden {
			all = append(all, choice{sub.name, sub.summary})
		}
	}
	if form := strings.Fields(c.words); args < len(form) {
		kind, _, _ := strings.Cut(strings.Trim(form[args], "[]"), "|")
		all = append(all, in.names(kind)...)
	}
	return all
}

func plainChoices(all []string) (choices []choice) {
	for _, word := range all {
		choices = append(choices, choice{word: word})
	}
	return choices
}

// names returns the values of one kind of argument. Whatever goes wrong, there are simply none.
func (in *invocation) names(kind string) (all []choice) {
	if kind == "SHELL" {
		return plainChoices(shells)
	} else if kind != "JOB" && kind != "NODE" && kind != "SERVICE" {
		return nil
	}
	c, err := in.connect()
	if err != nil {
		return nil
	}
	defer c.close()
	ctx, cancel := context.WithTimeout(in.ctx, completionPatience)
	defer cancel()
	switch kind {
	case "JOB":
		list, _ := c.ListJobs(ctx, &pb.ListJobsRequest{Namespace: in.String("namespace")})
		for _, job := range list.GetJobs() {
			all = append(all, choice{job.Name, fmt.Sprintf("%s, %s", job.Type, job.State)})
		}
	case "NODE":
		list, _ := c.ListNodes(ctx, &pb.ListNodesRequest{})
		for _, node := range list.GetNodes() {
			all = append(all, choice{node.Name, node.State.String()})
		}
	case "SERVICE":
		list, _ := c.ListServices(ctx, &pb.ListServicesRequest{Namespace: in.String("namespace")})
		for _, service := range list.GetServices() {
			all = append(all, choice{word: service.Name})
		}
	}
	return slices.DeleteFunc(all, func(c choice) bool { return textfmt.Printable(c.word, "") != c.word })
}

// splitTyped splits a line as a shell would, and expands nothing. The last word
// is the one that is being typed, and quote is what it has left open, if anything.
func splitTyped(line string) (typed []string, quote rune) {
	var word strings.Builder
	begun, escaped := false, false
	for _, r := range line {
		switch {
		case escaped:
			word.WriteRune(r)
			escaped = false
		case r == '\\' && quote != '\'':
			escaped = true
		case quote != 0 && r == quote:
			quote = 0
		case quote == 0 && (r == '\'' || r == '"'):
			quote = r
		case quote == 0 && unicode.IsSpace(r):
			if begun {
				typed = append(typed, word.String())
			}
			word.Reset()
			begun = false
			continue
		default:
			word.WriteRune(r)
		}
		begun = true
	}
	return append(typed, word.String()), quote
}

// quoteForBash keeps a name text when it goes on the command line, which zsh and fish see to themselves.
func quoteForBash(text string, quote rune) string {
	switch quote {
	case '\'':
		return strings.ReplaceAll(text, `'`, `'\''`)
	case '"':
		return strings.NewReplacer(`\`, `\\`, `"`, `\"`, `$`, `\$`, "`", "\\`", `!`, `"\!"`).Replace(text)
	}
	var quoted strings.Builder
	for _, r := range text {
		if r < unicode.MaxASCII && !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("-_./+", r) {
			quoted.WriteByte('\\')
		}
		quoted.WriteRune(r)
	}
	return quoted.String()
}
