package constraint

import (
	"fmt"
	"slices"
	"testing"

	"muster/internal/testing/expect"
	"muster/pb"
)

var node = Node{Name: "a", ID: "1f", Info: &pb.NodeInfo{
	Datacenter: "eu-1", Class: "big",
	Attributes: map[string]string{"kernel.name": "linux", "cpu.numcores": "16"},
	Labels: map[string]string{
		"rack": "r10", "twin": "r10", "load": "0.5", "empty": "", "tags": "ssd, gpu,fast", "huge": "9007199254740993",
		"app": "1.4.2", "beta": "2.0.0-beta.1", "pattern": "^r", "broken": "(",
	},
}}

func TestOperators(t *testing.T) {
	tested := []string{DistinctHosts, DistinctProperty}
	for _, c := range []struct {
		name, operator string
		meets, fails   []string
	}{
		{"attr.kernel.name", "=", []string{"linux"}, []string{"Linux", "", "${meta.unset}"}},
		{"meta.rack", "=", []string{"${meta.twin}"}, []string{"${node.class}"}},
		{"meta.empty", "=", []string{""}, nil},
		{"meta.unset", "=", nil, []string{"", "${meta.unset}"}},
		{"meta.rack", "!=", []string{"r1", "${meta.unset}"}, []string{"r10", "${meta.twin}"}},
		{"meta.unset", "!=", []string{"r1", ""}, []string{"${meta.unset}"}},
		{"attr.cpu.numcores", ">", []string{"9", "15.5", "-20"}, []string{"16", "100"}},
		{"attr.cpu.numcores", ">=", []string{"16", "16.0"}, []string{"17"}},
		{"meta.huge", ">", []string{"9007199254740992"}, nil},
		{"meta.load", "<", []string{"1", "0.75"}, []string{".5"}},
		{"meta.rack", "<=", []string{"r10", "r9"}, []string{"r1"}},
		{"meta.unset", "<", nil, []string{"1"}},
		{"meta.rack", "regexp", []string{"1", `^r\d+$`, "${meta.pattern}"}, []string{"^1", "${meta.broken}"}},
		{"meta.tags", "set_contains", []string{"gpu", "fast , ssd"}, []string{"gpu,tpu", "gp"}},
		{"meta.tags", "set_contains_any", []string{"tpu, gpu"}, []string{"tpu,hdd"}},
		{"meta.app", "version", []string{">= 1.2, < 1.10", "~> 1.4", "1.4.2"}, []string{"~> 1.3.0", "!= 1.4.2"}},
		{"meta.beta", "version", []string{">= 2.0.0-alpha"}, []string{">= 1.0"}},
		{"meta.rack", "version", nil, []string{">= 0"}},
		{"meta.app", "semver", []string{">= 1.2.0, < 1.10.0", "1.4.2", "!= 1.0.0"}, []string{"> 1.4.2", "!=1.4.2"}},
		{"meta.beta", "semver", []string{">= 1.0.0", "< 2.0.0"}, []string{">= 2.0.0"}},
		{"meta.empty", IsSet, []string{""}, nil},
		{"meta.unset", IsSet, nil, []string{""}},
		{"meta.unset", IsNotSet, []string{""}, nil},
		{"meta.rack", IsNotSet, nil, []string{""}},
	} {
		tested = append(tested, c.operator)
		for _, value := range slices.Concat(c.meets, c.fails) {
			constraint := &pb.Constraint{Attribute: "${" + c.name + "}", Operator: c.operator, Value: value}
			test, err := Compile(constraint)
			expect.NoError(t, err)
			if got := test(node); got != slices.Contains(c.meets, value) {
				t.Errorf("%s is %t", Describe(constraint), got)
			}
		}
	}
	for _, operator := range Operators {
		if !slices.Contains(tested, operator) {
			t.Errorf("%s has no case", operator)
		}
	}
}

func TestABadValueIsAnErrorAndMatchesNothing(t *testing.T) {
	for _, c := range []struct{ operator, value, want string }{
		{"regexp", "(", "missing closing )"},
		{"version", "new", "not a range of versions"},
		{"semver", "~> 1.2", "not a range of versions"},
		{"semver", "=> 1.2.0", "not a range of versions"},
		{"like", "x", `no operator "like"`},
	} {
		test, err := Compile(&pb.Constraint{Attribute: "${meta.app}", Operator: c.operator, Value: c.value})
		expect.Contains(t, fmt.Sprint(err), c.want)
		if test(node) {
			t.Errorf("%s %q matches", c.operator, c.value)
		}
	}
}

func TestANodesOwnNames(t *testing.T) {
	var got []string
	for _, name := range NodeProperties {
		value, _ := node.Lookup(name)
		got = append(got, value)
	}
	if want := []string{"1f", "a", "eu-1", "big", "global", "default"}; !slices.Equal(got, want) {
		t.Errorf("%q are %q, want %q", NodeProperties, got, want)
	}
	for _, name := range []string{"node.colour", "meta", "env.HOME"} {
		if value, ok := node.Lookup(name); ok {
			t.Errorf("%s is %q", name, value)
		}
	}
}

func TestDescribe(t *testing.T) {
	for want, c := range map[string]*pb.Constraint{
		`${meta.rack} = "r1"`: {Attribute: "${meta.rack}", Operator: "=", Value: "r1"},
		`${meta.rack} is_set`: {Attribute: "${meta.rack}", Operator: IsSet},
		`distinct_hosts`:      {Operator: DistinctHosts},
		`distinct_property ${meta.rack} (at most 2 each)`: {Attribute: "${meta.rack}", Operator: DistinctProperty, Value: "2"},
	} {
		if got := Describe(c); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
