package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func varCommand() *command {
	return commandGroup("var", "Keep secrets and settings for templates, encrypted",
		varPutCommand(), varGetCommand(), varListCommand(), varHistoryCommand(), varRevertCommand(), varDeleteCommand())
}

// variableArg returns the variable that the first argument and --namespace name.
func (in *invocation) variableArg() *pb.VariableRef {
	return &pb.VariableRef{Namespace: in.String("namespace"), Path: in.arg(0)}
}

func varPutCommand() *command {
	return &command{
		name:    "put",
		args:    "PATH [KEY=VALUE...]",
		summary: "Set items of a variable, and keep its others; KEY=@FILE reads a file, and KEY=- standard input",
		example: "muster var put nomad/jobs/web password=- tls_key=@key.pem",
		flags: []cli.Flag{
			&cli.StringSliceFlag{Name: "remove", Usage: "drop the item with this `KEY`"},
			&cli.StringFlag{
				Name:  "readers",
				Usage: "open it to the `JOBS` with these names or patterns, between commas; '' closes it again",
			},
			namespaceFlag(),
			dataDirFlag(),
		},
		run: withClient(putVariable),
	}
}

func putVariable(in *invocation, c *client) error {
	// An item in the place of the path may be a secret, and paths are not encrypted.
	if strings.Contains(in.arg(0), "=") {
		return in.argsErrorf("PATH is missing before the first item")
	}
	if in.NArg() == 1 && !in.IsSet("remove") && !in.IsSet("readers") {
		return in.argsErrorf("there is nothing to put")
	}

	req := &pb.PutVariableRequest{Variable: in.variableArg(), RemoveItems: in.StringSlice("remove"), RequestId: newRequestID()}
	if in.IsSet("readers") {
		req.Readers = &pb.Readers{Jobs: splitNames(in.String("readers"))}
	}
	// The leader lets the removal of an unknown key pass, so that a call can be
	// repeated. A mistyped key is caught here.
	if len(req.RemoveItems) > 0 {
		keysOnly := in.variableArg()
		keysOnly.KeysOnly = true
		current, err := c.GetVariable(in.ctx, keysOnly)
		if err != nil {
			return err
		}
		if err := checkHasItems(current, req.RemoveItems...); err != nil {
			return err
		}
	}
	items, err := in.readItems(in.Args().Tail())
	if err != nil {
		return err
	}
	req.Items = items

	written, err := c.PutVariable(in.ctx, req)
	if err != nil {
		return err
	}
	in.printf("%s: written", written.Path)
	return nil
}

// readItems parses arguments of the form KEY=VALUE, KEY=@FILE or KEY=-. An error
// gives an item's number and not its text, which may be a secret.
func (in *invocation) readItems(args []string) (map[string]string, error) {
	items := map[string]string{}
	stdinUsed := false
	for i, arg := range args {
		key, source, ok := strings.Cut(arg, "=")
		key = strings.TrimSpace(key)
		if !ok || key == "" {
			return nil, exitf(exitUsage, "item %d has no key; give each as KEY=VALUE, with no space around the =", i+1)
		}
		if source == "-" || source == "@-" {
			if stdinUsed {
				return nil, exitf(exitUsage, "only one item can come from standard input; use %s=@FILE", key)
			}
			stdinUsed = true
		}

		value, err := in.readItemValue(source)
		if err != nil {
			return nil, fmt.Errorf("%w; for a value that begins with @, use %s=- and standard input", err, key)
		}
		if !utf8.ValidString(key + value) {
			return nil, exitf(exitUsage, "item %d is not UTF-8 text; encode it, as with base64", i+1)
		}
		items[key] = value
	}
	return items, nil
}

// readItemValue returns the content of a file for "@FILE", standard input for
// "-", and any other source as it is.
func (in *invocation) readItemValue(source string) (string, error) {
	if path, isFile := strings.CutPrefix(source, "@"); isFile {
		_, content, err := in.readFile(path)
		return string(content), err
	}
	if source != "-" {
		return source, nil
	}

	_, content, err := in.readFile("-")
	if err != nil {
		return "", err
	}
	value := string(content)
	// The newline after a single line that was typed or echoed is no part of the value.
	if strings.Count(value, "\n") == 1 {
		value = strings.TrimSuffix(value, "\n")
		value = strings.TrimSuffix(value, "\r")
	}
	return value, nil
}

// checkHasItems returns an error for the first of the wanted keys that v lacks.
func checkHasItems(v *pb.Variable, wanted ...string) error {
	keys := slices.Sorted(maps.Keys(v.Items))
	for _, key := range wanted {
		if !slices.Contains(keys, key) {
			hint := textfmt.Suggest(key, keys, "; it has "+textfmt.JoinFirst(keys, 10))
			return fmt.Errorf("the variable %s has no item %q%s", v.Path, key, hint)
		}
	}
	return nil
}

func varGetCommand() *command {
	return &command{
		name:    "get",
		args:    "PATH [KEY]",
		summary: "Print a variable's items, or the value of one",
		example: "muster var get nomad/jobs/web password",
		flags:   queryFlags(&cli.StringFlag{Name: "version", Usage: "print version `N`", DefaultText: "the current one"}),
		run:     withQuery(getVariable, (*invocation).printVariable),
	}
}

// getVariable returns the variable, with only one item if a KEY is given.
func getVariable(in *invocation, c *client) (*pb.Variable, error) {
	version, err := in.optionalUintFlag("version")
	if err != nil {
		return nil, err
	}
	ref := in.variableArg()
	ref.Version = version
	v, err := c.GetVariable(in.ctx, ref)
	if err != nil {
		return nil, err
	}
	if in.NArg() == 1 {
		return v, nil
	}

	key := in.arg(1)
	if err := checkHasItems(v, key); err != nil {
		return nil, err
	}
	v.Items = map[string]string{key: v.Items[key]}
	return v, nil
}

func (in *invocation) printVariable(v *pb.Variable) {
	if in.NArg() > 1 {
		in.printVerbatim(v.Items[in.arg(1)])
		return
	}
	t := newTable("KEY", "VALUE")
	for _, key := range slices.Sorted(maps.Keys(v.Items)) {
		t.addRow(key, v.Items[key])
	}
	t.write(in.stdout)
}

func varListCommand() *command {
	return &command{
		name:    "list",
		args:    "[PREFIX]",
		summary: "List the variables, without their items",
		example: "muster var list nomad/jobs/",
		flags:   queryFlags(),
		run:     withQuery(listVariables, (*invocation).printVariables),
	}
}

func listVariables(in *invocation, c *client) (*pb.ListVariablesResponse, error) {
	return c.ListVariables(in.ctx, &pb.ListVariablesRequest{Namespace: in.String("namespace"), Prefix: in.arg(0)})
}

func (in *invocation) printVariables(list *pb.ListVariablesResponse) {
	if len(list.Variables) == 0 {
		in.notef("There are no such variables. Make one with `muster var put nomad/jobs/JOB KEY=VALUE`.")
		return
	}
	t := newTable("PATH", "NAMESPACE", "READERS", "CHANGED", "BY")
	for _, v := range list.Variables {
		t.addRow(v.Path, v.Namespace, strings.Join(v.Readers, ","), formatTime(v.Time), v.By)
	}
	t.write(in.stdout)
}

func varHistoryCommand() *command {
	return &command{
		name:    "history",
		args:    "PATH",
		summary: "List a variable's last versions, without their values",
		example: "muster var history nomad/jobs/web",
		flags:   queryFlags(),
		run:     withQuery(getVariableHistory, (*invocation).printVariableHistory),
	}
}

func getVariableHistory(in *invocation, c *client) (*pb.VariableHistory, error) {
	return c.GetVariableHistory(in.ctx, in.variableArg())
}

func (in *invocation) printVariableHistory(history *pb.VariableHistory) {
	t := newTable("VERSION", "WRITTEN", "BY", "CHANGE")
	for _, v := range history.Versions {
		t.addRow(fmt.Sprint(v.Version), formatTime(v.Time), v.By, cmp.Or(v.Change, "has "+strings.Join(v.Keys, ", ")))
	}
	t.write(in.stdout)
}

func varRevertCommand() *command {
	return &command{
		name:    "revert",
		args:    "PATH VERSION",
		summary: "Give a variable the items and the readers of an earlier version, as a new one",
		example: "muster var revert nomad/jobs/web 0",
		flags:   []cli.Flag{namespaceFlag(), dataDirFlag()},
		run:     withClient(revertVariable),
	}
}

func revertVariable(in *invocation, c *client) error {
	number, err := strconv.ParseUint(in.arg(1), 10, 32)
	if err != nil {
		return in.argsErrorf("VERSION must be a number from `muster var history`, not %q", in.arg(1))
	}
	req := &pb.RevertVariableRequest{Variable: in.variableArg(), Version: new(uint32(number)), RequestId: newRequestID()}
	written, err := c.RevertVariable(in.ctx, req)
	if err != nil {
		return err
	}
	in.printf("%s: at version %d, with the items of version %d", written.Path, written.Version, number)
	return nil
}

func varDeleteCommand() *command {
	return &command{
		name:    "delete",
		args:    "PATH",
		summary: "Delete a variable, with all its versions",
		example: "muster var delete nomad/jobs/web",
		flags:   []cli.Flag{namespaceFlag(), dataDirFlag()},
		run:     withClient(deleteVariable),
	}
}

func deleteVariable(in *invocation, c *client) error {
	ref := in.variableArg()
	ref.RequestId = newRequestID()
	if _, err := c.DeleteVariable(in.ctx, ref); err != nil {
		return err
	}
	in.printf("%s: deleted", ref.Path)
	return nil
}
