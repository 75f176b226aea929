package placement

import (
	"testing"

	"muster/pb"
)

func TestADriverWithNoHintOfItsOwnIsRequiredAndExplained(t *testing.T) {
	var list requirements
	list.addDriver("qemu")
	list.addDriver("qemu")
	if len(list) != 1 {
		t.Fatalf("two tasks with one driver make %d requirements", len(list))
	}
	required := list[0]

	want := "without the driver qemu " +
		"(an agent offers it only where it can run such tasks; `muster node status` lists a node's drivers)"
	if required.unmet != want {
		t.Errorf("a node that lacks it is described as %q, want %q", required.unmet, want)
	}
	if required.metBy(&pb.NodeInfo{Drivers: []string{"exec", "docker"}}) {
		t.Error("a node with other drivers meets the requirement")
	}
	if !required.metBy(&pb.NodeInfo{Drivers: []string{"exec", "qemu"}}) {
		t.Error("a node with the driver does not meet the requirement")
	}
}
