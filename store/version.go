package store

import (
	"slices"
	"strings"

	"muster/pb"
)

// This file marks, tags, prunes and finds a job's versions.

// maxTags bounds a job's tags, and so the versions that they keep.
const maxTags = 100

// MarkStable sets or clears a version's stable mark.
func (c *Change) MarkStable(version uint32, stable bool) pb.Receipt_Effect {
	if c.job.Stable(version) == stable {
		return pb.Receipt_unchanged
	}
	record := c.editRecord()
	if stable {
		record.Stable = append(record.Stable, version)
		slices.Sort(record.Stable)
		c.logAct(pb.Event_job, "version %d is stable", version)
	} else {
		record.Stable = slices.DeleteFunc(record.Stable, func(n uint32) bool { return n == version })
		c.logAct(pb.Event_job, "version %d is no longer stable", version)
	}
	return pb.Receipt_tagged
}

// Tag names a version, which also keeps it. A tag that another version has is moved to this one.
func (c *Change) Tag(version uint32, tag string) (pb.Receipt_Effect, error) {
	if _, err := parseVersion(tag); err == nil {
		return refuse("the tag %q would be taken for a version's number; choose a word", tag)
	}
	tagged, exists := c.job.Record.Tags[tag]
	if exists && tagged == version {
		return pb.Receipt_unchanged, nil
	}
	if !exists && len(c.job.Record.Tags) >= maxTags {
		return refuse("job %s has %d tags, which is the limit; remove one with `muster tag --remove`", c.Key.Name, maxTags)
	}

	record := c.editRecord()
	if record.Tags == nil {
		record.Tags = map[string]uint32{}
	}
	record.Tags[tag] = version
	c.logAct(pb.Event_job, "version %d tagged %q", version, tag)
	return pb.Receipt_tagged, nil
}

// Untag takes a tag off a version.
func (c *Change) Untag(version uint32, tag string) (pb.Receipt_Effect, error) {
	if tagged, exists := c.job.Record.Tags[tag]; !exists || tagged != version {
		return refuse("version %d of job %s has no tag %q", version, c.Key.Name, tag)
	}
	delete(c.editRecord().Tags, tag)
	c.logAct(pb.Event_job, "tag %q removed from version %d", tag, version)
	return pb.Receipt_tagged, nil
}

// PruneVersions drops versions older than the newest keep, but never the newest
// stable one, a tagged one, one that a live alloc or run has, or one that is
// needed. It drops at most limit of them.
func (c *Change) PruneVersions(keep, limit int, needed []uint32) {
	j := c.job
	if len(j.Versions) <= keep {
		return
	}
	numbers := j.VersionNumbers()
	for _, n := range numbers[:len(numbers)-keep] {
		if len(c.Prune) >= limit {
			break
		}
		inUse := j.liveVersions[n] > 0 || slices.Contains(needed, n)
		marked := j.Versions[n] == j.NewestStable() || len(j.Tags(n)) > 0
		if !inUse && !marked {
			c.Prune = append(c.Prune, n)
		}
	}
	if len(c.Prune) == 0 {
		return
	}

	// Writing the record also fails a tag or a revert that was racing with this.
	record := c.editRecord()
	record.Stable = slices.DeleteFunc(record.Stable, func(n uint32) bool { return slices.Contains(c.Prune, n) })
}

// FindVersion returns the version with that number or tag.
func (j *Job) FindVersion(name string) (*pb.Version, error) {
	n, tagged := j.Record.Tags[name]
	if !tagged {
		number, err := parseVersion(name)
		if err != nil {
			return nil, refusef("job %s has no version or tag %q; `muster history %[1]s` lists them", j.Key.Name, name)
		}
		n = number
	}

	switch {
	case j.Versions[n] != nil:
		return j.Versions[n], nil
	case n < j.Record.Version:
		return nil, refusef("version %d of job %s has been pruned; `muster history %[2]s` lists those that are kept", n, j.Key.Name)
	default:
		return nil, refusef("job %s has no version %d; its newest is %d", j.Key.Name, n, j.Record.Version)
	}
}

// parseVersion reads a version's number, as in 3 or v3.
func parseVersion(name string) (uint32, error) { return parseUint32(strings.TrimPrefix(name, "v")) }
