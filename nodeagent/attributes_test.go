package nodeagent_test

import (
	"testing"

	"muster/internal/job/constraint"
	"muster/nodeagent"
	"muster/pb"
)

// A job is warned of an attribute that the job model does not list.
func TestTheJobModelKnowsEveryAttribute(t *testing.T) {
	info := &pb.NodeInfo{Address: "192.0.2.1:7460", Drivers: []string{"raw_exec"}}
	nodeagent.Describe(info)
	for name := range info.Attributes {
		if !constraint.IsNodeValue("attr." + name) {
			t.Errorf("constraint.Attributes lacks attr.%s", name)
		}
	}
	for _, name := range constraint.Attributes {
		if _, ok := (constraint.Node{Info: info}).Lookup(name); !ok {
			t.Errorf("a node does not report %s", name)
		}
	}
}
