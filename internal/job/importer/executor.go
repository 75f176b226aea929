package importer

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"regexp"
	"strconv"
	"strings"
	"time"
)

func (d dkronJob) executor() (line int, err error) {
	name, config := d.scalar("executor"), d.result.settings(d.get("executor_config", object))
	switch strings.ToLower(strings.TrimSpace(name.text)) {
	case "shell":
		return shellExecutor(config, d.job)
	case "http":
		return httpExecutor(config, d.job)
	}
	return name.line, fmt.Errorf(`%s has the executor %.40q; only "shell" and "http" can be imported`, d.job.name, name.text)
}

func isVariableName(name string) bool { return name != "" && !strings.Contains(name, "=") }

func shellExecutor(config settings, j *job) (line int, err error) {
	command := config.scalar("command")
	if config.flag("shell") {
		j.argv = []string{"/bin/sh", "-c", command.text}
	} else if j.argv, err = splitWords(command.text); err != nil {
		return command.line, err
	}
	if strings.TrimSpace(command.text) == "" || len(j.argv) == 0 || strings.TrimSpace(j.argv[0]) == "" {
		return command.line, errors.New("executor_config has no command")
	}

	env := config.scalar("env")
	j.env = map[string]string{}
	for entry := range strings.SplitSeq(env.text, ",") {
		if name, text, ok := strings.Cut(entry, "="); ok && isVariableName(name) {
			j.env[name] = text
		} else if entry != "" {
			config.problem(env.line, "%.40q in env is left out: it is not NAME=value, and every comma ends an entry", entry)
		}
	}
	if cwd := config.scalar("cwd"); path.IsAbs(cwd.text) {
		j.workDir = cwd.text
	} else if cwd.text != "" {
		config.problem(cwd.line, "cwd %.40q is left out; set work_dir to an absolute path", cwd.text)
	}
	if timeout := config.scalar("timeout"); timeout.text != "" {
		if j.timeout, err = time.ParseDuration(timeout.text); err != nil || j.timeout < 0 {
			config.problem(timeout.line, `timeout is left out: %.40q is not a duration such as "90s"; set max_run_duration`, timeout.text)
		}
	}
	config.done()
	return 0, nil
}

// splitWords splits a command that runs without a shell: quotes and backslashes
// group words, and nothing is expanded.
func splitWords(text string) ([]string, error) {
	var (
		words           []string
		word            []rune
		quote           rune
		inWord, escaped bool
	)
	for _, r := range text {
		switch {
		case escaped:
			word, escaped = append(word, r), false
		case r == '\\' && quote != '\'':
			inWord, escaped = true, true
		case quote != 0 && r == quote:
			quote = 0
		case quote != 0:
			word = append(word, r)
		case r == '"' || r == '\'':
			inWord, quote = true, r
		case strings.ContainsRune(";&|<>", r):
			return nil, fmt.Errorf(`the %c in its command needs a shell; quote it, or add "shell": "true"`, r)
		case !strings.ContainsRune(" \t\r\n", r):
			word, inWord = append(word, r), true
		case inWord:
			words, word, inWord = append(words, string(word)), nil, false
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

var (
	httpURL     = regexp.MustCompile(`(?i)^https?://\S`)
	httpHeader  = regexp.MustCompile(`^([\w.-]+)[ \t]*:[ \t]*([^\r\n]*)$`)
	statusCodes = regexp.MustCompile(`^\d{3}(,\d{3})*$`)
)

// expectStatus runs curl with its arguments, and fails unless the status is one
// of those that its pattern lists.
const expectStatus = `out=$(curl "$@" --write-out '\nHTTP status %%{http_code}') || exit; printf '%%s\n' "$out"; case $out in %s) ;; *) exit 1;; esac`

func httpExecutor(config settings, j *job) (line int, err error) {
	url := config.scalar("url")
	if !httpURL.MatchString(url.text) {
		return url.line, fmt.Errorf("its url %.40q does not start with http:// or https://", url.text)
	}
	args := []string{"--silent", "--show-error", "--location", "--globoff"}

	timeout := config.scalar("timeout")
	seconds, err := strconv.Atoi(cmp.Or(timeout.text, "30"))
	if err != nil || seconds < 0 {
		seconds = 30
		config.problem(timeout.line, "timeout is taken as 30: %.40q is not a number of seconds", timeout.text)
	}
	args = append(args, "--max-time", strconv.Itoa(seconds))

	request, line, err := curlRequest(config)
	if err != nil {
		return line, err
	}
	args = append(args, request...)
	if config.flag("tlsNoVerifyPeer") {
		args = append(args, "--insecure")
	}
	for _, file := range [][2]string{{"tlsCertificateFile", "--cert"}, {"tlsCertificateKeyFile", "--key"}, {"tlsRootCAsFile", "--cacert"}} {
		if name := config.scalar(file[0]).text; name != "" {
			args = append(args, file[1], name)
		}
	}
	args = append(args, url.text)

	expect := config.scalar("expectCode")
	if codes := strings.ReplaceAll(expect.text, " ", ""); statusCodes.MatchString(codes) {
		script := fmt.Sprintf(expectStatus, "*"+strings.ReplaceAll(codes, ",", "|*"))
		j.argv = append([]string{"/bin/sh", "-c", script, "curl"}, args...)
	} else {
		j.argv = append([]string{"curl", "--fail"}, args...)
		if codes != "" {
			config.problem(expect.line, `expectCode is left out, so any status below 400 succeeds: %.40q is not a list such as "200,204"`, expect.text)
		}
	}
	config.done("debug")
	return 0, nil
}

// curlRequest returns curl's options for the method, the headers and the body.
func curlRequest(config settings) (args []string, line int, err error) {
	list := config.scalar("headers")
	var headers []string
	if json.Unmarshal([]byte(cmp.Or(list.text, "[]")), &headers) != nil {
		return nil, list.line, errors.New(`headers must be a list within a string, such as "[\"Accept: text/plain\"]"`)
	}
	typed := false
	for _, header := range headers {
		switch m := httpHeader.FindStringSubmatch(header); {
		case m == nil:
			config.problem(list.line, `the header %.40q is left out: it is not "Name: value"`, header)
		case m[2] == "":
			args = append(args, "--header", m[1]+";") // how curl spells an empty one
		default:
			args = append(args, "--header", header)
			typed = typed || strings.EqualFold(m[1], "Content-Type")
		}
	}

	method, body := strings.ToUpper(cmp.Or(config.scalar("method").text, "GET")), config.scalar("body").text
	if method == "HEAD" {
		return append(args, "--head"), 0, nil
	}
	// A method that curl would choose is not named, since it would then be kept
	// across a redirect.
	implied := "GET"
	if body != "" || method == "POST" {
		if !typed {
			args = append(args, "--header", "Content-Type:") // or curl calls it a form
		}
		args, implied = append(args, "--data-raw", body), "POST"
	}
	if method != implied {
		args = append(args, "--request", method)
	}
	return args, 0, nil
}
