package e2e

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestASecretReachesItsTaskAndNothingElse(t *testing.T) {
	t.Parallel()
	const secret = "correct-horse-battery"
	c := rig.Start(t, 1)
	seen := rig.TempDir(t) + "/seen"
	c.Run("var", "put", "nomad/jobs/web", "password="+secret).Exits(0)
	env := templateBlock("secrets/env", "PASSWORD="+webItem("password"), "env = true")
	file := rig.File(t, "web.hcl", job{
		name:   "web",
		script: "echo $PASSWORD $URL >> " + seen + "; " + sleep,
		group:  "restart {\nattempts = 0\n}",
		task:   env + `env { URL = "db://${PASSWORD}" }`,
	}.String())
	c.Run("run", file).Exits(0)
	c.Run("var", "put", "nomad/jobs/web", "password="+secret+"2").Exits(0)
	awaitLines(t, seen, secret+" db://"+secret, secret+"2 db://"+secret+"2")
	alloc := awaitCause(c, "web", "").Allocs[0]
	if alloc.State != pb.Alloc_running {
		t.Errorf("the restart has counted against the policy: %v", alloc)
	}

	c.Run("var", "put", "shared", "password="+secret).Exits(0)
	leaky := job{
		name:  "leaky",
		task:  templateBlock("secrets/env", `P={{ key "shared/password" }}`, "env = true"),
		group: "restart {\nattempts = 99\ndelay = \"0s\"\n}",
	}
	c.Submit(leaky.with(`config { command = "${P}" }`), "--detach").Exits(0)
	awaitCause(c, "leaky", `job leaky can read no key "shared/password"`)
	c.Run("var", "put", "shared", "--readers", "lea*").Exits(0)
	awaitCause(c, "leaky", `"${P}" was not found`)
	c.Run("stop", "leaky").Exits(0)

	t.Log("it does not leak through the output of a check or a run, or through a cause that is clipped")
	c.Run("var", "put", "printed", "short="+secret, "long="+strings.Repeat(secret, 40), "--readers", "*").Exits(0)
	both := templateBlock("secrets/env", "S={{ key \"printed/short\" }}\nL={{ key \"printed/long\" }}", "env = true") +
		`env = { "K_${NOMAD_JOB_NAME}" = "1" }`
	check := "\nservice {\ncheck {\ntype = \"script\"\ncommand = \"sh\"\n" +
		"args = [\"-c\", \"echo $K_checked $S $L; exit 2\"]\n}\n}"
	c.Submit(job{name: "checked", script: sleep, task: both + check}.String(), "--detach").Exits(0)
	awaitCause(c, "checked", "1 ${S} ${L}")
	c.Submit(batch{name: "tail", script: "echo $S", task: both}.String()).Exits(0)
	c.Submit(job{name: "clipped", task: both}.with(`config { command = "${L}" }`), "--detach").Exits(0)
	awaitCause(c, "clipped", "${L}")
	printed := c.Run("runs", "tail", "--json").Exits(0, "${S}").Stdout
	for _, name := range []string{"checked", "tail", "clipped"} {
		printed += c.Run("status", name, "--json").Exits(0).Stdout
		c.Run("stop", "--purge", name).Exits(0)
	}
	expect.Eventually(t, "their files to go", func() bool {
		return !slices.ContainsFunc(filesContaining(c, secret), func(path string) bool { return strings.Contains(path, "/logs/") })
	})

	said := printed + c.Nodes[0].Agent.Stderr()
	for _, args := range [][]string{
		{"status", "web"},
		{"status", "leaky"},
		{"alloc", "status", alloc.Id},
		{"plan", file},
		{"events"},
		{"inspect", "web"},
	} {
		said += c.Run(append(args, "--json")...).Exits(0).Stdout
	}
	if strings.Contains(said, secret) {
		t.Errorf("the secret is in:\n%s", said)
	}
	wantOnlyInSecrets(t, c, secret)
	c.Run("stop", "web").Exits(0)
	expect.Eventually(t, "the removal of the secrets", func() bool { return len(filesContaining(c, secret)) == 0 })
}

// filesContaining returns the files in the nodes' data directories that have the text in them.
func filesContaining(c *rig.Cluster, text string) (paths []string) {
	for _, node := range c.Nodes {
		_ = filepath.WalkDir(node.Dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				if content, _ := os.ReadFile(path); bytes.Contains(content, []byte(text)) {
					paths = append(paths, path)
				}
			}
			return nil
		})
	}
	return paths
}

// wantOnlyInSecrets checks that the secret is in a task's secrets/env, and in no other file of any node.
func wantOnlyInSecrets(t *testing.T, c *rig.Cluster, secret string) {
	t.Helper()
	paths := filesContaining(c, secret)
	if len(paths) == 0 || slices.ContainsFunc(paths, func(p string) bool { return !strings.HasSuffix(p, "/secrets/env") }) {
		t.Errorf("the secret is in %s, and belongs in secrets/env alone", paths)
	}
}
