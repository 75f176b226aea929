// Package hcl reads and writes job files, which are in Nomad's HCL job
// specification. No setting is passed over: it takes effect, or is an error, or
// gets a warning that it can have no effect here.
//
// The package knows only what is HCL's: syntax, types, expressions, the spelling
// of settings, and which blocks inherit from which. Defaults, limits and rules
// belong to package job. A file is read in four steps:
//
//  1. The text is parsed (text.go), and each expression is rewritten so that it
//     stays within a budget (expr.go).
//  2. Variables and locals are evaluated (variables.go).
//  3. Decoders fill in a spec from the blocks (decoder.go and decode_*.go). They
//     record the origin of each field, by its path.
//  4. job.Complete finishes the spec, and each problem that it reports is placed
//     at the origin of its path (origin.go).
//
// The command line reads a file with Read, and sends the resulting Source. The
// leader reads that with ParseUntrusted, which touches no disk. So there is one
// reader, and the API takes nothing that it has not checked. A stored Source is
// never evaluated again: Standalone only edits its text.
//
// Write prints a spec as a job file (write*.go). It shares the table in
// spelling.go with the decoders. A driver's config is read and written by
// reflection, unless the driver has a syntax of its own, as in docker.go.
package hcl
