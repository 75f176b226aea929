package bench

import (
	"fmt"
	"testing"
	"time"
)

func BenchmarkBatch(b *testing.B) {
	runOnEachOrchestrator(b, 2000, nomadManyTasks, func(b *testing.B, o orchestrator, tasks int) {
		started := newStartLog(b)
		b.ReportMetric(float64(tasks)/bareStartTime(b, tasks, startLog.batchScript).Seconds(), "floor-tasks/s")
		began := o.submit(job{name: "burst", kind: "batch", count: tasks, script: started.batchScript()})
		b.ReportMetric(float64(tasks)/started.awaitNth(tasks).Sub(began).Seconds(), "tasks/s")

		o.stop("burst")
		slots := map[string]bool{}
		for _, s := range started.starts() {
			slots[s.slot] = true
		}
		if starts := len(started.starts()); starts != tasks || len(slots) != tasks {
			b.Errorf("%d starts in %d slots, want %d of each", starts, len(slots), tasks)
		}
	})
}

func BenchmarkCronLateness(b *testing.B) {
	c := startCluster(b, 3)
	started := newStartLog(b)
	c.submit(scheduled("tick", everySecond, started.batchScript()))
	started.awaitNth(30)
	var late []time.Duration
	for _, s := range started.starts() {
		late = append(late, s.at.Sub(s.due))
	}
	b.ReportMetric(milliseconds(quantile(late, 0.5)), "median-ms")
	b.ReportMetric(milliseconds(quantile(late, 1)), "worst-ms")
	b.ReportMetric(milliseconds(bareStartTime(b, 1, startLog.batchScript)), "floor-ms")
}

// This runs for long enough that old runs are being collected as new ones start.
func BenchmarkCron200EachSecond(b *testing.B) {
	const jobs, seconds = 200, 25
	c := startCluster(b, 3)
	started := newStartLog(b)
	var floors, lasts, all []time.Duration
	for range 5 {
		floors = append(floors, bareStartTime(b, jobs, startLog.batchScript))
	}
	from := time.Now().Add(3 * time.Second).Truncate(time.Second)
	for i := range jobs {
		j := scheduled(fmt.Sprint("tick-", i), everySecond, started.batchScript())
		j.job = fmt.Sprintf("periodic {\ncrons = [%q]\nstarts_at = %q\n}", everySecond, from.Format(time.RFC3339))
		c.submit(j)
	}
	started.awaitNth(jobs * seconds)

	last := map[time.Time]time.Duration{} // how late the last start was, by due time
	for _, s := range started.starts()[:jobs*seconds] {
		last[s.due] = s.at.Sub(s.due)
		all = append(all, s.at.Sub(s.due))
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
	c := startCluster(b, 3)
	time.Sleep(2 * settleTime)
	b.ReportMetric(cpuPercent(20*time.Second, c.Leader().Agent.Pid()), "floor-%cpu")
	hour := time.Now().UTC().Add(-time.Hour).Hour() // It does not come again until tomorrow.
	for i := range 10_000 {
		c.submit(scheduled(fmt.Sprint("idle-", i), fmt.Sprintf("%d %d * * *", i%60, hour), "true"))
	}
	time.Sleep(2 * settleTime) // This lets the garbage collector finish with the submits.
	leader := c.Leader()
	writes := watchWrites(b, leader)
	b.ReportMetric(cpuPercent(20*time.Second, leader.Agent.Pid()), "leader-%cpu")
	b.ReportMetric(float64(len(writes())), "writes")
}
