package hcl

import (
	"slices"
	"testing"

	"muster/pb"
)

func TestCommandRunsInItsImageOrAsTheNodeCan(t *testing.T) {
	task := func(c Command) *pb.Task {
		c.Name = "j"
		c.Type = "service"
		c.Count = 1
		return mustRead(t, c.Text(), Inputs{}).Spec.Groups[0].Tasks[0]
	}
	container := func(c Command) *pb.Docker {
		config, _ := task(c).DriverConfig().(*pb.Docker)
		return config
	}

	if d := container(Command{Image: "redis:7"}); d.GetImage() != "redis:7" || d.Command != "" {
		t.Errorf("got %v", d)
	}
	d := container(Command{Image: "alpine", Argv: []string{"echo", "a"}})
	if d.GetCommand() != "echo" || !slices.Equal(d.Args, []string{"a"}) {
		t.Errorf("got %v", d)
	}
	for want, offered := range map[string][]string{"raw_exec": {"exec", "raw_exec"}, "exec": {"exec"}} {
		if got := task(Command{Argv: []string{"date"}}).ForNode(&pb.NodeInfo{Drivers: offered}).DriverName(); got != want {
			t.Errorf("a node with %v runs it with %s", offered, got)
		}
	}
}

func TestCommandLineStaysText(t *testing.T) {
	for _, word := range specialTexts {
		argv := []string{"echo" + word, word, "a" + word + "b"}
		file := mustRead(t, Command{Name: `a "${job}"`, Type: "service", Count: 1, Argv: argv}.Text(), Inputs{})
		config := file.Spec.Groups[0].Tasks[0].GetRawExec()
		got := append([]string{config.Command}, config.Args...)
		if !slices.Equal(got, argv) || file.Spec.Name != `a "${job}"` || len(file.Warnings) > 0 {
			t.Errorf("%q became %q in job %q, with warnings %v", argv, got, file.Spec.Name, file.Warnings)
		}
	}
}
