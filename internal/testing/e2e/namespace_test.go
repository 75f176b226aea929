package e2e

import (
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
	shop("run", rig.File(t, "cart.hcl", job{name: "cart", script: sleep}.String())).Exits(0)
	c.Run("status", "cart").Exits(0, "shop")
	elsewhere := job{name: "x", script: sleep, job: `namespace = "default"`}
	shop("run", rig.File(t, "x.hcl", elsewhere.String())).Exits(1, "reaches only the namespace shop")

	for _, args := range [][]string{{"status"}, {"events"}, {"var", "list"}, {"status", "payrol"}} {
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
	} {
		shop(args...).Exits(1)
	}
}
