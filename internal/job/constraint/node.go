package constraint

import (
	"slices"
	"strings"

	"muster/pb"
)

// Node is a node as a job file sees it.
type Node struct {
	Name, ID string
	Info     *pb.NodeInfo
}

// Names lists the ${node.*} that exist.
var Names = []string{"node.unique.id", "node.unique.name", "node.datacenter", "node.class", "node.region", "node.pool"}

// Lookup returns what a ${name} stands for on the node.
func (n Node) Lookup(name string) (value string, ok bool) {
	switch family, key, _ := strings.Cut(name, "."); family {
	case "attr":
		value, ok = n.Info.GetAttributes()[key]
	case "meta":
		value, ok = n.Info.GetLabels()[key]
	case "node":
		if i := slices.Index(Names, name); i >= 0 {
			return [...]string{n.ID, n.Name, n.Info.GetDatacenter(), n.Info.GetClass(), "global", "default"}[i], true
		}
	}
	return value, ok
}

// Reference returns the name in an operand that is a ${name}, or "" if it is plain text.
func Reference(operand string) string {
	if name, ok := strings.CutPrefix(operand, "${"); ok && strings.HasSuffix(name, "}") {
		return name[:len(name)-1]
	}
	return ""
}

// Value returns an operand's value on the node, or false if the node has none.
func (n Node) Value(operand string) (string, bool) {
	if name := Reference(operand); name != "" {
		return n.Lookup(name)
	}
	return operand, true
}
