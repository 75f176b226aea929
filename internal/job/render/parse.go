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

const rootName = "template"

// builtins are those of text/template's functions that are left as they are.
var builtins = strings.Fields("and or not len index slice eq ne lt le gt ge call")

// missing says what to use in place of functions that templates from elsewhere have.
var missing = map[string]string{
	"secret secrets pkiCert":                    "Muster has no Vault; store the secret with `muster var put` and read it with nomadVar",
	"file fileExists writeToFile":               "a template cannot touch files; to render one from the task's directory, name it as the template's source",
	"plugin":                                    "a template cannot run programs; use a prestart task",
	"connect caLeaf caRoots peerings":           "Muster has no service mesh; find instances with service",
	"node nodes datacenters partitions":         `a template sees only its own node, as in env "node.unique.name"`,
	"sockaddr":                                  `use env "attr.unique.network.ip-address", or the NOMAD_IP_ variable of a port`,
	"sprig_env sprig_expandenv":                 "use env",
	"sprig_uuidv4 sprig_randAlphaNum sprig_now": "a result may change only with its inputs; use a variable, or timestamp",
}

var undefined = regexp.MustCompile(`^function "(.*)" not defined$`)

// parse returns a template that calls the functions of meters as it goes.
func (r *rendering) parse(text, left, right string) (*template.Template, error) {
	if len(text) > MaxSource {
		return nil, &Error{Cause: fmt.Sprintf("it is longer than the limit of %d MiB", MaxSource>>20)}
	}
	plain, metered := r.functions(), template.FuncMap{}
	for name, f := range plain {
		metered[name] = r.metered(reflect.ValueOf(f))
	}
	t, err := template.New(rootName).Delims(left, right).Funcs(metered).Parse(text)
	if err != nil {
		e := located(err)
		if m := undefined.FindStringSubmatch(e.Cause); m != nil {
			e.Cause = unknownFunction(m[1], append(slices.Collect(maps.Keys(plain)), builtins...))
		}
		return nil, e
	}
	for _, defined := range t.Templates() {
		w := walker{text: text, functions: plain}
		if w.list(defined.Root, 0); w.err != nil {
			return nil, w.err
		}
		defined.Root.Nodes = slices.Concat([]parse.Node{call(enterName)}, defined.Root.Nodes, []parse.Node{call(leaveName)})
	}
	return t, nil
}

func unknownFunction(name string, known []string) string {
	for names, instead := range missing {
		if slices.Contains(strings.Fields(names), name) {
			return fmt.Sprintf("there is no function %q: %s", name, instead)
		}
	}
	if slices.Contains(known, "sprig_"+name) {
		return fmt.Sprintf("there is no function %q; did you mean %q?", name, "sprig_"+name)
	}
	return fmt.Sprintf("there is no function %q%s", name, textfmt.Suggest(name, known, "; docs/discovery.md lists them"))
}

// call returns the action {{function}}.
func call(function string) parse.Node {
	tree := parse.New(rootName)
	tree.Mode = parse.SkipFuncCheck
	_, _ = tree.Parse("{{"+function+"}}", "", "", map[string]*parse.Tree{}) // a constant that parses
	return tree.Root.Nodes[0]
}

// walker checks a parsed template, and has each of its loops call a meter.
type walker struct {
	text      string
	functions template.FuncMap
	err       *Error
}

func (w *walker) fail(at parse.Node, format string, args ...any) {
	if w.err == nil {
		w.err = &Error{1 + strings.Count(w.text[:at.Position()], "\n"), fmt.Sprintf(format, args...)}
	}
}

func (w *walker) list(list *parse.ListNode, depth int) {
	if list != nil {
		for _, n := range list.Nodes {
			w.node(n, depth)
		}
	}
}

func (w *walker) branch(b *parse.BranchNode, depth int) {
	w.pipe(b.Pipe, depth)
	w.list(b.List, depth+1)
	w.list(b.ElseList, depth+1)
}

func (w *walker) node(node parse.Node, depth int) {
	if depth > maxDepth {
		w.fail(node, "it is nested more than %d deep, which is the limit", maxDepth)
		return
	}
	switch n := node.(type) {
	case *parse.ActionNode:
		w.pipe(n.Pipe, depth)
	case *parse.TemplateNode:
		w.pipe(n.Pipe, depth)
	case *parse.PipeNode:
		w.pipe(n, depth+1)
	case *parse.ChainNode:
		w.node(n.Node, depth)
	case *parse.IfNode:
		w.branch(&n.BranchNode, depth)
	case *parse.WithNode:
		w.branch(&n.BranchNode, depth)
	case *parse.RangeNode:
		w.branch(&n.BranchNode, depth)
		n.List.Nodes = slices.Insert(n.List.Nodes, 0, call(stepName))
	}
}

func (w *walker) pipe(pipe *parse.PipeNode, depth int) {
	if pipe == nil {
		return
	}
	for i, command := range pipe.Cmds {
		if name, ok := command.Args[0].(*parse.IdentifierNode); ok && w.functions[name.Ident] != nil {
			if err := checkCount(reflect.TypeOf(w.functions[name.Ident]), len(command.Args)-1+min(i, 1)); err != nil {
				w.fail(name, "%s: %s", name.Ident, err)
			}
		}
		for _, arg := range command.Args {
			w.node(arg, depth)
		}
	}
}
