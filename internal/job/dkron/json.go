package dkron

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
)

// maxDepth bounds the nesting of the input. It is far more than a list of jobs needs.
const maxDepth = 32

// value is a piece of JSON that knows its line.
type value struct {
	// line is that of its key, if it is a member of an object.
	line int
	key  string
	kind kind
	// text is that of a scalar, whatever its type.
	text string
	// children are the members of an object, or the elements of an array.
	children []*value
}

type kind int

const (
	kindNull kind = iota
	kindScalar
	kindObject
	kindArray
)

// isUnset reports whether a value is what an export holds for an unused setting.
func (v *value) isUnset() bool {
	if len(v.children) > 0 {
		return false
	}
	return v.text == "" || v.text == "false"
}

// jsonReader reads tokens, and keeps count of the line that it has reached.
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
		v, err := r.readValue(0)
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

// readToken reads a token, and moves to the line on which it is or should be.
func (r *jsonReader) readToken() (json.Token, error) {
	token, err := r.Token()
	end := int(r.InputOffset())
	if rest := strings.TrimLeft(r.text[end:], " \t\r\n"); err != nil && rest != "" {
		end = len(r.text) - len(rest)
	}
	r.line += strings.Count(r.text[r.offset:end], "\n")
	r.offset = end
	return token, err
}

func (r *jsonReader) readValue(depth int) (*value, error) {
	token, err := r.readToken()
	if err != nil {
		return nil, err
	}

	v := &value{line: r.line}
	switch token {
	case nil:
		return v, nil
	case json.Delim('{'):
		v.kind = kindObject
	case json.Delim('['):
		v.kind = kindArray
	default:
		v.kind = kindScalar
		v.text = fmt.Sprint(token)
		return v, nil
	}
	if depth == maxDepth {
		return nil, fmt.Errorf("it is nested more than %d deep", maxDepth)
	}

	readChild := r.readValue
	if v.kind == kindObject {
		readChild = r.readMember
	}
	for r.More() {
		child, err := readChild(depth + 1)
		if err != nil {
			return nil, err
		}
		v.children = append(v.children, child)
	}
	_, err = r.readToken() // This is the closing bracket.
	return v, err
}

// readMember reads a key and its value.
func (r *jsonReader) readMember(depth int) (*value, error) {
	key, err := r.readToken()
	if err != nil {
		return nil, err
	}
	line := r.line

	v, err := r.readValue(depth)
	if err != nil {
		return nil, err
	}
	v.key, _ = key.(string)
	v.line = line
	return v, nil
}
