// Package drivertest tests the drivers through the built binary, as root and against a
// real Docker engine. The conformance suite holds them all to the same behaviour. To
// point it at a new driver, add a line to drivers. To run it for one driver alone:
//
//	go test ./internal/testing/drivertest -run '^TestConformance$/^docker$'
package drivertest

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

const (
	rawExec = "raw_exec"
	exec    = "exec"
	docker  = "docker"
)

// driverProfile is what the tests must know in order to run a shell script with a driver.
// The driver's config must take command and args.
type driverProfile struct {
	name string
	// config is added to each task's config block.
	config string
	// portConfig is added to that of a task which listens on the port "http".
	portConfig string
	// killSignal replaces a default of SIGINT, which is ignored by what a shell starts with &.
	killSignal string
}

// drivers are those that the conformance suite runs against.
var drivers = []driverProfile{
	{name: rawExec, killSignal: "SIGTERM"},
	{name: exec, killSignal: "SIGTERM"},
	{name: docker, config: imageConfig(rig.Image), portConfig: `ports = ["http"]`},
}

func profileOf(driver string) driverProfile {
	return drivers[slices.IndexFunc(drivers, func(p driverProfile) bool { return p.name == driver })]
}

func imageConfig(image string) string { return fmt.Sprintf("image = %q", image) }

func needRoot(t *testing.T) { expect.SkipUnless(t, os.Geteuid() == 0, "root, to isolate tasks") }

// parallel runs a subtest beside its siblings.
func parallel(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		test(t)
	})
}
