package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func pages() []string {
	all, _ := filepath.Glob("../../../docs/*.md")
	return append(all, "../../../README.md", "../../../CONTRIBUTING.md")
}

func blocksOf(t *testing.T, page, language string) (blocks []string) {
	text, err := os.ReadFile(page)
	expect.NoError(t, err)
	for _, match := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```").FindAllStringSubmatch(string(text), -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

func TestTheLinksInTheDocsLeadSomewhere(t *testing.T) {
	for _, page := range pages() {
		text, err := os.ReadFile(page)
		expect.NoError(t, err)
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(string(text), -1) {
			path := page
			if link[1] != "" {
				path = filepath.Join(filepath.Dir(page), link[1])
			}
			target, _ := os.ReadFile(path)
			heading := regexp.MustCompile(`(?mi)^#+ ` + strings.ReplaceAll(link[2], "-", `[-, ]+`) + `$`)
			if _, err := os.Stat(path); err != nil || link[2] != "" && !heading.Match(target) {
				t.Errorf("%s: %s leads nowhere", page, link[0])
			}
		}
	}
}

func TestTheJobFilesInTheDocsAreValid(t *testing.T) {
	t.Parallel()
	for _, page := range pages() {
		for _, block := range blocksOf(t, page, "hcl") {
			// A part of a file is put where it belongs in a whole one.
			b, top := batch{name: "example", script: "true"}, ""
			switch strings.Fields(block)[0] {
			case "#": // an agent's config
				continue
			case "job":
				rig.Run(t, "validate", rig.File(t, "job.hcl", block)).Exits(0)
				continue
			case "variable":
				top = block
			case "periodic", "parameterized", "after", "constraint":
				b.job = block
			case "volume":
				b.group = block
			case "dynamic":
				b.group = "network {\n" + block + "}"
			default:
				b.task = strings.ReplaceAll(block, "sha256:…", "sha256:"+strings.Repeat("0", 64))
			}
			rig.Run(t, "validate", rig.File(t, "job.hcl", top+b.String())).Exits(0)
		}
	}
}

// stage sets up what the commands in the docs take for granted, and returns how to run one.
func stage(t *testing.T) func(line string) *rig.Process {
	c := rig.Start(t, 1, "--http", rig.NewHost()+":7480")
	web := func(edition int) string {
		return strings.Replace(job{name: "web", script: fmt.Sprint(sleep, edition), group: `service { name = "web" }`}.String(), `"main"`, `"db"`, 1)
	}
	for edition := range 5 {
		c.Submit(web(edition)).Exits(0)
	}
	c.Submit(batch{name: "live", script: sleep}.String(), "--detach").Exits(0)
	old := c.Add()

	dir := rig.TempDir(t)
	examples, _ := filepath.Abs("../../../examples")
	expect.NoError(t, os.Symlink(examples, filepath.Join(dir, "examples")))
	expect.NoError(t, os.Symlink(rig.Binary(t), filepath.Join(dir, "muster")))
	expect.NoError(t, os.Symlink(etcdctlProgram(t), filepath.Join(dir, "etcdctl")))
	const script = "#!/bin/sh\n"
	for name, content := range map[string]string{
		"web.hcl": web(5), "migrate.sh": script, "backup.sh": script, "psql": script, "xdg-open": script, "crontab": script + "echo '0 2 * * * true'",
		"key.pem": "key", "in.sql": "", "passphrase": "correct horse",
		"jobs.json": `{"name": "report", "schedule": "@daily", "executor": "shell", "executor_config": {"command": "true"}}`,
	} {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o755))
	}
	placeholders := strings.NewReplacer(
		"RUN", awaitRuns(t, c, "live", 1, pb.Run_running)[0].Id, "4f1c", c.AwaitRunning("web", 1)[0].Id, "old-host", old.Name,
		"/opt/", dir+"/", "/root/", dir+"/", "./migrate.sh", dir+"/migrate.sh", "psql", dir+"/psql")
	return func(line string) *rig.Process {
		cmd := exec.Command("sh", "-c", `eval "$(muster etcd-env)"; `+placeholders.Replace(line))
		cmd.Dir, cmd.Stdin = dir, strings.NewReader("echo hello\n")
		cmd.Env = slices.Concat(c.Nodes[0].Command().Env, []string{"PATH=" + dir + ":" + os.Getenv("PATH")})
		return rig.Spawn(t, cmd)
	}
}

// testedApart begins the lines that start a node, need another machine or shell, or never end.
var testedApart = []string{"go ", "muster agent", "muster dev", "ssh ", "source ", "muster completion fish", "etcdctl watch"}

func TestTheCommandsInTheDocsWork(t *testing.T) {
	t.Parallel()
	for _, page := range pages() {
		lines := slices.DeleteFunc(strings.Split(strings.Join(blocksOf(t, page, "sh"), ""), "\n"), func(line string) bool {
			return line == "" || slices.ContainsFunc(testedApart, func(start string) bool { return strings.HasPrefix(line, start) })
		})
		if len(lines) == 0 || filepath.Base(page) == "api.md" { // which is one script, with a test of its own
			continue
		}
		t.Run(filepath.Base(page), func(t *testing.T) {
			if strings.Contains(strings.Join(lines, "\n"), "examples/web.hcl") {
				_, err := exec.LookPath("python3")
				expect.Machine(t, err == nil, "python3, for an example")
			}
			run := stage(t)
			for _, line := range lines {
				run(line).Wait().Exits(0)
			}
		})
	}
}
