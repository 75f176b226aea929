// Muster is a workload orchestrator in one binary. See the README.
package main

import (
	"os"

	"muster/internal/cli"
)

func main() {
	os.Exit(cli.Main(os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
