package reconciler

import (
	"cmp"
	"slices"

	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file finds the waiting jobs that newly freed room could help, at a cost
// that does not grow with the jobs that it could not.

// shortage is the room that a group has looked for and not found. A nil ask stands for any more room at all.
type shortage struct {
	anywhere []*placement.Ask
	onNode   map[string][]*placement.Ask
}

// add takes the empty name for any node.
func (s *shortage) add(ask *placement.Ask, node string) {
	switch {
	case node == "" && !slices.Contains(s.anywhere, ask):
		s.anywhere = append(s.anywhere, ask)
	case node != "" && !slices.Contains(s.onNode[node], ask):
		if s.onNode == nil {
			s.onNode = map[string][]*placement.Ask{}
		}
		s.onNode[node] = append(s.onNode[node], ask)
	}
}

// lack notes that a slot found no room to run as ask.
func (p *pass) lack(in *shortage, ask *placement.Ask, id store.SlotID) {
	in.add(ask, cmp.Or(id.Node, p.homeOf(ask, id).GetNode()))
}

// wants returns what the job is waiting to fit on a node. A nil ask stands for any more room at all.
func (s *survey) wants(node string) (asks []*placement.Ask) {
	for _, g := range s.stuck {
		asks = slices.Concat(asks, g.toFill.anywhere, g.toFill.onNode[node], g.toReplace.anywhere, g.toReplace.onNode[node])
	}
	for g := range s.crowded {
		if g.state(g.slot(0, node)).standing == crowdedOut {
			asks = append(asks, s.nodeAsks(g, g.slot(0, node))...)
		}
	}
	return asks
}

// nodeWatch sums up why the lines do not fit on one node.
type nodeWatch struct {
	// through is the stamp of the newest line that it covers.
	through uint64
	bar     placement.Bar
	// others holds the lines that the bar cannot speak for, with the stamps that they had.
	others []stampedLine
}

// wakeLines retries the first job of each line that may now fit on a node.
func (p *Planner) wakeLines(ledger *placement.Ledger, n *store.Node) {
	w := p.watches[n.Name]
	if w == nil || w.bar.Cleared(ledger, n) {
		w = &nodeWatch{}
		p.watches[n.Name] = w
	}
	candidates := w.others
	for line := range p.linesAfter(w.through) {
		candidates = append(candidates, line)
	}
	w.through, w.others = p.stamps, nil

	for _, line := range candidates {
		head, current := p.head(line)
		if !current { // it has gone, or is listed again under a newer stamp
			continue
		}
		s, fits, covered := p.surveys[head.job], false, true
		for _, ask := range s.wants(n.Name) {
			p.roomTests++
			if fits = ask == nil || ledger.Fits(ask, n); fits {
				break
			}
			covered = w.bar.Raise(ledger, ask, n) && covered
		}
		if fits { // its pass gives the line a newer stamp
			s.markNode(n.Name)
			p.retry(head)
		} else if !covered {
			w.others = append(w.others, line)
		}
	}
}
