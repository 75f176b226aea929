package hcl

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"muster/internal/job"
)

// This file takes a file from its bytes to its syntax.

// ReadLimited reads as much as a job may hold, and one byte more to show that there was too much.
func ReadLimited(r io.Reader) ([]byte, error) { return io.ReadAll(io.LimitReader(r, job.MaxSize+1)) }

// ReadFile is ReadLimited for the file at path. Its errors name the file.
func ReadFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	var content []byte
	if err == nil {
		defer f.Close()
		content, err = ReadLimited(f)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = fmt.Errorf("cannot read %s: %w", path, pathErr.Err)
	}
	return content, err
}

// DecodeText returns a file's content as UTF-8 that ends in a newline. It undoes what
// editors on Windows do: byte-order marks, UTF-16 and CRLF. Its error is an *Error.
func DecodeText(file string, content []byte) (string, error) {
	if len(content) > job.MaxSize {
		return "", tooLarge(file)
	}
	content, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	if err != nil || bytes.IndexByte(content, 0) >= 0 {
		return "", fileError(file, 0, "this is a binary file, not text; give one that was saved as UTF-8")
	}

	text := strings.ReplaceAll(string(content), "\r\n", "\n")
	text = strings.ReplaceAll(text, "\r", "\n")
	if !utf8.ValidString(text) {
		for i, line := range strings.Split(text, "\n") {
			if !utf8.ValidString(line) {
				return "", fileError(file, i+1, "this line is not valid UTF-8; save the file as UTF-8")
			}
		}
	}
	if !strings.HasSuffix(text, "\n") {
		text += "\n"
	}
	return text, nil
}

// readFromDisk serves file(), and keeps what it read in the source.
func (r *reader) readFromDisk(dir, path string) (string, error) {
	full := path
	if !filepath.IsAbs(path) {
		full = filepath.Join(dir, path)
	}
	content, err := r.readUntimed(full)
	if errors.Is(err, fs.ErrNotExist) && full != path {
		// Nomad looks in the working directory, so its users' files may count on that.
		if inWorkDir, workDirErr := r.readUntimed(path); workDirErr == nil {
			content, err = inWorkDir, nil
		}
	}
	switch {
	case err != nil:
		return "", err
	case len(content) > job.MaxSize:
		return "", fmt.Errorf("%s is larger than the limit of 1 MiB", path)
	case !utf8.Valid(content):
		return "", fmt.Errorf("%s is not UTF-8 text", path)
	}

	if r.source.Files == nil {
		r.source.Files = map[string]string{}
	}
	r.source.Files[path] = string(content)
	return string(content), nil
}

// parse returns the syntax of a job file or a file of variables, or nil if it has errors.
func (r *reader) parse(file, text string) *hclsyntax.Body {
	if strings.TrimSpace(text) == "" && file == r.source.Filename {
		r.errorf(hcl.Range{}, `the file is empty; a job file holds a block such as: job "web" { ... }`)
		return nil
	}
	if looksLikeJSON(text) {
		r.errorf(hcl.Range{Filename: file}, "this looks like JSON; Muster reads the HCL form of a job file")
		return nil
	}
	return r.parseHCL(file, text)
}

func looksLikeJSON(text string) bool { return strings.HasPrefix(strings.TrimSpace(text), "{") }

// parseHCL returns the syntax of any HCL file, or nil if it has errors.
func (r *reader) parseHCL(file, text string) *hclsyntax.Body {
	// Checking the tokens lexes the text a second time. If they cannot be over a
	// limit, that is needed only to explain a syntax error.
	checkFirst := mayExceedTokenLimits(text)
	if checkFirst && !r.checkTokens(file, text) {
		return nil
	}
	parsed, diags := hclsyntax.ParseConfig([]byte(text), file, hcl.InitialPos)
	if !checkFirst && diags.HasErrors() && !r.checkTokens(file, text) {
		return nil
	}

	// Only the first syntax error is reported, since the rest mostly follow from it.
	if !r.checkDiagnostics(diags[:min(len(diags), 1)]) {
		return nil
	}
	return parsed.Body.(*hclsyntax.Body)
}

// mayExceedTokenLimits reports whether a text has enough brackets, or enough
// characters of operators, to be over a limit. It counts those in strings too.
func mayExceedTokenLimits(text string) bool {
	var brackets, operators int
	for i := range len(text) {
		switch text[i] {
		case '{', '[', '(':
			brackets++
		case '!', '-', '+', '*', '/', '%', '?', '&', '|', '=', '<', '>':
			operators++
		}
	}
	return brackets > maxNesting || operators > maxOperators
}

// checkTokens bounds the parser's recursion before the parser runs, and reports whether it may.
func (r *reader) checkTokens(file, text string) bool {
	tokens, _ := hclsyntax.LexConfig([]byte(text), file, hcl.InitialPos) // The parser reports these errors.
	var depth, operators int
	for i, token := range tokens {
		// HCL's own message for this speaks of an invalid expression, and hides the cause.
		if i > 0 && token.Type == hclsyntax.TokenLessThan && tokens[i-1].Type == hclsyntax.TokenLessThan {
			r.errorf(token.Range, "a heredoc opens with <<NAME or <<-NAME at the very end of a line; "+
				"remove any spaces or quotes around the name")
			return false
		}

		switch token.Type {
		case hclsyntax.TokenOBrace, hclsyntax.TokenOBrack, hclsyntax.TokenOParen, hclsyntax.TokenTemplateInterp:
			depth++
		case hclsyntax.TokenTemplateControl:
			depth++
			operators++
		case hclsyntax.TokenCBrace, hclsyntax.TokenCBrack, hclsyntax.TokenCParen, hclsyntax.TokenTemplateSeqEnd:
			depth = max(0, depth-1)
		case hclsyntax.TokenBang, hclsyntax.TokenMinus, hclsyntax.TokenPlus, hclsyntax.TokenStar, hclsyntax.TokenSlash,
			hclsyntax.TokenPercent, hclsyntax.TokenQuestion, hclsyntax.TokenAnd, hclsyntax.TokenOr, hclsyntax.TokenEqualOp,
			hclsyntax.TokenNotEqual, hclsyntax.TokenLessThan, hclsyntax.TokenLessThanEq, hclsyntax.TokenGreaterThan,
			hclsyntax.TokenGreaterThanEq:
			operators++
		}

		if depth > maxNesting {
			r.errorf(token.Range, "this is nested more than %d deep, which is the limit", maxNesting)
			return false
		}
		if operators > maxOperators {
			r.errorf(token.Range, "the file has more than %d operators, which is the limit", maxOperators)
			return false
		}
	}
	return true
}

// visit calls f for root and for each node within it.
func visit(root hclsyntax.Node, f func(hclsyntax.Node)) {
	hclsyntax.VisitAll(root, func(node hclsyntax.Node) hcl.Diagnostics { //nolint:errcheck // the visitor returns none
		f(node)
		return nil
	})
}
