package e2e

import (
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestImportedJobsRun(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1, "--label", "role=web")
	importAndRun := func(format, text string, warnings ...string) {
		t.Helper()
		imported := rig.Run(t, "import", format, rig.File(t, "old", text), "--out", rig.TempDir(t)).Exits(0, warnings...)
		for file := range strings.FieldsSeq(imported.Stdout) {
			rig.Run(t, "validate", file).Exits(0)
			c.Run("run", file).Exits(0)
		}
	}

	importAndRun("crontab",
		"WHO=\"the world\"\n@reboot up\n0 3 * jan-dec 7 printf 'hello \\%s, ' \"${WHO}\"; cat%from%cron\n", "old:2:", "@reboot")
	c.Run("trigger", "printf").Exits(0, "hello the world, from\ncron\n")

	expect.SkipUnless(t, os.Geteuid() == 0, "root, to run jobs as other users")
	const whoami = `echo $(id -un) $LOGNAME $HOME $PWD $SHELL $PATH`
	daemon, err := user.Lookup("daemon")
	expect.NoError(t, err)
	importAndRun("crontab", "@daily daemon "+whoami+"\n@daily nobody id -un")
	c.Run("trigger", "echo").Exits(0, fmt.Sprintf("daemon daemon %s %[1]s /bin/sh /usr/bin:/bin\n", daemon.HomeDir))
	c.Run("trigger", "id").Exits(0, "nobody") // This user's home does not exist.

	importAndRun("dkron", `{"name": "su", "schedule": "@manually", "tags": {"dc": "dc1", "role": "dkron:1", "region": "global"},
		"executor": "shell", "executor_config": {"shell": "true", "su": "daemon", "command": "echo $(id -un) $ENV_JOB_NAME"}}`, "with no cwd")
	c.Run("trigger", "su").Exits(0, "daemon su\n")

	order := filepath.Join(rig.TempDir(t), "order")
	importAndRun("dkron", fmt.Sprintf(`[
		{"name": "child", "parent_job": "parent", "executor": "shell",
		 "executor_config": {"shell": "true", "command": "echo child >> %s"}},
		{"name": "parent", "schedule": "* * * * * *", "tags": {"role": "web:1"}, "concurrency": "forbid", "retries": 1,
		 "executor": "shell", "executor_config": {"shell": "true", "env": "AS=try",
		 "command": "echo $AS $MUSTER_ATTEMPT >> %[1]s; test $MUSTER_ATTEMPT = 2"}}
	]`, order))
	awaitRuns(t, c, "child", 1, pb.Run_succeeded)
	expect.Contains(t, strings.Join(linesIn(order), ","), "try 1,try 2,", "child")
}
