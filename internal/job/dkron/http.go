package dkron

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"muster/internal/job/importer"
)

// This file turns a job of the http executor into a call of curl.

var (
	httpURL     = regexp.MustCompile(`(?i)^https?://\S`)
	httpHeader  = regexp.MustCompile(`^([\w.-]+)[ \t]*:[ \t]*([^\r\n]*)$`)
	statusCodes = regexp.MustCompile(`^\d{3}(,\d{3})*$`)
)

// defaultTimeoutSeconds is Dkron's for a request.
const defaultTimeoutSeconds = 30

// expectStatusScript is the format of a script that runs curl with its arguments,
// and fails unless the output ends in a status that the pattern lists.
const expectStatusScript = `out=$(curl "$@" --write-out '\nHTTP status %%{http_code}') || exit; ` +
	`printf '%%s\n' "$out"; case $out in %s) ;; *) exit 1;; esac`

func convertHTTP(config object, j *importer.Job) *refusal {
	url := config.scalar("url")
	if !httpURL.MatchString(url.text) {
		return url.refusef("its url %.40q does not start with http:// or https://", url.text)
	}

	args := []string{"--silent", "--show-error", "--location", "--globoff", "--max-time", strconv.Itoa(timeoutSeconds(config))}
	request, refused := requestArgs(config)
	if refused != nil {
		return refused
	}
	args = append(args, request...)
	args = append(args, tlsArgs(config)...)
	args = append(args, url.text)

	expected := config.scalar("expectCode")
	if codes := strings.ReplaceAll(expected.text, " ", ""); statusCodes.MatchString(codes) {
		script := fmt.Sprintf(expectStatusScript, "*"+strings.ReplaceAll(codes, ",", "|*"))
		j.Argv = append([]string{"/bin/sh", "-c", script, "curl"}, args...)
	} else {
		j.Argv = append([]string{"curl", "--fail"}, args...)
		if codes != "" {
			config.Problemf(expected.line,
				`expectCode is left out, so any status below 400 succeeds: %.40q is not a list such as "200,204"`, expected.text)
		}
	}
	config.done("debug")
	return nil
}

func timeoutSeconds(config object) int {
	timeout := config.scalar("timeout")
	if seconds, err := strconv.Atoi(timeout.text); err == nil && seconds >= 0 {
		return seconds
	}
	if timeout.text != "" {
		config.Problemf(timeout.line, "timeout is taken as %d: %.40q is not a number of seconds", defaultTimeoutSeconds, timeout.text)
	}
	return defaultTimeoutSeconds
}

func tlsArgs(config object) []string {
	var args []string
	if config.boolean("tlsNoVerifyPeer") {
		args = append(args, "--insecure")
	}
	addFile := func(key, flag string) {
		if path := config.scalar(key).text; path != "" {
			args = append(args, flag, path)
		}
	}
	addFile("tlsCertificateFile", "--cert")
	addFile("tlsCertificateKeyFile", "--key")
	addFile("tlsRootCAsFile", "--cacert")
	return args
}

// requestArgs returns curl's options for the headers, the body and the method.
func requestArgs(config object) ([]string, *refusal) {
	list := config.scalar("headers")
	var headers []string
	if err := json.Unmarshal([]byte(cmp.Or(list.text, "[]")), &headers); err != nil {
		return nil, list.refusef(`headers must be a list within a string, such as "[\"Accept: text/plain\"]"`)
	}

	var args []string
	hasContentType := false
	for _, header := range headers {
		m := httpHeader.FindStringSubmatch(header)
		switch {
		case m == nil:
			config.Problemf(list.line, `the header %.40q is left out: it is not "Name: value"`, header)
		case m[2] == "":
			args = append(args, "--header", m[1]+";") // This is how curl spells an empty header.
		default:
			args = append(args, "--header", header)
			hasContentType = hasContentType || strings.EqualFold(m[1], "Content-Type")
		}
	}

	method := strings.ToUpper(cmp.Or(config.scalar("method").text, "GET"))
	body := config.scalar("body").text
	if method == "HEAD" {
		return append(args, "--head"), nil
	}

	implied := "GET"
	if body != "" || method == "POST" {
		if !hasContentType {
			args = append(args, "--header", "Content-Type:") // Without this, curl calls the body a form.
		}
		args = append(args, "--data-raw", body)
		implied = "POST"
	}
	// A method that curl would choose is not named, since it would then be kept across a redirect.
	if method != implied {
		args = append(args, "--request", method)
	}
	return args, nil
}
