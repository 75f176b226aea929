// Package etcdnode runs a node's embedded etcd, and looks after its data directory.
//
// Start runs an etcd that talks to its peers. StartOffline runs one that listens
// nowhere, for a restore. Neither listens for clients: the node uses Server.Client,
// and its own gRPC server offers etcd's API through Server.RegisterAPI.
//
// Beside etcd's own files, a Dir holds two marks. "logged" names an entry that the
// raft log is known to have held, so that Dir.Check can tell a log that has been cut
// short. "damaged" says that this copy of the state differs from the majority's.
//
// etcd ends the process if a write fails, so it writes only to room that is already allocated (see room.go).
//
// A Server from Start has two goroutines beyond etcd's, and Stop waits for them. One keeps the
// first mark up to date, and the other tries for room while there is too little. The only lock
// is held while room is allocated.
package etcdnode
