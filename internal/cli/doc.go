// Package cli is the muster command. A command either runs a node, works on
// local files, or is a gRPC client of a cluster.
//
// # How a command runs
//
// Each command is a [command] value in a file named cmd_*.go, and
// [rootCommand] lists them. That tree is the only description of the command
// line: help, the checks of arguments and shell completion all come from it.
//
// [Main] sorts the arguments with [parseCommandLine], so that flags may come
// anywhere, and has urfave/cli bind the flags and print help. It then calls the
// command's run function with an [invocation], which holds the flags, the
// arguments and the standard streams. The error that comes back decides the
// exit code; see [exitStatus].
//
// A command that needs a cluster gets a [client] from one of three adapters:
//
//   - [withClient] connects, and leaves the rest to the command.
//   - [withQuery] makes one call, and prints the answer as text or as JSON.
//   - [withJobChange] changes a job, and follows the change to its outcome.
//
// The client repeats a call while the cluster has no leader. So a request that
// would do its work twice must carry an id from [newRequestID].
//
// Results go to standard output through [invocation.printf] or a [table], and
// all else goes to standard error through [invocation.notef]. All three escape
// control characters, so that text from a job cannot drive the terminal.
//
// # Adding a command
//
//  1. Write a function that returns its [command], with a summary and an
//     example. Take the shared flags from flags.go.
//  2. List it in [rootCommand], or in a [commandGroup].
//  3. If it needs Linux, put it in a file named *_linux.go, and add a
//     placeholder to cmd_other.go. The other commands also build for macOS and
//     Windows.
//
// Tests parse every example, and run the examples against a cluster.
package cli
