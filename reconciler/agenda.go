package reconciler

import (
	"cmp"
	"iter"
	"time"

	"muster/store"
)

// turn is a job's place in the order in which jobs are planned, and so in which
// they get room: by priority, and then by how long they have wanted it.
type turn struct {
	// round is zero, unless the job's last pass was cut short. Those jobs go
	// after the others and take turns, so a huge one holds up none. It is
	// negative for a job that has waited to have a plan to itself.
	round    int64
	priority uint32
	since    time.Time
	job      store.JobKey
}

func (a turn) Compare(b turn) int {
	return cmp.Or(cmp.Compare(a.round, b.round), cmp.Compare(b.priority, a.priority), a.since.Compare(b.since), compareJobs(a.job, b.job))
}

func compareJobs(a, b store.JobKey) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

// agenda holds the jobs to look at, each at most once, and those that wait for room.
//
// Jobs that want the same shape of room stand in one line. When room comes free
// only the first of each line is looked at, and the next only if that one got
// it, so a long backlog costs nothing while it waits.
type agenda struct {
	queue  ordered[turn]
	queued map[store.JobKey]turn
	rounds int64

	lines   map[string]*line // by shape
	inLine  map[store.JobKey]standingInLine
	byStamp ordered[stampedLine]
	stamps  uint64 // the newest
}

type line struct {
	jobs ordered[turn]
	// stamp is renewed whenever the first job has looked for room.
	stamp uint64
}

// stampedLine names a line as it was at one time.
type stampedLine struct {
	stamp uint64
	shape string
}

func (a stampedLine) Compare(b stampedLine) int { return cmp.Compare(a.stamp, b.stamp) }

type standingInLine struct {
	shape string
	turn  turn
}

func (a *agenda) push(t turn) {
	if _, queued := a.queued[t.job]; !queued {
		a.queued[t.job] = t
		a.queue.include(t, true)
	}
}

func (a *agenda) pushLast(t turn) {
	a.rounds++
	t.round = a.rounds
	a.push(t)
}

func (a *agenda) pushFirst(t turn) {
	t.round = -1
	a.push(t)
}

func (a *agenda) pop() (turn, bool) {
	t, ok := a.queue.first()
	a.queue.include(t, false)
	delete(a.queued, t.job)
	return t, ok
}

// heads returns the first job of each line.
func (a *agenda) heads() (turns []turn) {
	for _, l := range a.lines {
		first, _ := l.jobs.first()
		turns = append(turns, first)
	}
	return turns
}

// head returns the first job of a line, unless the line has gone or been stamped again.
func (a *agenda) head(of stampedLine) (turn, bool) {
	if l := a.lines[of.shape]; l != nil && l.stamp == of.stamp {
		return l.jobs.first()
	}
	return turn{}, false
}

func (a *agenda) linesAfter(stamp uint64) iter.Seq[stampedLine] {
	return a.byStamp.from(stampedLine{stamp: stamp + 1})
}

// wait puts a job in the line for a shape, or with none takes it out of any. If
// that brings another job to the front of a line, it returns that one.
func (a *agenda) wait(t turn, shape string) (next turn, movedUp bool) {
	was, waited := a.inLine[t.job]
	old := a.lines[was.shape]
	var led bool
	if waited {
		first, _ := old.jobs.first()
		led = first.job == t.job
		old.jobs.include(was.turn, false)
		delete(a.inLine, t.job)
	}
	if shape != "" {
		a.join(t, shape)
	}
	if !waited {
		return turn{}, false
	}
	next, remains := old.jobs.first()
	if !remains {
		a.byStamp.include(stampedLine{stamp: old.stamp}, false)
		delete(a.lines, was.shape)
	}
	return next, remains && led && next.job != t.job
}

func (a *agenda) join(t turn, shape string) {
	l := a.lines[shape]
	if l == nil {
		l = &line{}
		a.lines[shape] = l
	}
	l.jobs.include(t, true)
	a.inLine[t.job] = standingInLine{shape, t}
	if first, _ := l.jobs.first(); first.job == t.job {
		a.byStamp.include(stampedLine{stamp: l.stamp}, false)
		a.stamps++
		l.stamp = a.stamps
		a.byStamp.include(stampedLine{l.stamp, shape}, true)
	}
}
