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

// docPages returns the paths of all the documentation.
func docPages() []string {
	all, _ := filepath.Glob("../../../docs/*.md")
	return append(all, "../../../README.md", "../../../CONTRIBUTING.md")
}

// codeBlocks returns a page's fenced blocks in one language.
func codeBlocks(t *testing.T, page, language string) (blocks []string) {
	text, err := os.ReadFile(page)
	expect.NoError(t, err)
	for _, match := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```").FindAllStringSubmatch(string(text), -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

func TestTheLinksInTheDocsLeadSomewhere(t *testing.T) {
	for _, page := range docPages() {
		text, err := os.ReadFile(page)
		expect.NoError(t, err)
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(string(text), -1) {
			path := page
			if link[1] != "" {
				path = filepath.Join(filepath.Dir(page), link[1])
			}
			target, _ := os.ReadFile(path)
			heading := regexp.MustCompile(`(?mi)^#+ ` + strings.ReplaceAll(link[2], "-", `[-, ]+`) + `$`)
			lacksHeading := link[2] != "" && !heading.Match(target)
			if _, err := os.Stat(path); err != nil || lacksHeading {
				t.Errorf("%s: %s leads nowhere", page, link[0])
			}
		}
	}
}

func TestTheJobFilesInTheDocsAreValid(t *testing.T) {
	t.Parallel()
	for _, page := range docPages() {
		for _, block := range codeBlocks(t, page, "hcl") {
			// A part of a file is put where it belongs in a whole one.
			b := batch{name: "example", script: "true"}
			top := ""
			switch strings.Fields(block)[0] {
			case "#": // This is an agent's config file.
				continue
			case "job":
				rig.Run(t, "validate", rig.File(t, "job.hcl", block)).Exits(0)
				continue
			case "variable":
				top = block
			case "periodic", "parameterized", "after", "constraint", "notify":
				b.job = block
			case "volume", "service":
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

// setUpDocsCluster makes the jobs, nodes and files that the commands in the docs take for granted. It
// returns a function that starts one such command.
func setUpDocsCluster(t *testing.T) func(line string) *rig.Process {
	c := rig.Start(t, 1, "--http", rig.NewHost()+":7480")
	web := func(edition int) string {
		text := job{name: "web", script: fmt.Sprint(sleep, edition), group: `service { name = "web" }`}.String()
		return strings.Replace(text, `"main"`, `"db"`, 1)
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
		"web.hcl":    web(5),
		"migrate.sh": script,
		"backup.sh":  script,
		"psql":       script,
		"xdg-open":   script,
		"crontab":    script + "echo '0 2 * * * true'",
		"key.pem":    "key",
		"in.sql":     "",
		"passphrase": "correct horse",
		"jobs.json":  `{"name": "report", "schedule": "@daily", "executor": "shell", "executor_config": {"command": "true"}}`,
	} {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o755))
	}
	placeholders := strings.NewReplacer(
		"RUN", awaitRuns(t, c, "live", 1, pb.Run_running)[0].Id,
		"4f1c", c.AwaitRunning("web", 1)[0].Id,
		"old-host", old.Name,
		"/opt/", dir+"/",
		"/root/", dir+"/",
		"./migrate.sh", dir+"/migrate.sh",
		"psql", dir+"/psql",
	)
	return func(line string) *rig.Process {
		cmd := exec.Command("sh", "-c", `eval "$(muster etcd-env)"; `+placeholders.Replace(line))
		cmd.Dir = dir
		cmd.Stdin = strings.NewReader("echo hello\n")
		cmd.Env = slices.Concat(c.Nodes[0].Command().Env, []string{"PATH=" + dir + ":" + os.Getenv("PATH")})
		return rig.Spawn(t, cmd)
	}
}

// skippedCommands are the beginnings of the lines that start a node, need another machine or shell, or never end.
var skippedCommands = []string{
	"go ", "muster agent", "muster dev", "ssh ", "source ", "muster completion fish", "etcdctl watch",
	"muster cluster set acme_directory", "muster run shop.hcl", // These have a test with an authority of its own.
}

func TestTheCommandsInTheDocsWork(t *testing.T) {
	t.Parallel()
	for _, page := range docPages() {
		lines := slices.DeleteFunc(strings.Split(strings.Join(codeBlocks(t, page, "sh"), ""), "\n"), func(line string) bool {
			return line == "" || slices.ContainsFunc(skippedCommands, func(start string) bool {
				return strings.HasPrefix(line, start)
			})
		})
		// The API page is one script, and has a test of its own.
		if len(lines) == 0 || filepath.Base(page) == "api.md" {
			continue
		}
		t.Run(filepath.Base(page), func(t *testing.T) {
			if strings.Contains(strings.Join(lines, "\n"), "examples/web.hcl") {
				_, err := exec.LookPath("python3")
				expect.SkipUnless(t, err == nil, "python3, for an example")
			}
			run := setUpDocsCluster(t)
			for _, line := range lines {
				run(line).Wait().Exits(0)
			}
		})
	}
}

func TestEveryExampleIsValid(t *testing.T) {
	t.Parallel()
	files, _ := filepath.Glob("../../../examples/*")
	if len(files) == 0 {
		t.Fatal("there are no examples")
	}
	for _, file := range files {
		if warnings := rig.Run(t, "validate", file).Exits(0, "is a valid").Stderr; warnings != "" {
			t.Errorf("%s: %s", file, warnings)
		}
	}
}

func TestTheExamplesOnTheAPIPageWork(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"curl", "jq", "grpcurl"} {
		requireProgram(t, name)
	}
	_, n := startHTTP(t)
	page, err := os.ReadFile("../../../docs/api.md")
	expect.NoError(t, err)
	var script string
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		script += strings.NewReplacer("http://127.0.0.1:7480", n.url, "127.0.0.1:7460", n.Address()).Replace(block[1])
	}
	shell := exec.Command(requireProgram(t, "bash"), "-euo", "pipefail", "-c", script)
	shell.Dir = rig.TempDir(t)
	shell.Env = n.Command().Env
	shell.Env = append(shell.Env, "PATH="+filepath.Dir(rig.Binary(t))+":"+os.Getenv("PATH"))
	expect.NoError(t, os.CopyFS(shell.Dir+"/examples", os.DirFS("../../../examples")))
	output := rig.Spawn(t, shell).Wait().Exits(0).Stdout

	promised := regexp.MustCompile(`(?m)^# → (.*)$`).FindAllStringSubmatch(script, -1)
	rest := strings.Split(output, "\n")
	for _, line := range promised {
		i := slices.Index(rest, line[1])
		if i < 0 {
			t.Fatalf("the examples did not print %q in its turn:\n%s", line[1], output)
		}
		rest = rest[i+1:]
	}
	if len(promised) == 0 {
		t.Error("the page has no examples")
	}
}

func TestTheDocsPointAtCodeThatIsThere(t *testing.T) {
	t.Parallel()
	pointer := regexp.MustCompile("(?:`(\\w+)` in )?`([a-z]+/[a-z_/]+\\.go)`")
	for _, page := range []string{"docs/architecture.md", "CONTRIBUTING.md"} {
		text, err := os.ReadFile("../../../" + page)
		expect.NoError(t, err)
		for _, match := range pointer.FindAllStringSubmatch(string(text), -1) {
			name, path := match[1], match[2]
			code, err := os.ReadFile("../../../" + path)
			declared := regexp.MustCompile(`(?m)^(func (\(.*?\) )?|var |const )` + name + `\b`)
			if err != nil || !declared.Match(code) {
				t.Errorf("%s points at %s, which is not there", page, match[0])
			}
		}
	}
}
