package e2e

import (
	"slices"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestNamespacesKeepJobsOfOneNameApart(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	web := job{name: "web", script: "echo in $NOMAD_NAMESPACE; " + sleep}.String()
	c.Submit(web, "--namespace", "prod").Exits(0)
	prod := rig.Pids(c.AwaitRunning("web", 1))

	c.Submit(web).Exits(0, "version 0 submitted")
	c.Run("stop", "web").Exits(2, "in the namespaces default, prod; pick one with --namespace")
	c.Run("status", "web", "--namespace", "test").Exits(1, "but there is in default, prod")
	c.Run("status", "--namespace", "test").Exits(0, "no jobs in the namespace test")
	c.Run("events").Exits(0, "  prod/web: version 0 submitted", "  web: version 0 submitted")
	expect.Eventually(t, "the output", func() bool {
		return c.Run("logs", "web", "--raw", "--namespace", "prod").Stdout == "in prod\n"
	})

	c.Run("stop", "web", "--purge", "--namespace", "default").Exits(0)
	samePids(t, prod, rig.Pids(c.AwaitRunning("web", 1)))
}

func TestATokenKeepsToItsNamespace(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(job{name: "payroll", script: sleep}.String()).Exits(0)
	c.Run("var", "put", "payroll/key", "a=b").Exits(0)
	token := tokenFor(c, "operator", "--namespace", "shop")
	alloc := c.AwaitRunning("payroll", 1)[0].Id

	shop := func(args ...string) rig.Result { return runWithToken(t, token, "", args...) }
	cart := rig.File(t, "cart.hcl", job{name: "cart", script: sleep}.String())
	shop("run", cart).Exits(1, "the raw_exec driver", "`muster namespace set shop allow=raw_exec`")
	shop("namespace", "set", "shop", "allow=raw_exec").Exits(1, "role admin")
	c.Run("namespace", "set", "shop", "allow=raw_exec").Exits(0)
	shop("run", cart).Exits(0)
	c.Run("status", "cart").Exits(0, "shop")
	elsewhere := job{name: "x", script: sleep, job: `namespace = "default"`}
	shop("run", rig.File(t, "x.hcl", elsewhere.String())).Exits(1, "reaches only the namespace shop")

	for _, args := range [][]string{{"status"}, {"events"}, {"var", "list"}, {"status", "payrol"}, {"namespace", "list"}} {
		if r := shop(args...); strings.Contains(r.Stdout+r.Stderr, "payroll") {
			t.Errorf("%s shows another namespace:\n%s%s", args, r.Stdout, r.Stderr)
		}
	}
	for _, args := range [][]string{
		{"stop", "payroll"},
		{"status", "payroll", "--namespace", "default"},
		{"logs", alloc},
		{"alloc", "stop", alloc},
		{"alloc", "status", alloc[:6]},
		{"var", "get", "payroll/key"}, {"var", "delete", "payroll/key", "--namespace", "default"}, {"node", "list"},
		{"namespace", "status", "default"},
	} {
		shop(args...).Exits(1)
	}
}

func TestWorkPastAQuotaWaits(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("namespace", "set", "shop", "memory=lots").Exits(2, "memory is in MiB, and must be a whole number")
	c.Run("namespace", "set", "shop", "memroy=1").Exits(2, `did you mean "memory"?`)
	c.Run("namespace", "set", "shop", "allow=raw-exec").Exits(2, `did you mean "raw_exec"?`)
	c.Run("namespace", "set", "shop", "Memory=250", "allocs=9").Exits(0, "0 of 250 MiB")

	web := job{name: "web", script: sleep, count: 3, job: `namespace = "shop"`, task: "resources { memory = 100 }"}
	c.Submit(web.String(), "--detach").Exits(0)
	c.AwaitRunning("web", 2)
	c.Run("why", "web").Exits(0, "waits for quota", "reserved 200 of its quota of 250 MiB", "needs 100 more", "muster namespace set shop")
	c.Run("namespace", "list").Exits(0, "2 of 9", "200 of 250 MiB")

	c.Run("namespace", "set", "shop", "memory=").Exits(0)
	c.AwaitRunning("web", 3)
	c.Run("namespace", "status", "shop").Exits(0, "3 of 9", "300 MiB, with no quota")
	c.Run("namespace", "delete", "shop").Exits(1, "still has jobs")
	c.Run("stop", "web", "--purge").Exits(0)
	c.Run("namespace", "delete", "shop").Exits(0)
	c.Run("namespace", "status", "shop").Exits(1, "there is no namespace")
}

func TestASecondTeamNeitherEvictsTheFirstNorAnswersForIt(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	server := addDNSNode(t, c)
	c.Run("node", "cordon", "b").Exits(0)
	c.Run("namespace", "set", "shop", "allow=raw_exec").Exits(0)
	token := tokenFor(c, "operator", "--namespace", "shop")
	shop := func(j job, flags ...string) rig.Result {
		return runWithToken(t, token, "", append([]string{"run", rig.File(t, "job.hcl", j.String())}, flags...)...)
	}
	service := func(port string) string { return "service {\nname = \"db\"\nport = \"" + port + "\"\n}" }
	const most = "resources { memory = 90000 }"

	c.Submit(job{name: "payroll", script: sleep, job: "priority = 10", group: service("1111"), task: most}.String()).Exits(0)
	payroll := rig.Pids(c.AwaitRunning("payroll", 1))
	shop(job{name: "greedy", script: sleep, task: most}).Exits(3, "needs 90000 MiB")
	runWithToken(t, token, "", "stop", "greedy").Exits(0)
	samePids(t, payroll, rig.Pids(c.AwaitRunning("payroll", 1)))

	seen := rig.TempDir(t) + "/seen"
	lookUp := job{
		script: "cat $NOMAD_TASK_DIR/db >>" + seen + "; " + sleep,
		task:   templateBlock("local/db", `{{ range service "db" }}{{ .Port }} {{ end }}`+"\n", ""),
	}
	shop(job{name: "squatter", script: sleep, group: service("2222")}).Exits(0)
	awaitPorts(t, server, "db.service.shop.ns.muster", 1)
	if ports := srvPorts(t, server, "db.service.muster"); !slices.Equal(ports, []uint32{1111}) {
		t.Errorf("the name leads to the ports %d", ports)
	}
	lookUp.name = "first"
	c.Submit(lookUp.String()).Exits(0)
	awaitLines(t, seen, "1111 ")
	lookUp.name = "second"
	shop(lookUp).Exits(0)
	awaitLines(t, seen, "1111 ", "2222 ")

	t.Log("an admin's job evicts across namespaces, and the team is not told whose it was")
	c.Submit(job{name: "urgent", script: sleep, job: "namespace = \"shop\"\npriority = 90", task: most}.String()).Exits(0)
	if events := runWithToken(t, token, "", "events").Exits(0, "another namespace").Stdout; strings.Contains(events, "payroll") {
		t.Errorf("the events name another team's job:\n%s", events)
	}
	awaitPorts(t, server, "db.service.muster", 0)
}
