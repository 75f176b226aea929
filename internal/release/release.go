// Package release says which build of Muster this is.
package release

import (
	"runtime/debug"
	"strings"
)

// Version is read by packaging/dist.sh too.
const Version = "0.1.0"

// stamp is the commit, and then a plus if files had been changed. packaging/dist.sh
// sets it, since Go does not record that for every kind of checkout.
var stamp string

// Commit returns the commit that the program was built from, or "" if that is
// unknown, and whether its files had been changed.
func Commit() (id string, modified bool) {
	id, modified = strings.CutSuffix(stamp, "+")
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range build.Settings {
			switch setting.Key {
			case "vcs.revision":
				id = setting.Value
			case "vcs.modified":
				modified = setting.Value == "true"
			}
		}
	}
	return id, modified
}

// Build returns the version with the start of the commit, as in 0.1.0+1a2b3c4d.
// It tells apart builds that share a version.
func Build() string {
	id, _ := Commit()
	if id == "" {
		return Version
	}
	return Version + "+" + id[:min(len(id), 8)]
}
