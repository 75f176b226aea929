//go:build !linux

package cli

import "errors"

// linuxOnlyCommand stands in for a command that needs Linux, so that the user
// learns why it is missing.
func linuxOnlyCommand(name, args string) *command {
	return &command{
		name:   name,
		args:   args,
		hidden: true,
		run:    func(*invocation) error { return errors.New("nodes run on Linux only") },
	}
}

func nodeProcessCommands() []*command {
	return []*command{linuxOnlyCommand("agent", ""), linuxOnlyCommand("dev", ""), linuxOnlyCommand("shutdown", "")}
}

func restoreCommand() *command { return linuxOnlyCommand("restore", "FILE") }

func recoverCommand() *command { return linuxOnlyCommand("recover", "") }
