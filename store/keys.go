package store

import (
	"fmt"
	"net/url"
	"strconv"

	"muster/pb"
)

// Prefix is what every key begins with.
const Prefix = "/muster/"

// Format is the number of the storage format that this build reads and writes.
const Format = 1

const (
	formatKey   = Prefix + "format"
	clusterKey  = Prefix + "cluster"
	settingsKey = Prefix + "settings"
	leaderKey   = Prefix + "leader"

	clusterEvents = Prefix + "events/cluster/"
)

// The families of keys that belong to a job, and go when it is purged.
const (
	versionsFamily  = "versions"
	allocsFamily    = "allocs"
	slotsFamily     = "slots"
	runsFamily      = "runs"
	noticesFamily   = "notices"
	jobEventsFamily = "events/jobs"
)

// The families of keys that outlive a job.
const (
	homesFamily    = "homes"
	remnantsFamily = "remnants"
)

// JobKey names a job. A job that is purged and submitted again has the same
// key and another id.
type JobKey struct {
	Namespace string
	Name      string
}

func (k JobKey) String() string { return k.Namespace + "/" + k.Name }

// segment escapes a name so that it cannot contain the delimiter.
func segment(name string) string { return url.PathEscape(name) }

func (k JobKey) in(family string) string {
	return Prefix + family + "/" + segment(k.Namespace) + "/" + segment(k.Name)
}

// under ends in the delimiter, so that web's prefix does not cover web2's keys.
func (k JobKey) under(family string) string { return k.in(family) + "/" }

func (k JobKey) record() string     { return k.in("jobs") }
func (k JobKey) deployment() string { return k.in("deployments") }
func (k JobKey) schedule() string   { return k.in("schedules") }

func (k JobKey) run(name string) string  { return k.under(runsFamily) + name }
func (k JobKey) notice(id string) string { return k.under(noticesFamily) + segment(id) }

// runName is the last segment of a run's key. A due time of the schedule has
// one name, and so can have only one record.
func runName(r *pb.Run) string {
	due := r.Due.AsTime().Format("2006-01-02T15:04:05.000Z")
	if r.Trigger == pb.Run_schedule {
		return due
	}
	return due + "+" + padded(r.Number)
}

func (k JobKey) version(n uint32) string { return k.under(versionsFamily) + padded(n) }

func (k JobKey) alloc(id string) string  { return k.under(allocsFamily) + segment(id) + "/" }
func (k JobKey) placed(id string) string { return k.alloc(id) + "placed" }
func (k JobKey) intent(id string) string { return k.alloc(id) + "intent" }
func (k JobKey) status(id string) string { return k.alloc(id) + "status" }

func (k JobKey) slot(id SlotID) string {
	group := k.under(slotsFamily) + segment(id.Group)
	if id.Run != "" {
		group += "/" + segment(id.Run)
	}
	if id.Node != "" {
		return group + "/node/" + segment(id.Node)
	}
	return group + "/index/" + padded(id.Index)
}

func (k JobKey) home(id SlotID) string {
	return k.under(homesFamily) + segment(id.Group) + "/" + padded(id.Index)
}

func (k JobKey) remnant(alloc string) string { return k.under(remnantsFamily) + segment(alloc) }

func nodeKey(name string) string    { return Prefix + "nodes/" + segment(name) }
func nodeEvents(name string) string { return Prefix + "events/nodes/" + segment(name) + "/" }
func tokenKey(id string) string     { return Prefix + "tokens/" + segment(id) }

func removalKey(id string) string { return Prefix + "removed/" + segment(id) }

func (k VariableKey) record() string {
	return Prefix + "vars/" + segment(k.Namespace) + "/" + segment(k.Path)
}

func eventKey(prefix string, id int64) string { return fmt.Sprintf("%s%019d", prefix, id) }

// padded has room for any uint32, so keys sort as their numbers do.
func padded(n uint32) string { return fmt.Sprintf("%010d", n) }

func unpadded(s string) (uint32, error) {
	n, err := strconv.ParseUint(s, 10, 32)
	return uint32(n), err
}
