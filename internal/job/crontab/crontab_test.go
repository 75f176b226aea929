package crontab

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/job/importer"
	"muster/internal/job/importer/importtest"
)

func TestTranscripts(t *testing.T) { importtest.RunTranscripts(t, Import) }

func TestCommandsInARealShell(t *testing.T) {
	for _, c := range []struct{ crontab, want string }{
		{`@daily printf '\%s|' "a  b" 'c"d' e\ f # no comment to cron`, `a  b|c"d|e f|`},
		{`@daily cat%one%it's 100\% "$two" \n`, "one\nit's 100% \"$two\" \\n\n"},
		{`@daily cat; echo end%one%`, "one\nend\n"},
		{`@daily cat; echo $#%`, "0\n"},
		{`@daily printf \%s '\\'%unread`, `\\`},
		{`@daily printf \%s '\%{a} $${b} ${NOMAD_DC}'`, "%{a} $${b} ${NOMAD_DC}"},
		{"A=1\n@daily A=2; echo ${A} '${A}'", "2 ${A}\n"},
		{"@daily HOME=/x; echo ${HOME} $SHELL $PATH", "/x /bin/sh /usr/bin:/bin\n"},
		{"@daily PATH=/x; echo ${PATH}", "/x\n"},
		{"A = ' ${PATH} 5% '\nB=${A}\n@daily echo \"[$A]\" \"$B\"", "[ ${PATH} 5% ] ${A}\n"},
	} {
		if got, err := importtest.Run(t, Import, c.crontab); err != nil || got != c.want {
			t.Errorf("%s\nprinted %q, %v; want %q", c.crontab, got, err, c.want)
		}
	}
	if _, err := importtest.Run(t, Import, "@daily exit 3%input"); err == nil || err.Error() != "exit status 3" {
		t.Errorf("the exit status was lost: %v", err)
	}
}

func TestWeekdayIsChecked(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "date"), []byte("#!/bin/sh\necho $TODAY\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	for today, want := range []string{"ran\n", "", "", "", "", "", "ran\n"} {
		got, err := importtest.Run(t, Import, fmt.Sprintf("PATH=%s\nTODAY=%d\n0 0 */2 * 6-7 echo ran", dir, today))
		if err != nil || got != want {
			t.Errorf("on day %d it printed %q, %v", today, got, err)
		}
	}
}

func TestAFilesPlaceSaysWhoseItIs(t *testing.T) {
	for file, want := range map[string]string{
		"/etc/crontab": "true ", "/etc/cron.d/php": "true ", "/var/spool/cron/crontabs/ann": "false ann", "ann": "false ",
	} {
		if system, owner := KindOf(file); fmt.Sprint(system, " ", owner) != want {
			t.Errorf("%s is the system's: %t, or that of %q", file, system, owner)
		}
	}
}

func TestHugeJobIsLeftOut(t *testing.T) {
	files, problems, err := Import("@daily echo "+strings.Repeat(`"`, 600_000), importer.Options{User: "ann"})
	if err != nil || len(files) != 0 || len(problems) != 1 {
		t.Errorf("got %d files, %v, %v", len(files), problems, err)
	}
}

func FuzzImport(f *testing.F) {
	f.Add("A='b'\n# c\n~/5 */24 */2 jan 5-7 root a%b\\%")
	importtest.Fuzz(f, Import)
}
