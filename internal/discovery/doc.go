// Package discovery holds the instances of services, and tells watchers when
// they change. It only reads the store, and knows nothing of sessions or gRPC
// streams.
//
// # Instances
//
// Instances are never stored. An alloc's status says which of its group's
// services it offers, and where. A [Catalog] derives the instances from that,
// and follows the store slot by slot.
//
// # Watching
//
// A [Publisher] owns the catalog. It builds one on first use and drops it when
// it has been unused for a while, so a cluster that has no use for discovery
// pays nothing for it.
//
// A [Watcher] subscribes to topics: one service, the list of services, or
// variables. Its owner repeats these steps:
//
//  1. Wait on [Watcher.Ready].
//  2. Call [Watcher.Next] for an update of each subscription that has changed.
//     A service comes whole the first time, and after that as a diff.
//  3. Apply the updates, and call [Watcher.Ack].
//
// One batch of updates is in flight at a time, and the next covers all that
// changed meanwhile. So a slow watcher holds nothing up, and has no queue.
// Acknowledgements also let [Publisher.AwaitAcks] tell when every watcher knows
// that an instance has gone, after which its task can stop.
//
// Variables are topics because a template watches them together with services.
// This package only says that they have changed. The watcher's owner reads
// them, as it knows who may see them.
//
// # Goroutines and locks
//
// The only goroutine is the caller of [Publisher.Run], which applies the
// store's changes as they come. Calls that must see the current state apply
// them too, and so never wait for that goroutine.
//
// Publisher.mu guards the catalog and every topic, subscription and watcher.
// It is taken before the store's lock, so call nothing here inside a View.
package discovery
