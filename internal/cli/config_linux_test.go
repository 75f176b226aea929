package cli

import (
	"os"
	"path/filepath"
	"testing"

	"muster/internal/testing/expect"
)

// Each of these settings stops the agent before it starts a node.
func TestABadSettingIsReportedAtItsLine(t *testing.T) {
	dir := t.TempDir()
	config := filepath.Join(dir, "muster.hcl")
	runAgent := func(settings string, flags ...string) string {
		t.Helper()
		expect.NoError(t, os.WriteFile(config, []byte("\n"+settings), 0o600))
		code, output := runMain(t, append([]string{"agent", "--config", config, "--data-dir", dir}, flags...)...)
		if code != exitUsage {
			t.Errorf("%s exited with %d", settings, code)
		}
		return output
	}

	for settings, want := range map[string]string{
		`cpu = "fast"`:             `cpu must be a whole number from 1 up, in digits alone, not "fast"; the unit is MHz`,
		`listen = "a:0"`:           "listen must be HOST:PORT",
		`http_key = "key.pem"`:     "http_key needs --http-cert",
		`log_level = "loud"`:       "log_level is debug",
		`label = ["a"]`:            "label must be KEY=VALUE",
		`allow = ["all"]`:          "allow takes",
		`disable_driver = ["vm"]`:  "disable_driver takes",
		`host_volume = ["a=b"]`:    "host_volume must be NAME=PATH",
		`host_network = ["a=b/c"]`: "host_network must be NAME=CIDR",
	} {
		expect.Contains(t, runAgent(settings), "error: "+config+":2: "+want)
	}

	// A flag beats the file, and is then the one at fault.
	expect.Contains(t, runAgent(`cpu = 100`, "--cpu", "fast"), "error: --cpu must be")
}
