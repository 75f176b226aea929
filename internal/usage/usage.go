// Package usage holds what nodes and jobs really use, as the nodes report it. It is only in the leader's memory.
//
// A node sends its latest sample, and the mean of each past minute once in each session. So a new leader
// has the last hour again within moments, and a job's history is the sum of what its nodes have sent for each minute.
package usage

import (
	"math"
	"sync"
	"time"

	"muster/pb"
)

const (
	// staleAfter is how long a node's report stands for the present.
	staleAfter = 3*pb.UsageInterval + 5*time.Second
	// sweepInterval is how often what is out of date is dropped.
	sweepInterval = pb.UsageInterval
	// maxJobs bounds the jobs that are known, since a node could make them up.
	maxJobs = 200_000
)

// Table is safe for concurrent use. The zero value is ready for use.
type Table struct {
	mu    sync.Mutex // guards the fields below, and all that they point to. It may be taken inside a view of the store.
	nodes map[string]*node
	jobs  map[string]*job // by id
	swept time.Time
}

type node struct {
	report   *pb.UsageReport // without its past, or nil once it is stale
	received time.Time
	history  history
}

type job struct {
	used       amount // the sum of the nodes' reports
	nodes      int    // how many those are
	cpuSeconds float64
	history    history
	seen       time.Time
}

// Put takes in a node's report, which it may change.
func (t *Table) Put(name string, report *pb.UsageReport, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sweep(now)
	n := t.nodes[name]
	if n == nil {
		n = &node{}
		t.nodes[name] = n
	}

	for _, sample := range report.Past {
		// A node sends its past again in each session.
		if !inLastHour(sample.Minute, now) || n.history.has(sample.Minute) {
			continue
		}
		n.history.add(sample.Minute, amountOf(sample.Node))
		for _, use := range sample.Jobs {
			if j := t.jobEntry(use.JobId, now); j != nil {
				j.history.add(sample.Minute, amountOf(use.Use))
			}
		}
	}
	if report.Now == nil {
		return
	}

	t.withdraw(n)
	report.Past = nil
	n.report, n.received = report, now
	for i, use := range report.Now.Jobs {
		j := t.jobEntry(use.JobId, now)
		if j == nil {
			report.Now.Jobs[i] = nil // There is nothing to withdraw.
			continue
		}
		j.used = j.used.plus(1, amountOf(use.Use))
		j.nodes++
		j.cpuSeconds += sane(use.CpuSeconds)
	}
}

// withdraw takes a node's report out of the sums.
func (t *Table) withdraw(n *node) {
	for _, use := range n.report.GetNow().GetJobs() {
		j := t.jobs[use.GetJobId()]
		if use == nil || j == nil {
			continue
		}
		j.used = j.used.plus(-1, amountOf(use.Use))
		j.nodes--
		if j.nodes == 0 {
			j.used = amount{} // Rounding may have left a little.
		}
	}
	n.report = nil
}

// jobEntry returns nil if there are too many jobs.
func (t *Table) jobEntry(id string, now time.Time) *job {
	j := t.jobs[id]
	if j == nil && len(t.jobs) < maxJobs {
		j = &job{}
		t.jobs[id] = j
	}
	if j != nil {
		j.seen = now
	}
	return j
}

// sweep drops what is out of date, unless it has just done so. Every method begins with it.
func (t *Table) sweep(now time.Time) {
	if t.nodes == nil {
		t.nodes = map[string]*node{}
		t.jobs = map[string]*job{}
	}
	if now.Sub(t.swept) < sweepInterval {
		return
	}
	t.swept = now
	for name, n := range t.nodes {
		if now.Sub(n.received) > staleAfter {
			t.withdraw(n)
		}
		if now.Sub(n.received) > time.Hour {
			delete(t.nodes, name)
		}
	}
	for id, j := range t.jobs {
		// A day outlasts the gaps of most schedules, so that their counts of CPU time go on.
		if j.nodes == 0 && now.Sub(j.seen) > 25*time.Hour {
			delete(t.jobs, id)
		}
	}
}

// current returns a node's report, or nil if it has none that is fresh. The report never changes.
func (t *Table) current(name string, now time.Time) *pb.UsageReport {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sweep(now)
	if n := t.nodes[name]; n != nil {
		return n.report
	}
	return nil
}

// Node returns what is used of a node's host, and the size of that. Both are nil if the node has not reported of late.
func (t *Table) Node(name string, now time.Time) (used, host *pb.Use) {
	report := t.current(name, now)
	if report == nil {
		return nil, nil
	}
	return amountOf(report.Now.Node).use(), amountOf(report.Host).use()
}

// Allocs returns what the allocs on a node use, by id.
func (t *Table) Allocs(name string, now time.Time) map[string]*pb.Use {
	r := t.current(name, now)
	count := min(len(r.GetAllocs()), len(r.GetAllocCpuMhz()), len(r.GetAllocMemoryMib()), len(r.GetAllocDiskMib()))
	used := make(map[string]*pb.Use, count)
	for i := range count {
		reported := &pb.Use{CpuMhz: float64(r.AllocCpuMhz[i]), MemoryMib: float64(r.AllocMemoryMib[i]), DiskMib: float64(r.AllocDiskMib[i])}
		used[r.Allocs[i]] = amountOf(reported).use()
	}
	return used
}

// Job returns what a job uses, or nil if no node reports on it, and the CPU time that has been reported of it.
func (t *Table) Job(id string, now time.Time) (used *pb.Use, cpuSeconds float64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sweep(now)
	j := t.jobs[id]
	switch {
	case j == nil:
		return nil, 0
	case j.nodes == 0:
		return nil, j.cpuSeconds
	default:
		return j.used.use(), j.cpuSeconds
	}
}

// NodeHistory returns the last hour of a node.
func (t *Table) NodeHistory(name string, now time.Time) []*pb.UsagePoint {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.nodes[name]; n != nil {
		return n.history.points(now)
	}
	return nil
}

// JobHistory returns the last hour of a job.
func (t *Table) JobHistory(id string, now time.Time) []*pb.UsagePoint {
	t.mu.Lock()
	defer t.mu.Unlock()
	if j := t.jobs[id]; j != nil {
		return j.history.points(now)
	}
	return nil
}

// amount is a pb.Use as a value.
type amount struct{ cpu, memory, disk float64 }

func amountOf(u *pb.Use) amount {
	return amount{cpu: sane(u.GetCpuMhz()), memory: sane(u.GetMemoryMib()), disk: sane(u.GetDiskMib())}
}

// sane keeps a figure that no host could have from spoiling every sum that it is in.
func sane(n float64) float64 {
	if n > 0 && n < 1e12 {
		return n
	}
	return 0
}

func (a amount) plus(sign float64, b amount) amount {
	return amount{cpu: a.cpu + sign*b.cpu, memory: a.memory + sign*b.memory, disk: a.disk + sign*b.disk}
}

func (a amount) use() *pb.Use {
	round := func(n float64) float64 { return math.Round(max(0, n)*10) / 10 }
	return &pb.Use{CpuMhz: round(a.cpu), MemoryMib: round(a.memory), DiskMib: round(a.disk)}
}
