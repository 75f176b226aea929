package identity

import (
	"strings"
	"testing"
)

func TestNodeNames(t *testing.T) {
	for name, valid := range map[string]bool{
		"a":                     true,
		"web-1.eu_west":         true,
		strings.Repeat("é", 63): true,
		"":                      false,
		"-a":                    false,
		"a/b":                   false,
		"a\n":                   false,
		strings.Repeat("a", 64): false,
	} {
		if err := CheckName(name); (err == nil) != valid {
			t.Errorf("CheckName(%q) = %v", name, err)
		}
	}
}
