package reconciler

import (
	"cmp"
	"slices"
	"strings"

	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file records what room a job waits for, and finds the waiting jobs that
// newly freed room could help. The cost of that does not grow with the number
// of jobs that it could not help.

// unmetRequests is the room that a group has looked for and not found.
type unmetRequests struct {
	anywhere []*placement.Request
	// onNode holds the requests of slots that can go to one node only.
	onNode map[string][]*placement.Request
}

// anyRoom is the request of a slot that any more room at all might help.
var anyRoom *placement.Request

// anyNode stands for a node's name where a slot can go to any.
const anyNode = ""

func (u *unmetRequests) add(req *placement.Request, node string) {
	if node == anyNode {
		if !slices.Contains(u.anywhere, req) {
			u.anywhere = append(u.anywhere, req)
		}
		return
	}

	if u.onNode == nil {
		u.onNode = map[string][]*placement.Request{}
	}
	if !slices.Contains(u.onNode[node], req) {
		u.onNode[node] = append(u.onNode[node], req)
	}
}

// addUnmet records that a slot has found no room for a request.
func (p *pass) addUnmet(unmet *unmetRequests, req *placement.Request, id store.SlotID) {
	unmet.add(req, cmp.Or(id.Node, p.homeOf(req, id).GetNode(), anyNode))
}

// unmetOn returns the requests for which the job waits to find room on a node. They
// may include anyRoom.
func (ix *jobIndex) unmetOn(node string) []*placement.Request {
	var requests []*placement.Request
	for _, g := range ix.blocked {
		fill, replace := &g.unmetToFill, &g.unmetToReplace
		requests = slices.Concat(requests, fill.anywhere, fill.onNode[node], replace.anywhere, replace.onNode[node])
	}
	for g := range ix.blockedPerNode {
		if id := g.slotOn(node); g.summary(id).state == slotNoRoomOnNode {
			requests = append(requests, ix.perNodeRequests(g, id)...)
		}
	}
	return requests
}

// waitShape returns the shape of the room that the job waits for, or "" if it
// waits for none. If no other job could use just the same room, the shape
// includes the job's key, which gives it a wait list of its own.
func (ix *jobIndex) waitShape() string {
	var shape strings.Builder
	for _, g := range ix.blocked {
		shape.WriteString(g.request.Shape())

		// Where a service fits depends on its own allocs if it is replacing some, or has
		// several versions in use.
		replacing := g.noRoomToFill == nil
		severalVersions := len(ix.requests) > len(ix.groups)
		dependsOnOwnAllocs := replacing || severalVersions
		if g.run == nil && dependsOnOwnAllocs {
			shape.WriteString(ix.job.Key.String())
		}
	}
	if len(ix.blockedPerNode) > 0 {
		shape.WriteString(ix.job.Key.String())
	}
	return shape.String()
}

// nodeWaiters sums up why the heads of the wait lists do not fit on one node.
type nodeWaiters struct {
	// generation is that of the newest wait list that has been tested against the node.
	generation uint64
	// threshold stands for the lists that have been tested, apart from those in retest.
	threshold placement.Threshold
	// retest holds the lists that the threshold cannot stand for. They are tested each time.
	retest []waitListRef
}

// wakeWaiters queues the head of each wait list that may now fit on a node.
func (p *Planner) wakeWaiters(ledger *placement.Ledger, n *store.Node) {
	w := p.waiters[n.Name]
	if w == nil || w.threshold.Reached(ledger, n) {
		w = &nodeWaiters{} // This has every list tested again.
		p.waiters[n.Name] = w
	}

	candidates := slices.AppendSeq(w.retest, p.waitLists.newerThan(w.generation))
	w.generation = p.waitLists.lastGeneration
	w.retest = nil

	for _, ref := range candidates {
		head, ok := p.waitLists.head(ref)
		if !ok {
			continue // The list is gone, or is a candidate again under its newer generation.
		}

		ix := p.indexes[head.job]
		fits, inThreshold := p.testRequests(ix.unmetOn(n.Name), ledger, n, &w.threshold)
		switch {
		case fits:
			// The job's pass gives the list a new generation, so it need not be remembered here.
			ix.markBlockedSlotsOn(n.Name)
			p.retry(head)
		case !inThreshold:
			w.retest = append(w.retest, ref)
		}
	}
}

// testRequests reports whether one of the requests fits on a node. It adds those that do
// not to the threshold, and if none fits also reports whether the threshold stands for them all.
func (p *Planner) testRequests(
	requests []*placement.Request, ledger *placement.Ledger, n *store.Node, threshold *placement.Threshold,
) (fits, inThreshold bool) {
	inThreshold = true
	for _, req := range requests {
		p.requestsTested++
		if req == anyRoom || ledger.Fits(req, n) {
			return true, false
		}
		added := threshold.Add(ledger, req, n)
		inThreshold = inThreshold && added
	}
	return false, inThreshold
}
