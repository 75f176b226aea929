package identity

import (
	"fmt"
	"regexp"
	"unicode/utf8"
)

const maxNameLength = 63

// namePattern leaves the length to CheckName, because compiling a counted repeat would slow the start of every command.
var namePattern = regexp.MustCompile(`^[\pL\pN][\pL\pN._-]*$`)

// CheckName returns an error unless a node may have the name, which goes into certificates and etcd's member list.
func CheckName(name string) error {
	if !namePattern.MatchString(name) || utf8.RuneCountInString(name) > maxNameLength {
		return fmt.Errorf("%q cannot be a node's name; give --name up to %d letters, digits, dots, dashes and underscores",
			name, maxNameLength)
	}
	return nil
}
