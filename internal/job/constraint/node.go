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

// NodeProperties lists the ${node.*} names that Lookup knows.
var NodeProperties = []string{"node.unique.id", "node.unique.name", "node.datacenter", "node.class", "node.region", "node.pool"}

// Attributes lists the ${attr.*} names that nodes report, besides one for each of their drivers.
var Attributes = []string{
	"attr.kernel.name", "attr.kernel.version", "attr.kernel.arch", "attr.os.name", "attr.os.version",
	"attr.cpu.arch", "attr.cpu.numcores", "attr.cpu.totalcompute", "attr.memory.totalbytes",
	"attr.unique.hostname", "attr.unique.network.ip-address",
	"attr.network.private", "attr.network.lacks", "attr.network.routes",
}

// IsNodeValue reports whether some node may have a value for a ${name}.
func IsNodeValue(name string) bool {
	driver, isDriver := strings.CutPrefix(name, "attr.driver.")
	if isDriver {
		return !strings.Contains(driver, ".")
	}
	return strings.HasPrefix(name, "meta.") || slices.Contains(NodeProperties, name) || slices.Contains(Attributes, name)
}

// Lookup returns what a ${name} stands for on the node.
func (n Node) Lookup(name string) (value string, ok bool) {
	switch name {
	case "node.unique.id":
		return n.ID, true
	case "node.unique.name":
		return n.Name, true
	case "node.datacenter":
		return n.Info.GetDatacenter(), true
	case "node.class":
		return n.Info.GetClass(), true
	case "node.region": // A cluster has one region and one pool, with the names that Nomad's have by default.
		return "global", true
	case "node.pool":
		return "default", true
	}

	family, key, _ := strings.Cut(name, ".")
	switch family {
	case "attr":
		value, ok = n.Info.GetAttributes()[key]
	case "meta":
		value, ok = n.Info.GetLabels()[key]
	}
	return value, ok
}

// ReferencedName returns the name in an operand that is a ${name}, or "" if it is plain text.
func ReferencedName(operand string) string {
	if name, ok := strings.CutPrefix(operand, "${"); ok && strings.HasSuffix(name, "}") {
		return name[:len(name)-1]
	}
	return ""
}

// Resolve returns an operand's value on the node, or false if the node has none.
func (n Node) Resolve(operand string) (string, bool) {
	if name := ReferencedName(operand); name != "" {
		return n.Lookup(name)
	}
	return operand, true
}
