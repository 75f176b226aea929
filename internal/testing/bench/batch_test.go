package bench

import (
	"fmt"
	"testing"
	"time"
)

func BenchmarkBatch(b *testing.B) {
	beside(b, 2000, nomadWide, func(b *testing.B, o orchestrator, tasks int) {
		p := newProbe(b)
		b.ReportMetric(float64(tasks)/floor(b, tasks, probe.brief).Seconds(), "floor-tasks/s")
		began := o.submit(job{name: "burst", kind: "batch", count: tasks, script: p.brief()})
		b.ReportMetric(float64(tasks)/p.nth(tasks).Sub(began).Seconds(), "tasks/s")

		o.stop("burst")
		slots := map[string]bool{}
		for _, s := range p.stamps() {
			slots[s.slot] = true
		}
		if starts := len(p.stamps()); starts != tasks || len(slots) != tasks {
			b.Errorf("%d starts in %d slots, want %d of each", starts, len(slots), tasks)
		}
	})
}

func scheduled(name, cron, script string) job {
	return job{name: name, kind: "batch", count: 1, script: script, job: fmt.Sprintf("periodic { crons = [%q] }", cron)}
}

const everySecond = "* * * * * * *"

func BenchmarkCronLateness(b *testing.B) {
	c, p := start(b, 3), newProbe(b)
	c.submit(scheduled("tick", everySecond, p.brief()))
	p.nth(30)
	var late []time.Duration
	for _, s := range p.stamps() {
		late = append(late, s.at.Sub(s.due))
	}
	b.ReportMetric(milliseconds(quantile(late, 0.5)), "median-ms")
	b.ReportMetric(milliseconds(quantile(late, 1)), "worst-ms")
	b.ReportMetric(milliseconds(floor(b, 1, probe.brief)), "floor-ms")
}

// It runs for long enough that old runs are being collected as new ones start.
func BenchmarkCron200EachSecond(b *testing.B) {
	const jobs, seconds = 200, 25
	c, p := start(b, 3), newProbe(b)
	var floors, lasts, all []time.Duration
	for range 5 {
		floors = append(floors, floor(b, jobs, probe.brief))
	}
	from := time.Now().Add(3 * time.Second).Truncate(time.Second)
	for i := range jobs {
		j := scheduled(fmt.Sprint("tick-", i), everySecond, p.brief())
		j.job = fmt.Sprintf("periodic {\ncrons = [%q]\nstarts_at = %q\n}", everySecond, from.Format(time.RFC3339))
		c.submit(j)
	}
	p.nth(jobs * seconds)

	last := map[time.Time]time.Duration{}
	for _, s := range p.stamps()[:jobs*seconds] {
		last[s.due], all = s.at.Sub(s.due), append(all, s.at.Sub(s.due))
	}
	for _, late := range last {
		lasts = append(lasts, late)
	}
	b.ReportMetric(milliseconds(quantile(all, 0.01)), "first-ms")
	b.ReportMetric(milliseconds(quantile(all, 0.5)), "median-ms")
	b.ReportMetric(milliseconds(quantile(lasts, 0.5)), "last-ms")
	b.ReportMetric(milliseconds(quantile(floors, 0.5)), "floor-ms")
}

// The floor is the same leader before it has any job, which spends its time on heartbeats.
func BenchmarkIdleSchedules(b *testing.B) {
	c := start(b, 3)
	time.Sleep(2 * settling)
	b.ReportMetric(cpuPercent(20*time.Second, c.Leader().Agent.Pid()), "floor-%cpu")
	tomorrow := time.Now().UTC().Add(-time.Hour).Hour()
	for i := range 10_000 {
		c.submit(scheduled(fmt.Sprint("idle-", i), fmt.Sprintf("%d %d * * *", i%60, tomorrow), "true"))
	}
	time.Sleep(2 * settling) // for the collector to finish with the submits
	leader := c.Leader()
	writes := watchWrites(b, leader)
	b.ReportMetric(cpuPercent(20*time.Second, leader.Agent.Pid()), "leader-%cpu")
	b.ReportMetric(float64(len(writes())), "writes")
}
