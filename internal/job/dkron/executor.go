package dkron

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"strings"
	"time"

	"muster/internal/base/textfmt"
	"muster/internal/job/importer"
)

func (c converter) executor() string {
	return strings.ToLower(strings.TrimSpace(c.scalar("executor").text))
}

func (c converter) convertExecutor() *refusal {
	name := c.scalar("executor")
	config := newObject(c.Result, c.member("executor_config", kindObject))
	switch c.executor() {
	case "shell":
		return convertShell(config, c.job, c.oldName.text)
	case "http":
		return convertHTTP(config, c.job)
	}
	return name.refusef(`%s has the executor %.40q; only "shell" and "http" can be imported`, c.job.Name, name.text)
}

// suPattern matches a user, with or without a group.
var suPattern = regexp.MustCompile(`^\w[\w.@-]*(:\w[\w.-]*)?$`)

func convertShell(config object, j *importer.Job, oldName string) *refusal {
	command := config.scalar("command")
	j.Argv = []string{"/bin/sh", "-c", command.text}
	inShell := config.boolean("shell")
	if !inShell {
		words, err := splitWords(command.text)
		if err != nil {
			return command.refusef("%w", err)
		}
		j.Argv = words
	}
	if strings.TrimSpace(command.text) == "" || len(j.Argv) == 0 || strings.TrimSpace(j.Argv[0]) == "" {
		return command.refusef("executor_config has no command")
	}

	env := config.scalar("env")
	j.Env = map[string]string{}
	for entry := range strings.SplitSeq(env.text, ",") {
		if name, text, ok := strings.Cut(entry, "="); ok && isVariableName(name) {
			j.Env[name] = text
		} else if entry != "" {
			config.Problemf(env.line, "%.40q in env is left out: it is not NAME=value, and every comma ends an entry", entry)
		}
	}

	j.Env["ENV_JOB_NAME"] = oldName
	if names := inheritedVariables(command.text, j.Env); inShell && len(names) > 0 {
		config.Problemf(command.line, "%s reads %s, which it could only have had from the environment of Dkron's agent; set that in env",
			j.Name, textfmt.JoinFirst(names, 10))
	}

	// A job whose user cannot be carried over is left out, since it would otherwise run as the agent's.
	su := config.scalar("su")
	j.User = strings.TrimSpace(su.text)
	if j.User != "" && !suPattern.MatchString(j.User) {
		return su.refusef("its su %.40q is not USER or USER:GROUP", su.text)
	}

	if cwd := config.scalar("cwd"); path.IsAbs(cwd.text) {
		j.WorkDir = cwd.text
	} else if cwd.text != "" {
		config.Problemf(cwd.line, "cwd %.40q is left out; set work_dir to an absolute path", cwd.text)
	}

	timeout := config.scalar("timeout")
	if d, err := time.ParseDuration(timeout.text); err == nil && d >= 0 {
		j.Timeout = d
	} else if timeout.text != "" {
		config.Problemf(timeout.line, `timeout is left out: %.40q is not a duration such as "90s"; set max_run_duration`, timeout.text)
	}
	config.done()
	return nil
}

// splitWords splits a command that runs without a shell: quotes and backslashes
// group words, and nothing is expanded.
func splitWords(text string) ([]string, error) {
	var (
		words   []string
		word    []rune
		inWord  bool // A word has begun, though it may still be empty.
		quote   rune // This is the quote that is open, if any.
		escaped bool // The last character was a backslash.
	)
	for _, r := range text {
		switch {
		case escaped:
			word = append(word, r)
			escaped = false
		case r == '\\' && quote != '\'':
			inWord = true
			escaped = true
		case quote != 0 && r == quote:
			quote = 0
		case quote != 0:
			word = append(word, r)
		case r == '"' || r == '\'':
			inWord = true
			quote = r
		case strings.ContainsRune(";&|<>", r):
			return nil, fmt.Errorf(`the %c in its command needs a shell; quote it, or add "shell": "true"`, r)
		case !strings.ContainsRune(" \t\r\n", r):
			inWord = true
			word = append(word, r)
		case inWord:
			words = append(words, string(word))
			word = nil
			inWord = false
		}
	}

	if quote != 0 || escaped {
		return nil, errors.New("its command ends inside quotes or after a backslash")
	}
	if inWord {
		words = append(words, string(word))
	}
	return words, nil
}
