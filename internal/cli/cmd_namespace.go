package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func namespaceCommand() *command {
	return commandGroup("namespace", "Give teams quotas, and say what their tokens may use",
		namespaceListCommand(), namespaceSetCommand(), namespaceStatusCommand(), namespaceDeleteCommand())
}

func namespaceListCommand() *command {
	return &command{
		name:    "list",
		summary: "List the namespaces, with what each has reserved",
		example: "muster namespace list",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withQuery(listNamespaces, (*invocation).printNamespaces),
	}
}

func listNamespaces(in *invocation, c *client) (*pb.ListNamespacesResponse, error) {
	return c.ListNamespaces(in.ctx, &pb.ListNamespacesRequest{})
}

func (in *invocation) printNamespaces(list *pb.ListNamespacesResponse) {
	if len(list.Namespaces) == 0 {
		in.notef("There are no namespaces yet. One comes with its first job, variable, token or setting.")
		return
	}
	t := newTable("NAMESPACE", "JOBS", "ALLOCS", "CPU RESERVED", "MEMORY RESERVED", "ALLOWED")
	for _, n := range list.Namespaces {
		t.addRow(
			n.Name,
			formatUint(n.Jobs),
			formatQuota(float64(n.Allocs), n.Settings.Allocs, ""),
			formatQuota(n.CpuReserved, n.Settings.Cpu, "MHz"),
			formatQuota(n.MemoryReserved, n.Settings.Memory, "MiB"),
			strings.Join(n.Settings.Allow, ","),
		)
	}
	t.write(in.stdout)
}

// formatQuota takes a limit that may be nil, and a unit that may be empty.
func formatQuota(reserved float64, limit *uint32, unit string) string {
	text := fmt.Sprintf("%.0f", reserved)
	if limit != nil {
		text += " of " + formatUint(*limit)
	}
	return strings.TrimSpace(text + " " + unit)
}

func namespaceStatusCommand() *command {
	return &command{
		name:    "status",
		args:    "NAMESPACE",
		summary: "Show a namespace's quotas, and what its tokens may use",
		example: "muster namespace status shop",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withQuery(getNamespace, (*invocation).printNamespace),
	}
}

func getNamespace(in *invocation, c *client) (*pb.Namespace, error) {
	return c.GetNamespace(in.ctx, &pb.NamespaceRef{Name: in.arg(0)})
}

func (in *invocation) printNamespace(n *pb.Namespace) {
	quota := func(reserved float64, limit *uint32, unit string) string {
		return formatQuota(reserved, limit, unit) + textIf(limit == nil, ", with no quota")
	}
	t := newTable()
	t.addField("Namespace", n.Name)
	t.addField("Holds", textfmt.Count(n.Jobs, "job")+", "+textfmt.Count(n.Variables, "variable")+", "+textfmt.Count(n.Tokens, "token"))
	t.addField("Allocs", quota(float64(n.Allocs), n.Settings.Allocs, ""))
	t.addField("CPU", quota(n.CpuReserved, n.Settings.Cpu, "MHz"))
	t.addField("Memory", quota(n.MemoryReserved, n.Settings.Memory, "MiB"))
	t.addField("Max priority", formatUint(n.Settings.MaxPriority))
	t.addField("Allowed", cmp.Or(strings.Join(n.Settings.Allow, ", "), "nothing that reaches the host"))
	t.addField("Volumes", cmp.Or(strings.Join(n.Settings.Volumes, ", "), "none"))
	t.write(in.stdout)
}

var namespaceSettingNames = []string{"cpu", "memory", "allocs", "max_priority", "allow", "volumes"}

func namespaceSetCommand() *command {
	return &command{
		name:    "set",
		args:    "NAMESPACE KEY=VALUE...",
		summary: "Set " + textfmt.JoinOr(namespaceSettingNames) + "; KEY= puts one back to its default",
		example: "muster namespace set shop cpu=8000 memory=16384 allocs=50\nmuster namespace set shop allow=host-network volumes=shop-db",
		flags:   []cli.Flag{jsonFlag(), dataDirFlag()},
		run:     withQuery(setNamespace, (*invocation).printNamespace),
	}
}

func setNamespace(in *invocation, c *client) (*pb.Namespace, error) {
	if strings.Contains(in.arg(0), "=") {
		return nil, in.argsErrorf("NAMESPACE is missing before the first setting")
	}
	req := &pb.UpdateNamespaceRequest{Name: in.arg(0), Settings: &pb.NamespaceRecord{}}
	var keys []string
	for _, arg := range in.Args().Tail() {
		key, value, hasValue := cutSetting(arg)
		if err := checkOneOf("the setting", key, namespaceSettingNames); err != nil {
			return nil, err
		}
		switch {
		case slices.Contains(keys, key):
			return nil, exitf(exitUsage, "%s is given twice", key)
		case !hasValue:
			return nil, exitf(exitUsage, "give %s=VALUE, or %[1]s= for its default", key)
		case value == "":
			req.Clear = append(req.Clear, key)
		default:
			if err := parseNamespaceSetting(req.Settings, key, value); err != nil {
				return nil, exitf(exitUsage, "%s %v", key, err)
			}
		}
		keys = append(keys, key)
	}
	return c.UpdateNamespace(in.ctx, req)
}

// parseNamespaceSetting sets one field. Its error completes a sentence that begins with the key.
func parseNamespaceSetting(settings *pb.NamespaceRecord, key, value string) (err error) {
	switch key {
	case "allow":
		settings.Allow = splitNames(strings.ToLower(value))
	case "volumes":
		settings.Volumes = splitNames(value)
	case "max_priority":
		settings.MaxPriority, err = parseUint(value, 1)
	case "cpu":
		settings.Cpu, err = parseLimit(value, "MHz")
	case "memory":
		settings.Memory, err = parseLimit(value, "MiB")
	case "allocs":
		settings.Allocs, err = parseLimit(value, "allocs")
	}
	return err
}

func parseLimit(text, unit string) (*uint32, error) {
	n, err := parseUint(text, 0)
	if err != nil {
		return nil, fmt.Errorf("is in %s, and %w", unit, err)
	}
	return &n, nil
}

func namespaceDeleteCommand() *command {
	return &command{
		name:    "delete",
		args:    "NAMESPACE",
		summary: "Delete the settings of a namespace that has no jobs, variables or tokens",
		example: "muster namespace delete shop",
		flags:   []cli.Flag{dataDirFlag()},
		run:     withClient(deleteNamespace),
	}
}

func deleteNamespace(in *invocation, c *client) error {
	if _, err := c.DeleteNamespace(in.ctx, &pb.NamespaceRef{Name: in.arg(0)}); err != nil {
		return err
	}
	in.printf("%s: deleted", in.arg(0))
	return nil
}
