package importer

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
)

// maxDepth is far more than a list of jobs needs.
const maxDepth = 32

// A value is a piece of JSON that knows its line.
type value struct {
	line int // of its key, if it has one
	key  string
	kind kind
	text string   // of a scalar, whatever its type
	kids []*value // of an object or an array
}

type kind int

const (
	null kind = iota
	scalar
	object
	array
)

type jsonReader struct {
	*json.Decoder
	text         string
	offset, line int
}

// readJSON reads one value, or several in a row.
func readJSON(text string) ([]*value, error) {
	r := &jsonReader{Decoder: json.NewDecoder(strings.NewReader(text)), text: text, line: 1}
	r.UseNumber()
	var values []*value
	for strings.TrimSpace(text[r.InputOffset():]) != "" {
		v, err := r.value(0)
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			err = errors.New("it ends too soon")
		}
		if err != nil {
			return nil, fmt.Errorf("line %d: cannot read this as JSON: %w", r.line, err)
		}
		values = append(values, v)
	}
	return values, nil
}

// token reads a token, and moves to the line on which it is or should be.
func (r *jsonReader) token() (json.Token, error) {
	token, err := r.Token()
	end := int(r.InputOffset())
	if rest := strings.TrimLeft(r.text[end:], " \t\r\n"); err != nil && rest != "" {
		end = len(r.text) - len(rest)
	}
	r.line += strings.Count(r.text[r.offset:end], "\n")
	r.offset = end
	return token, err
}

func (r *jsonReader) value(depth int) (*value, error) {
	token, err := r.token()
	v := &value{line: r.line}
	switch {
	case err != nil || token == nil:
		return v, err
	case token == json.Delim('{'):
		v.kind = object
	case token == json.Delim('['):
		v.kind = array
	default:
		v.kind, v.text = scalar, fmt.Sprint(token)
		return v, nil
	}
	if depth == maxDepth {
		return nil, fmt.Errorf("it is nested more than %d deep", maxDepth)
	}
	for r.More() {
		var key json.Token
		if v.kind == object {
			if key, err = r.token(); err != nil {
				return nil, err
			}
		}
		line := r.line
		kid, err := r.value(depth + 1)
		if err != nil {
			return nil, err
		}
		if name, ok := key.(string); ok {
			kid.key, kid.line = name, line
		}
		v.kids = append(v.kids, kid)
	}
	_, err = r.token()
	return v, err
}

// isUnset reports whether a value is what an export holds for an unused setting.
func (v *value) isUnset() bool { return len(v.kids) == 0 && (v.text == "" || v.text == "false") }
