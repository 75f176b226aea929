// Package docker implements the docker driver.
//
// The engine is parent to the containers. This package keeps a record of each attempt
// in docker/containers.db. The container's id is on disk before the container is started,
// and a start is never repeated. So a new agent adopts every container, and none runs twice.
//
// The images that the node has pulled are recorded in docker/images.db. Only those are ever removed.
//
// The engine may be absent, restart or hang at any time. That holds up the allocs that
// have containers, and nothing else. The driver deals with a real service, and so goes by real time.
//
// An exit code counts only if the container is known to have ended by itself (exit.go),
// and the kernel has killed none of its processes for memory (oom.go).
//
// # Goroutines and locks
//
// Each attempt has one goroutine that takes it from its start to its end, with helpers that
// copy its output, follow its events, watch its network and memory, and enforce its lease. Others see it
// through an atomic pointer to its record, and through two channels. One more goroutine watches the
// engine and removes stray containers, and another removes unused images. Two more serve all attempts: one reads the kernel's
// log, and one waits for changes to files. Close waits for all of these.
//
// Driver.mu guards the map of attempts, and is never held across a call to the engine.
package docker
