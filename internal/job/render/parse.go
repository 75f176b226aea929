package render

import (
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"text/template"
	"text/template/parse"

	"muster/internal/base/textfmt"
)

// rootName is the name of the template that is the whole text.
const rootName = "template"

// builtins are those of text/template's functions that are left as they are.
var builtins = strings.Fields("and or not len index slice eq ne lt le gt ge call")

// unsupported says what to use in place of functions that templates from
// elsewhere have. Each key lists some of their names.
var unsupported = map[string]string{
	"secret secrets pkiCert": "Muster has no Vault; store the secret with `muster var put` and read it with nomadVar",
	"file fileExists writeToFile": "a template cannot touch files; " +
		"to render one from the task's directory, name it as the template's source",
	"plugin":                                    "a template cannot run programs; use a prestart task",
	"connect caLeaf caRoots peerings":           "Muster has no service mesh; find instances with service",
	"node nodes datacenters partitions":         `a template sees only its own node, as in env "node.unique.name"`,
	"sockaddr":                                  `use env "attr.unique.network.ip-address", or the NOMAD_IP_ variable of a port`,
	"sprig_env sprig_expandenv":                 "use env",
	"sprig_uuidv4 sprig_randAlphaNum sprig_now": "a result may change only with its inputs; use a variable, or timestamp",
}

// undefinedPattern captures the name in text/template's error for a function that it does not know.
var undefinedPattern = regexp.MustCompile(`^function "(.*)" not defined$`)

// parse returns a template whose functions are limited, and which calls the hooks as it runs.
func (r *renderer) parse(text, left, right string) (*template.Template, error) {
	if len(text) > MaxTextBytes {
		return nil, &Error{Cause: fmt.Sprintf("it is longer than the limit of %d MiB", MaxTextBytes>>20)}
	}
	functions := r.functions()
	limited := template.FuncMap{}
	for name, f := range functions {
		limited[name] = r.limited(reflect.ValueOf(f))
	}

	t, err := template.New(rootName).Delims(left, right).Funcs(limited).Parse(text)
	if err != nil {
		e := splitError(err)
		if m := undefinedPattern.FindStringSubmatch(e.Cause); m != nil {
			known := append(slices.Collect(maps.Keys(functions)), builtins...)
			e.Cause = describeUnknownFunction(m[1], known)
		}
		return nil, e
	}

	for _, defined := range t.Templates() {
		w := walker{text: text, functions: functions}
		w.walkList(defined.Root, 0)
		if w.err != nil {
			return nil, w.err
		}
		defined.Root.Nodes = slices.Concat([]parse.Node{callNode(enterHook)}, defined.Root.Nodes, []parse.Node{callNode(leaveHook)})
	}
	return t, nil
}

func describeUnknownFunction(name string, known []string) string {
	for names, advice := range unsupported {
		if slices.Contains(strings.Fields(names), name) {
			return fmt.Sprintf("there is no function %q: %s", name, advice)
		}
	}
	if slices.Contains(known, sprigPrefix+name) {
		return fmt.Sprintf("there is no function %q; did you mean %q?", name, sprigPrefix+name)
	}
	return fmt.Sprintf("there is no function %q%s", name, textfmt.Suggest(name, known, "; docs/discovery.md lists them"))
}

// callNode returns the action {{function}}.
func callNode(function string) parse.Node {
	tree := parse.New(rootName)
	tree.Mode = parse.SkipFuncCheck
	_, _ = tree.Parse("{{"+function+"}}", "", "", map[string]*parse.Tree{}) // The name of a hook always parses.
	return tree.Root.Nodes[0]
}

// walker goes through a parsed template. It checks the depth of the actions and
// the number of arguments of each call, and has each loop call stepHook.
type walker struct {
	text      string
	functions template.FuncMap
	err       *Error // the first mistake found
}

func (w *walker) fail(at parse.Node, format string, args ...any) {
	if w.err == nil {
		line := 1 + strings.Count(w.text[:at.Position()], "\n")
		w.err = &Error{Line: line, Cause: fmt.Sprintf(format, args...)}
	}
}

func (w *walker) walkList(list *parse.ListNode, depth int) {
	if list == nil {
		return
	}
	for _, node := range list.Nodes {
		w.walkNode(node, depth)
	}
}

func (w *walker) walkNode(node parse.Node, depth int) {
	if depth > maxDepth {
		w.fail(node, "it is nested more than %d deep, which is the limit", maxDepth)
		return
	}
	switch n := node.(type) {
	case *parse.ActionNode:
		w.walkPipe(n.Pipe, depth)
	case *parse.TemplateNode:
		w.walkPipe(n.Pipe, depth)
	case *parse.PipeNode:
		w.walkPipe(n, depth+1)
	case *parse.ChainNode:
		w.walkNode(n.Node, depth)
	case *parse.IfNode:
		w.walkBranch(&n.BranchNode, depth)
	case *parse.WithNode:
		w.walkBranch(&n.BranchNode, depth)
	case *parse.RangeNode:
		w.walkBranch(&n.BranchNode, depth)
		n.List.Nodes = slices.Insert(n.List.Nodes, 0, callNode(stepHook))
	}
}

func (w *walker) walkBranch(branch *parse.BranchNode, depth int) {
	w.walkPipe(branch.Pipe, depth)
	w.walkList(branch.List, depth+1)
	w.walkList(branch.ElseList, depth+1)
}

func (w *walker) walkPipe(pipe *parse.PipeNode, depth int) {
	if pipe == nil {
		return
	}
	for i, command := range pipe.Cmds {
		w.checkCall(command, i > 0)
		for _, arg := range command.Args {
			w.walkNode(arg, depth)
		}
	}
}

// checkCall checks the number of arguments, if a command calls one of this
// package's functions. piped says that it also gets the result of the command before it.
func (w *walker) checkCall(command *parse.CommandNode, piped bool) {
	name, ok := command.Args[0].(*parse.IdentifierNode)
	if !ok || w.functions[name.Ident] == nil {
		return
	}
	given := len(command.Args) - 1
	if piped {
		given++
	}
	if err := checkArgumentCount(reflect.TypeOf(w.functions[name.Ident]), given); err != nil {
		w.fail(name, "%s: %s", name.Ident, err)
	}
}
