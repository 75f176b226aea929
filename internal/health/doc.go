// Package health is the one place that decides what is wrong. The commands, the
// console, the metrics and the webhooks all show its result.
//
// A [Judge] reads the state, and so is used inside a view. It looks at a few of a job's allocs
// however many there are, since the store keeps them indexed by their condition. It has no
// clock, no I/O and no memory of its own: when a problem began is in the records, or else in the
// list of problems that have been told of.
package health
