package nodeagent

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/groupcommit"
	"muster/internal/base/loop"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/hostuse"
	"muster/pb"
)

const (
	// firstSample is how soon after its start an agent has figures.
	firstSample = time.Second
	// readersAtOnce is how many tasks are measured at a time. An old Docker engine takes a second for each.
	readersAtOnce = 8
	// pastPerReport bounds the past minutes in one report, so that a new leader gets them a few at a time.
	pastPerReport = 4
	// The allocs' files are counted at most once in countInterval, and for at most one part in countPace of the time.
	countInterval = 3 * pb.UsageInterval
	countPace     = 100

	mebibyte = 1 << 20
)

// usageMeter measures what the host and the tasks use, and keeps the last hour for the leader. A nil one reports nothing.
type usageMeter struct {
	agent  *agent
	starts *groupcommit.PriorityGate

	// Only run uses these.
	host     hostuse.Reading
	taken    time.Time
	readings map[taskRun]time.Duration // the CPU time of each task at the last sample
	minute   []*pb.UsageSample         // the samples of the minute that is under way

	mu      sync.Mutex         // guards the fields below. What they point to never changes.
	latest  *pb.UsageReport    // nil before the first sample
	counted *pb.UsageReport    // the last that any session has been sent
	past    []*pb.UsageSample  // oldest first
	disk    map[string]float64 // MiB, by alloc
}

// taskRun names one attempt of a task.
type taskRun struct {
	alloc, task string
	since       time.Time
}

// usageCursor is what one session has been sent. The zero value is nothing.
type usageCursor struct {
	latest *pb.UsageReport
	minute uint32
}

// nextReport returns what a session has yet to be sent, or nil.
func (m *usageMeter) nextReport(sent *usageCursor) *pb.UsageReport {
	if m == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()

	report := &pb.UsageReport{}
	if latest := m.latest; latest != sent.latest {
		report.Now, report.Host, report.Allocs = latest.Now, latest.Host, latest.Allocs
		report.AllocCpuMhz, report.AllocMemoryMib, report.AllocDiskMib = latest.AllocCpuMhz, latest.AllocMemoryMib, latest.AllocDiskMib
		sent.latest = latest
		if latest == m.counted {
			report.Now = withoutCPUSeconds(latest.Now)
		}
		m.counted = latest
	}
	for _, sample := range m.past {
		if sample.Minute > sent.minute && len(report.Past) < pastPerReport {
			report.Past = append(report.Past, sample)
			sent.minute = sample.Minute
		}
	}
	if report.Now == nil && report.Past == nil {
		return nil
	}
	return report
}

// withoutCPUSeconds returns a sample that the leader can be sent again, and not add to its counters twice.
func withoutCPUSeconds(sample *pb.UsageSample) *pb.UsageSample {
	sample = proto.CloneOf(sample)
	for _, job := range sample.Jobs {
		job.CpuSeconds = 0
	}
	return sample
}

// run samples until ctx ends.
func (m *usageMeter) run(ctx context.Context) {
	m.sample(ctx) // Rates need a reading before theirs.
	for pause := firstSample; sleep(ctx, m.agent.Clock, pause); pause = max(firstSample, loop.UntilNextTick(pb.UsageInterval)) {
		m.starts.Yield()
		m.publish(m.sample(ctx))
	}
}

// runningAllocs returns the allocs that have a task with a process.
func (m *usageMeter) runningAllocs() []*diskUser {
	users := m.agent.allocs.diskUsers(m.agent.Clock.Now())
	return slices.DeleteFunc(users, func(u *diskUser) bool { return u.runner == nil || len(u.running) == 0 })
}

// sample measures everything. The rates are those since the last call.
func (m *usageMeter) sample(ctx context.Context) *pb.UsageReport {
	allocs := m.runningAllocs()
	meters := readMeters(ctx, allocs)
	now, host := m.agent.Clock.Now(), hostuse.Read(m.agent.DataDir)
	coreMHz := float64(coreShare(m.agent.Info))
	m.mu.Lock()
	disk := m.disk
	m.mu.Unlock()

	report := &pb.UsageReport{Now: &pb.UsageSample{Node: host.UsedSince(m.host, coreMHz)}, Host: host.Size(coreMHz)}
	readings := map[taskRun]time.Duration{}
	jobs := map[string]*pb.JobUse{}
	for i, u := range allocs {
		used := &pb.JobUse{JobId: u.runner.Alloc().Placed.JobId, Use: &pb.Use{DiskMib: disk[u.id]}}
		for j, task := range u.running {
			run, meter := taskRun{alloc: u.id, task: task.Name, since: task.Since.AsTime()}, meters[i][j]
			if meter == nil {
				continue
			}
			readings[run] = meter.Cpu.AsDuration()
			seconds, cores := m.cpuOf(run, readings[run], now)
			used.CpuSeconds += seconds
			used.Use.CpuMhz += cores * coreMHz
			used.Use.MemoryMib += float64(meter.Memory) / mebibyte
		}

		report.Allocs = append(report.Allocs, u.id)
		report.AllocCpuMhz = append(report.AllocCpuMhz, float32(used.Use.CpuMhz))
		report.AllocMemoryMib = append(report.AllocMemoryMib, float32(used.Use.MemoryMib))
		report.AllocDiskMib = append(report.AllocDiskMib, float32(used.Use.DiskMib))
		addJobUse(report.Now, jobs, used, 1)
	}
	m.host, m.taken, m.readings = host, now, readings
	return report
}

// cpuOf returns the CPU time that a task has had since the last sample, and how many cores that comes to.
func (m *usageMeter) cpuOf(run taskRun, total time.Duration, now time.Time) (seconds, cores float64) {
	before, known := m.readings[run]
	from := m.taken
	if !known {
		// The status of a start may come after a sample. Of a task that is much older, some of the time has been counted.
		if m.taken.IsZero() || m.taken.Sub(run.since) > pb.UsageInterval {
			return 0, 0
		}
		from = run.since
	}
	seconds = max(0, total-before).Seconds()
	return seconds, seconds / max(now.Sub(from), firstSample).Seconds()
}

// readMeters returns a reading for each running task of each alloc, or nil if there is none.
func readMeters(ctx context.Context, allocs []*diskUser) [][]*pb.Meter {
	meters := make([][]*pb.Meter, len(allocs))
	var readers sync.WaitGroup
	for first := range min(readersAtOnce, len(allocs)) {
		readers.Go(func() {
			for i := first; i < len(allocs); i += readersAtOnce {
				for _, task := range allocs[i].running {
					meter, _ := allocs[i].runner.Measure(ctx, task.Name) // It may have ended.
					meters[i] = append(meters[i], meter)
				}
			}
		})
	}
	readers.Wait()
	return meters
}

// addJobUse adds a share of a job's use to a sample. jobs holds the sample's entries by id.
func addJobUse(sample *pb.UsageSample, jobs map[string]*pb.JobUse, used *pb.JobUse, share float64) {
	sum := jobs[used.JobId]
	if sum == nil {
		sum = &pb.JobUse{JobId: used.JobId, Use: &pb.Use{}}
		jobs[used.JobId] = sum
		sample.Jobs = append(sample.Jobs, sum)
	}
	sum.CpuSeconds += used.CpuSeconds
	addUse(sum.Use, used.Use, share)
}

func addUse(sum, use *pb.Use, share float64) {
	sum.CpuMhz += share * use.CpuMhz
	sum.MemoryMib += share * use.MemoryMib
	sum.DiskMib += share * use.DiskMib
}

// publish makes a report the latest, and closes the minute before it if that has ended.
func (m *usageMeter) publish(report *pb.UsageReport) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.latest = report
	report.Now.Minute = pb.UsageMinute(m.taken)
	if len(m.minute) > 0 && m.minute[0].Minute != report.Now.Minute {
		m.past = append(m.past, meanOf(m.minute))
		m.past = slices.Delete(m.past, 0, max(0, len(m.past)-pb.UsageMinutes))
		m.minute = nil
	}
	m.minute = append(m.minute, report.Now)
}

func meanOf(samples []*pb.UsageSample) *pb.UsageSample {
	mean := &pb.UsageSample{Minute: samples[0].Minute, Node: &pb.Use{}}
	share := 1 / float64(len(samples))
	jobs := map[string]*pb.JobUse{}
	for _, sample := range samples {
		addUse(mean.Node, sample.Node, share)
		for _, used := range sample.Jobs {
			addJobUse(mean, jobs, used, share)
		}
	}
	return mean
}

// measureDisks counts the files of the allocs that run, again and again until ctx ends. It is apart from run because it can take long.
func (m *usageMeter) measureDisks(ctx context.Context) {
	clock := m.agent.Clock
	for pause := pb.UsageInterval / 2; sleep(ctx, clock, pause); {
		m.starts.Yield()
		began := clock.Now()
		layers := m.agent.drivers.LayerKeepers()
		disk := map[string]float64{}
		for _, u := range m.runningAllocs() {
			used := allocdir.For(m.agent.DataDir, u.id).Usage(ctx, allocdir.Everything).Plus(layerUsage(ctx, u, layers))
			disk[u.id] = float64(used.Bytes) / mebibyte
		}

		m.mu.Lock()
		m.disk = disk
		m.mu.Unlock()
		pause = max(countInterval, countPace*clock.Since(began))
	}
}
