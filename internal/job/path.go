package job

import (
	"strconv"
	"strings"
)

// Path names a field of a spec by its names in spec.proto, as in
// groups[0].tasks[1].resources.memory. The empty path is the spec itself.
//
// Indexes are those of the spec as it was passed to Complete, which may sort a
// list or drop an element.
type Path string

// Field returns the path of a field of the message at p.
func (p Path) Field(name string) Path {
	if p == "" {
		return Path(name)
	}
	return p + "." + Path(name)
}

// Index returns the path of an element of the list at p.
func (p Path) Index(i int) Path { return p + "[" + Path(strconv.Itoa(i)) + "]" }

// Parent returns the path of the message or the list that holds p.
func (p Path) Parent() Path { return p[:max(0, strings.LastIndexAny(string(p), ".["))] }

// Base returns the last element of the path of a field, which is the field's name.
func (p Path) Base() string { return string(p[strings.LastIndexByte(string(p), '.')+1:]) }
