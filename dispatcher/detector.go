package dispatcher

import "time"

const (
	// massSilenceTimeout is how long the leader suspects itself before it
	// believes that most nodes really are down.
	massSilenceTimeout = 60 * time.Second
	// maxCheckDelay is how late a check may come before the leader concludes
	// that it was paused, and so could not have heard the nodes.
	maxCheckDelay = time.Second
	// maxCheckInterval bounds the time between checks, so that a node with a
	// short timeout can join without waking the loop that makes them.
	maxCheckInterval = time.Second
)

// failureDetector decides which nodes have been silent for too long. It blames
// none for a silence that is more likely the leader's own fault.
type failureDetector struct {
	self string // the leader's own node
	// resetAt is when every node was last given a fresh timeout.
	resetAt time.Time
	// massSilenceSince is when most nodes fell silent at once. It is zero unless they still are.
	massSilenceSince time.Time
	// nextCheck is when check is next due. It is zero before the first.
	nextCheck time.Time
}

// readyNode is what the detector needs to know of a node whose record says that it is ready.
type readyNode struct {
	name      string
	timeout   time.Duration
	lastHeard time.Time
	awayUntil time.Time // zero unless the node has said goodbye
}

// check returns the nodes that have timed out. During a mass silence it returns
// none at first, and reports that it is suspended.
func (d *failureDetector) check(nodes []readyNode, now time.Time) (timedOut []readyNode, suspended bool) {
	wasPaused := !d.nextCheck.IsZero() && now.Sub(d.nextCheck) > maxCheckDelay
	if wasPaused {
		d.resetAt = now
	}

	mostAreSilent := d.mostAreSilent(nodes, now)
	switch {
	case mostAreSilent && !d.inMassSilence():
		d.massSilenceSince = now
	case !mostAreSilent && d.inMassSilence():
		// The nodes come back one by one, so the slower ones get a fresh timeout.
		d.massSilenceSince = time.Time{}
		d.resetAt = now
	}
	suspended = d.inMassSilence() && now.Sub(d.massSilenceSince) < massSilenceTimeout

	d.nextCheck = now.Add(maxCheckInterval)
	for _, node := range nodes {
		deadline := latest(d.silentSince(node).Add(node.timeout), node.awayUntil)
		switch {
		case deadline.After(now):
			d.nextCheck = earliest(d.nextCheck, deadline)
		case !suspended:
			timedOut = append(timedOut, node)
		}
	}
	return timedOut, suspended
}

func (d *failureDetector) inMassSilence() bool { return !d.massSilenceSince.IsZero() }

// silentSince returns the time from which a node's timeout counts.
func (d *failureDetector) silentSince(node readyNode) time.Time {
	return latest(node.lastHeard, d.resetAt)
}

// mostAreSilent reports whether at least two nodes are silent, and more than
// half. It leaves out the leader's own node, and those that have said goodbye.
func (d *failureDetector) mostAreSilent(nodes []readyNode, now time.Time) bool {
	total, silent := 0, 0
	for _, node := range nodes {
		if node.name == d.self || node.awayUntil.After(now) {
			continue
		}
		total++
		// Half of the timeout is enough, because nodes that lose the leader
		// together do not reach their deadlines together.
		if now.Sub(d.silentSince(node)) > node.timeout/2 {
			silent++
		}
	}
	return silent >= 2 && 2*silent > total
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func earliest(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}
