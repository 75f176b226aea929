package discovery

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"

	"muster/internal/job"
	"muster/pb"
	"muster/store"
)

// This file decides which namespace a service's name means where none is given.
//
// A job claims the names in its current version, whether or not it runs. So a name does not pass to
// another namespace while its instances are down. A name that only a node can work out is claimed by each instance.

// claim is one use of a name. The least has the name.
type claim struct {
	namespace string
	// confined says that the job was confined already when it took the name. So confining a job moves no name.
	confined bool
	// since is when the job began to use the name, in Unix milliseconds. It is zero if that is not on record.
	since int64
}

func (c claim) compare(other claim) int {
	return cmp.Or(
		compareBools(c.confined, other.confined),
		cmp.Compare(c.since, other.since),
		compareBools(c.namespace != job.DefaultNamespace, other.namespace != job.DefaultNamespace),
		strings.Compare(c.namespace, other.namespace),
	)
}

// compareBools puts false first.
func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	default:
		return -1
	}
}

// jobClaims holds the claims of one job's current version, by name.
type jobClaims struct {
	record *pb.JobRecord // from which they were derived
	byName map[string]claim
}

// Namespaces returns those that use a name, which is in lower case. The first is the one that the name alone means.
func (c *Catalog) Namespaces(name string) []string {
	var namespaces []string
	for _, claim := range slices.SortedFunc(maps.Keys(c.claims[name]), claim.compare) {
		if !slices.Contains(namespaces, claim.namespace) {
			namespaces = append(namespaces, claim.namespace)
		}
	}
	return namespaces
}

// updateJobClaims derives a job's claims again, if its record has changed.
func (c *Catalog) updateJobClaims(state *store.State, key store.JobKey, change *catalogChange) {
	var current jobClaims
	j := state.Job(key)
	if j != nil {
		current.record = j.Record
	}
	known := c.jobClaims[key]
	if known.record == current.record {
		return
	}

	delete(c.jobClaims, key)
	if j != nil {
		current.byName = claimsOf(j)
		c.jobClaims[key] = current
	}
	for name, claim := range current.byName {
		c.countClaim(name, claim, +1, change)
	}
	for name, claim := range known.byName {
		c.countClaim(name, claim, -1, change)
	}
}

func claimsOf(j *store.Job) map[string]claim {
	names := j.Spec().ServiceNames()
	if len(names) == 0 {
		return nil
	}
	claims := make(map[string]claim, len(names))
	for _, name := range names {
		claims[name] = claimSince(j, j.Record.ServicesSince[name].AsTime().UnixMilli())
	}
	return claims
}

func claimSince(j *store.Job, since int64) claim {
	confined := j.Record.Confined && since >= j.Record.ConfinedSince.AsTime().UnixMilli()
	return claim{namespace: j.Key.Namespace, confined: confined, since: since}
}

// addInstanceClaim has an instance claim its name, unless its job does. If the job's file could make that name
// anything at all, with no change to the service, the claim comes after those of jobs.
func (c *Catalog) addInstanceClaim(a *store.Alloc, instance *pb.Instance, change *catalogChange) {
	j, name := a.Job, strings.ToLower(instance.Name)
	if _, declared := c.jobClaims[j.Key].byName[name]; declared {
		return
	}
	since := int64(math.MaxInt64)
	for i, service := range a.Group().GetServices() {
		began := j.Record.ServicesSince[j.Spec().NamePattern(a.Group(), service)]
		if began != nil && pb.InstanceID(a.ID, uint32(i)) == instance.Id {
			since = began.AsTime().UnixMilli()
		}
	}
	c.instanceClaims[instance] = claimSince(j, since)
	c.countClaim(name, c.instanceClaims[instance], +1, change)
}

func (c *Catalog) removeInstanceClaim(instance *pb.Instance, change *catalogChange) {
	if claim, ok := c.instanceClaims[instance]; ok {
		delete(c.instanceClaims, instance)
		c.countClaim(strings.ToLower(instance.Name), claim, -1, change)
	}
}

// countClaim adds n, which is +1 or -1, to the users of a claim. A claim that comes or goes changes its service.
func (c *Catalog) countClaim(name string, which claim, n int, change *catalogChange) {
	if c.claims[name] == nil {
		c.claims[name] = map[claim]int{}
	}
	before := c.claims[name][which]
	c.claims[name][which] += n
	if before > 0 && before+n > 0 {
		return
	}

	if before+n == 0 {
		delete(c.claims[name], which)
	}
	if len(c.claims[name]) == 0 {
		delete(c.claims, name)
	}
	topic := ServiceTopic(name)
	if _, marked := change.instances[topic]; !marked {
		change.instances[topic] = nil
	}
	change.listing = change.listing || c.instances[topic] != nil
}
