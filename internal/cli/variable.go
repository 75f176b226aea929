package cli

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/pb"
)

func varCommand() *command {
	return group("var", "Keep secrets and settings for templates, encrypted", &command{
		name: "put", words: "PATH [KEY=VALUE...]", summary: "Set items of a variable, and keep its others; KEY=@FILE reads a file, and KEY=- standard input",
		example: "muster var put nomad/jobs/web password=- tls_key=@key.pem",
		flags: []cli.Flag{
			&cli.StringSliceFlag{Name: "remove", Usage: "drop the item with this `KEY`"},
			&cli.StringFlag{Name: "readers", Usage: "open it to the `JOBS` with these names or patterns, between commas; '' closes it again"},
			namespaceFlag(), dataDirFlag(),
		},
		run: connected(putVariable),
	}, &command{
		name: "get", words: "PATH [KEY]", summary: "Print a variable's items, or the value of one", example: "muster var get nomad/jobs/web password", flags: readFlags(),
		run: connected(getVariable),
	}, &command{
		name: "list", words: "[PREFIX]", summary: "List the variables, without their items", example: "muster var list nomad/jobs/", flags: readFlags(),
		run: showing(func(in *invocation, c *client) (*pb.ListVariablesResponse, error) {
			return c.ListVariables(in.ctx, &pb.ListVariablesRequest{Namespace: in.String("namespace"), Prefix: in.variableRef().Path})
		}, (*invocation).printVariables),
	}, &command{
		name: "delete", words: "PATH", summary: "Delete a variable", example: "muster var delete nomad/jobs/web", flags: []cli.Flag{namespaceFlag(), dataDirFlag()},
		run: connected(func(in *invocation, c *client) error {
			ref := in.variableRef()
			ref.RequestId = requestID()
			_, err := c.DeleteVariable(in.ctx, ref)
			if err == nil {
				in.print("%s: deleted", in.arg(0))
			}
			return err
		}),
	})
}

func (in *invocation) variableRef() *pb.VariableRef {
	return &pb.VariableRef{Namespace: in.String("namespace"), Path: in.arg(0)}
}

func putVariable(in *invocation, c *client) (err error) {
	req := &pb.PutVariableRequest{Variable: in.variableRef(), RemoveItems: in.StringSlice("remove"), RequestId: requestID()}
	switch {
	case strings.Contains(in.arg(0), "="): // a path is not encrypted, and this may be the secret
		return in.misuse("PATH is missing before the first item")
	case in.NArg() == 1 && !in.IsSet("remove") && !in.IsSet("readers"):
		return in.misuse("there is nothing to put")
	}
	if in.IsSet("readers") {
		req.Readers = &pb.Readers{Jobs: strings.FieldsFunc(in.String("readers"), func(r rune) bool { return r == ',' || r == ' ' })}
	}
	// The cluster lets an unknown key pass, so that a call can be repeated.
	if len(req.RemoveItems) > 0 {
		v, err := c.GetVariable(in.ctx, req.Variable)
		if err == nil {
			err = checkItems(v, req.RemoveItems...)
		}
		if err != nil {
			return err
		}
	}
	if req.Items, err = in.readItems(); err != nil {
		return err
	}
	v, err := c.PutVariable(in.ctx, req)
	if err == nil {
		in.print("%s: written", v.Path)
	}
	return err
}

func (in *invocation) readItems() (map[string]string, error) {
	items, inputUsed := map[string]string{}, false
	for i, item := range in.Args().Tail() {
		key, value, ok := strings.Cut(item, "=")
		if key = strings.TrimSpace(key); !ok || key == "" { // which is not repeated, as it may be the secret
			return nil, exitf(exitUsage, "item %d has no key; give each as KEY=VALUE, with no space around the =", i+1)
		}
		if file, fromFile := strings.CutPrefix(value, "@"); fromFile || value == "-" {
			if file == "-" && inputUsed {
				return nil, exitf(exitUsage, "only one item can come from standard input; use %s=@FILE", key)
			}
			inputUsed = inputUsed || file == "-"
			_, content, err := in.readFile(file)
			if err != nil {
				return nil, fmt.Errorf("%w; for a value that begins with @, use %s=- and standard input", err, key)
			}
			// A line that was typed or echoed is not meant with its end.
			if value = string(content); !fromFile && strings.Count(value, "\n") == 1 {
				value = strings.TrimSuffix(strings.TrimSuffix(value, "\n"), "\r")
			}
		}
		if !utf8.ValidString(key + value) {
			return nil, exitf(exitUsage, "item %d is not UTF-8 text; encode it, as with base64", i+1)
		}
		items[key] = value
	}
	return items, nil
}

func getVariable(in *invocation, c *client) error {
	v, err := c.GetVariable(in.ctx, in.variableRef())
	if err != nil {
		return err
	}
	if in.NArg() == 1 {
		return in.show(v, func() {
			t := newTable("KEY", "VALUE")
			for _, key := range slices.Sorted(maps.Keys(v.Items)) {
				t.add(key, v.Items[key])
			}
			t.write(in.out)
		})
	}
	if err := checkItems(v, in.arg(1)); err != nil {
		return err
	}
	value := v.Items[in.arg(1)]
	v.Items = map[string]string{in.arg(1): value}
	return in.show(v, func() { in.printExactly(value) })
}

func checkItems(v *pb.Variable, wanted ...string) error {
	keys := slices.Sorted(maps.Keys(v.Items))
	for _, key := range wanted {
		if !slices.Contains(keys, key) {
			return fmt.Errorf("the variable %s has no item %q%s", v.Path, key, textfmt.Suggest(key, keys, "; it has "+textfmt.Some(keys, 10)))
		}
	}
	return nil
}

func (in *invocation) printVariables(list *pb.ListVariablesResponse) {
	if len(list.Variables) == 0 {
		in.say("There are no such variables. Make one with `muster var put nomad/jobs/JOB KEY=VALUE`.")
		return
	}
	t := newTable("PATH", "NAMESPACE", "READERS", "CHANGED", "BY")
	for _, v := range list.Variables {
		t.add(v.Path, v.Namespace, strings.Join(v.Readers, ","), clock(v.Time), v.By)
	}
	t.write(in.out)
}
