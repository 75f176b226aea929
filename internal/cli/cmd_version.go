package cli

import (
	"encoding/json"
	"runtime"

	"github.com/urfave/cli/v2"

	"muster/internal/release"
)

func versionCommand() *command {
	return &command{
		name:    "version",
		summary: "Print the version of this program, and the commit that it was built from",
		example: "muster version --json",
		flags:   []cli.Flag{jsonFlag()},
		run:     printVersion,
	}
}

// buildInfo is what `version --json` prints.
type buildInfo struct {
	Version  string `json:"version"`
	Commit   string `json:"commit"`
	Modified bool   `json:"modified"`
	Go       string `json:"go"`
}

func printVersion(in *invocation) error {
	commit, modified := release.Commit()
	info := buildInfo{Version: release.Version, Commit: commit, Modified: modified, Go: runtime.Version()}
	if in.Bool("json") {
		return json.NewEncoder(in.stdout).Encode(info)
	}

	details := info.Go
	if commit != "" {
		details = "commit " + shortID(commit) + textIf(modified, " with changes") + ", " + details
	}
	in.printf("muster %s (%s)", info.Version, details)
	return nil
}
