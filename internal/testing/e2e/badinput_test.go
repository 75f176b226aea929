package e2e

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestABadJobFileIsNamedAndNothingIsStored(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	for content, want := range map[string]string{
		"":                               "job.hcl: the file is empty",
		"job \"web\" {\n":                "job.hcl:1: Unclosed configuration block",
		"\x7fELF\x00\x01":                "job.hcl: this is a binary file",
		strings.Repeat("# big\n", 1<<18): "larger than the limit of 1 MiB",
		job{name: "web", script: sleep, task: "kill_timout = 1"}.String(): `did you mean "kill_timeout"?`,
	} {
		c.Submit(content).Exits(2, want)
	}
	c.Run("run", "missing.hcl").Exits(2, "cannot read missing.hcl")
	c.Run("status").Exits(0, "There are no jobs")
}

// Each of these expressions spends its time inside one call into HCL's libraries, where no count of steps can stop it.
func TestAJobThatCostsTooMuchToEvaluateIsRefused(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	web := job{name: "web", script: sleep}.String()
	leader := c.Nodes[0].Control()
	for _, costly := range []string{
		`locals { a = format("%d", "1e600000000") }`,
		`locals { a = yamldecode("{1e600000000: a}") }`,
	} {
		const want = "job.hcl:1: evaluating the job takes more than the limit of 3 s or 512 MiB"
		text := costly + "\n" + web
		c.Submit(text).Exits(2, want)
		_, err := leader.SubmitJob(t.Context(), &pb.SubmitJobRequest{Source: &pb.Source{Filename: "job.hcl", Text: text}})
		if status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: the leader answers %v", costly, err)
		}
	}
	c.Run("status").Exits(0, "There are no jobs")
	c.Submit(`locals { a = format("%s-%d", "1e600000000", 1) }` + "\n" + web).Exits(0)
}

func TestANodeThatCannotJoinSaysWhy(t *testing.T) {
	t.Parallel()
	c, other := rig.Start(t, 1), rig.Start(t, 1)
	good, foreign := c.Token(), other.Token()
	join := func(name, token string) rig.Result { return rig.NewNode(t, name, "--join", token).Launch().Wait() }

	join("b", "hunter2").Exits(1, "not a Muster token", "muster token create")
	join("b", good[:len(good)-9]).Exits(1, "damaged or cut short")
	join("b", "").Exits(2, "--join is empty")
	join("b", c.Token("--ttl", "1ms")).Exits(1, "the token expired at", "muster token create")
	join("a", good).Exits(1, `already has a node called "a"`, "--name")

	// Another cluster starts at the token's address.
	other.Nodes[0].Crash()
	join("b", foreign).Exits(1, "connection refused", "check that the cluster is up")
	successor := rig.NewNode(t, "x")
	successor.Host = other.Nodes[0].Host
	successor.Start()
	join("b", foreign).Exits(1, "belongs to another cluster")
}

func TestANodeThatCannotStartSaysWhy(t *testing.T) {
	t.Parallel()
	first := rig.Start(t, 1).Nodes[0]
	first.Run("agent", "--listen", first.Host+":7470").Exits(1, "is in use by another agent", "--data-dir")

	for _, port := range []string{"7460", "7461"} {
		node := rig.NewNode(t, "b")
		busy, err := net.Listen("tcp", node.Host+":"+port)
		expect.NoError(t, err)
		node.Launch().Wait().Exits(1, "port "+port+" is already in use", "--listen")
		busy.Close()
	}

	first.Stop()
	first.Run("status").Exits(1, "no agent is running in "+first.Dir, "muster agent")
	first.Run("agent", "--name", "other", "--listen", first.Address()).Exits(1, `belongs to node "a"`)

	database := filepath.Join(first.Dir, "etcd", "member", "snap", "db")
	expect.NoError(t, os.WriteFile(database, []byte(strings.Repeat("rubbish ", 8192)), 0o600))
	first.Launch().Wait().Exits(1, "is damaged")
	expect.NoError(t, os.WriteFile(filepath.Join(first.Dir, "node.json"), []byte(`{"format": 99}`), 0o600))
	first.Launch().Wait().Exits(1, "has format 99", "install a newer muster")
}

func TestBadUsageIsExplained(t *testing.T) {
	t.Parallel()
	for line, want := range map[string]string{
		"stauts":                    `did you mean "status"?`,
		"status web --jsno":         `did you mean "--json"?`,
		"stop":                      "the form is: muster stop JOB",
		"stop web db":               `"db" is one argument too many`,
		"node":                      "needs one of: list, status",
		"run -- date":               "add --name NAME",
		"run web.hcl --count 2":     "--count is for a command",
		"agent --memory lots":       "--memory must be a whole number",
		"agent --node-timeout 5":    "--node-timeout must be a duration",
		"agent --label rack":        "--label must be KEY=VALUE",
		"dev --nodes 0":             "--nodes must be from 1",
		"run --type bach -- date":   `did you mean "batch"?`,
		"run --retries 101 -- date": "--retries can be at most 100",
		"run x.hcl --timeout 5":     `--timeout must be a duration such as 30s, 10m or 168h, not "5"`,
		"run x.hcl --timeout -1s":   "--timeout must be 0s or longer",
		"status --json=maybe":       "--json must be true or false",
		"agent --join --found":      "--join needs a value",
		"agent --dns 127.0.0.1:dns": "--dns must be HOST:PORT",
		"agent --listen :65535":     "a port from 1 to 65534",
		"agent --listen http://a:1": "--listen must be HOST:PORT",
		"agent --advertise a:7460":  "without a port",
		"agent --advertise 0.0.0.0": "at which others reach this host",
		"drain a":                   "did you mean `muster node drain`?",
		"job run x.hcl":             "did you mean `muster run`?",
		"ps":                        "see `muster --help`",
		"node rm a":                 "it has list, status",
		"revert web":                "VERSION is missing",
		"exec web ls":               "the command goes after --",
		"exec web ls -l":            "has no flag -l; if it is for the command, put -- before that",
		"run --cron 0 2 -- date":    "a schedule that needs quotes",
	} {
		rig.Run(t, strings.Fields(line)...).Exits(2, want)
	}
	rig.Run(t, "cluster", "backup", "").Exits(2, "FILE is empty")
	rig.Run(t, "status", "--data-dir", "typo").Exits(1, "no such directory")
}

func TestAMistakenNameIsExplained(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	c.Run("run", "--name", "once", "--type", "batch", "--", "true").Exits(0)
	c.Run("var", "put", "db", "password=x", "user=y").Exits(0)
	c.Token("--name", "deploy")
	alloc := c.AwaitRunning("web", 1)[0].Id[:8]
	run := c.Job("once").Runs[0].Id[:8]
	for line, want := range map[string]string{
		"status " + alloc:             "is an alloc, not a job; its job is web",
		"stop " + run:                 "is a run, not a job; `muster runs once`",
		"cancel " + alloc:             "is an alloc, not a run",
		"alloc status " + run:         "is a run, not an alloc",
		"alloc stop web":              "web is a job, not an alloc",
		"status a":                    "`muster node status a`",
		"stop jobs/web.hcl":           `did you mean "web"?`,
		"logs web[0]":                 `did you mean "web"?`,
		"logs web --task server":      "it has main",
		"token revoke depoly":         `did you mean "deploy"?`,
		"var put db --remove pasword": `did you mean "password"?`,
	} {
		c.Run(strings.Fields(line)...).Exits(1, want)
	}
	for line, want := range map[string]string{
		"var put password=x user=y": "PATH is missing",
		"var put db":                "there is nothing to put",
		"node status caf\xe9":       "is not UTF-8 text",
		"var put caf\xe9 a=b":       "is not UTF-8 text",
		"logs caf\xe9":              "is not UTF-8 text",
		"exec web -- echo caf\xe9":  "is not UTF-8 text",
		"var put db a=- b=-":        "only one item can come from standard input",
		"var put db password=@bc":   "for a value that begins with @",
	} {
		c.Run(strings.Fields(line)...).Exits(2, want)
	}
	c.Run("logs", "once").Exits(0, "There is no output from once")
	c.Run("stop", "web").Exits(0)
	c.Run("stop", "web", "--detach").Exits(0, "already stopped")
	runWithToken(t, tokenFor(c, "viewer"), "", "status", "--data-dir", "other").Exits(0, "--data-dir is not used")
}
