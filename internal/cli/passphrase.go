package cli

import (
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"
	"golang.org/x/text/unicode/norm"
)

const minPassphraseLength = 8

func passphraseFlag() cli.Flag {
	return &cli.StringFlag{
		Name:        "passphrase-file",
		Usage:       "take the passphrase from the first line of `FILE`",
		DefaultText: "MUSTER_PASSPHRASE, or else ask",
	}
}

// existingPassphrase returns the passphrase of a backup that is to be read.
func (in *invocation) existingPassphrase() (string, error) {
	return in.readPassphrase(func() (string, error) { return in.promptSecret("Passphrase: ") })
}

// newPassphrase returns the passphrase of a backup that is to be written.
func (in *invocation) newPassphrase() (string, error) {
	passphrase, err := in.readPassphrase(in.promptPassphraseTwice)
	if err != nil {
		return "", err
	}
	if len(passphrase) < minPassphraseLength {
		return "", exitf(exitUsage, "a backup holds the cluster's keys, so its passphrase needs at least %d characters",
			minPassphraseLength)
	}
	return passphrase, nil
}

// readPassphrase takes the passphrase from --passphrase-file, from
// MUSTER_PASSPHRASE or from prompt, in that order. It normalizes the text, so
// that the same passphrase gives the same bytes however it was typed.
func (in *invocation) readPassphrase(prompt func() (string, error)) (string, error) {
	var err error
	passphrase := os.Getenv("MUSTER_PASSPHRASE")
	switch {
	case in.IsSet("passphrase-file"):
		passphrase, err = in.readFirstLine(in.String("passphrase-file"))
	case passphrase == "":
		passphrase, err = prompt()
	}
	if err != nil {
		return "", err
	}
	return norm.NFC.String(strings.TrimSpace(passphrase)), nil
}

// readFirstLine returns the first line of a file that is not blank.
func (in *invocation) readFirstLine(path string) (string, error) {
	_, text, err := in.readTextFile(path)
	if err != nil {
		return "", err
	}
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	return line, nil
}

func (in *invocation) promptPassphraseTwice() (string, error) {
	first, err := in.promptSecret("Passphrase: ")
	if err != nil {
		return "", err
	}
	second, err := in.promptSecret("Again: ")
	if err != nil {
		return "", err
	}
	if first != second {
		return "", exitf(exitUsage, "the two passphrases differ; try again")
	}
	return first, nil
}

// promptSecret reads a line from the terminal without echoing it.
func (in *invocation) promptSecret(prompt string) (string, error) {
	stdin := int(in.stdin.Fd())
	saved, err := term.GetState(stdin)
	if err != nil {
		return "", exitf(exitUsage, "a backup is under a passphrase; give it in --passphrase-file FILE or in MUSTER_PASSPHRASE")
	}
	// After Ctrl-C, ReadPassword never returns to turn the echo on again.
	defer func() { _ = term.Restore(stdin, saved) }()

	fmt.Fprint(in.stderr, prompt)
	defer fmt.Fprintln(in.stderr)
	secret, err := readInterruptibly(in.ctx, func() ([]byte, error) { return term.ReadPassword(stdin) })
	return string(secret), err
}
