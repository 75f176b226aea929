// Package job is the one model of a job. It holds every default, limit and rule
// of a [pb.JobSpec], whatever format the job was written in.
//
// A reader of a format does three things:
//
//  1. It builds a spec from what its document says, and nothing more. It applies
//     only the format's own syntax and inheritance, and no default.
//  2. It calls [Complete], which fills in the defaults, puts each value in its
//     one stored form, and checks the result.
//  3. It maps the [Path] of each [Problem] to a place in its document.
//
// A field that is not zero counts as set. Where zero is a value of its own, as in
// count = 0, the spec cannot tell it from "not set", so Complete asks the reader's
// [Document]. The simplest Document is a [Settings] map that lists those paths.
//
// A format may hold values that never reach the spec, such as one that an inner
// block overrides. Its reader can hold them to the same rules with [LimitOf],
// [NoEffect] and the Check functions.
//
// The packages below this one read the formats (hcl, crontab and dkron), or
// interpret one part of a spec (constraint, render, schedule and specdiff).
//
// The package has no goroutines and no clock, and its functions are safe for
// concurrent use on different specs.
package job
