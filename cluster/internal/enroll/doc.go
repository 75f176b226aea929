// Package enroll gets a node its certificate, and keeps that valid.
//
// A node founds a cluster and signs its own certificate, or it trades a join token
// for one. A member holds the cluster's keys, and so renews its own. A worker sends
// a signed request to any member. Both calls are made without a client certificate,
// so they work however long ago the last one expired.
//
// When the keys are rotated, a worker renews, and a member fetches the new keys from any other (rekey.go).
//
// Establish and Renewer are the node's side of this, and Issuer is the leader's.
package enroll
