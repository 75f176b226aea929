package dispatcher

import (
	"fmt"
	"strings"
	"sync"
	"time"

	"muster/internal/job/hcl"
	"muster/pb"
)

const (
	simKillTimeout = 2 * time.Second
	simLeaseLength = 8 * time.Second  // the stop_on_client_after of the job "leased"
	cronPeriod     = 10 * time.Second // the time between due times of the job "cron"
)

// A service's task is healthy with any command but these.
const (
	unhealthyCommand = "sick"
	crashingCommand  = "crash"
)

// simJob is a job with one group, "g", of one task, "t". Each of its versions
// takes one choice from each list.
type simJob struct {
	name     string
	kind     string
	jobHCL   []string // settings for the job block
	groupHCL []string // settings for the group block
	memory   []int
	count    []int
	// container is set if the task runs from an image.
	container bool
}

var (
	rescheduleForever = block("reschedule", `delay = "2s"`, `delay_function = "constant"`, `unlimited = true`)
	rescheduleNever   = block("reschedule", `unlimited = false`, `attempts = 0`)
	rescheduleTwice   = block("reschedule",
		`delay = "2s"`, `delay_function = "constant"`, `unlimited = false`, `attempts = 2`, `interval = "24h"`)

	dataVolume = block(`volume "v"`, `source = "data"`)
)

var simJobs = []simJob{
	{
		name: "db", kind: "service", container: true,
		jobHCL:   []string{""},
		groupHCL: []string{rolling() + dataVolume, rolling() + dataVolume, rolling() + dataVolume, rolling()},
		memory:   []int{100, 200},
		count:    []int{1, 2, 3},
	},
	{
		name: "api", kind: "service", container: true,
		jobHCL: []string{""},
		groupHCL: []string{
			rolling(),
			rolling("max_parallel = 2"),
			rolling("auto_revert = true"),
			rolling("canary = 2", "auto_promote = true"),
		},
		memory: []int{50, 100},
		count:  []int{3, 5},
	},
	{
		name: "queue", kind: "batch",
		jobHCL:   []string{block("parameterized", `meta_optional = ["m"]`)},
		groupHCL: []string{rescheduleNever},
		memory:   []int{5000}, // It fits only on the node that joins after the faults.
		count:    []int{1},
	},
	{
		name: "web", kind: "service",
		jobHCL: []string{"", "priority = 70"},
		groupHCL: []string{
			rolling() + lostAfter("1m", `reconcile = "keep_original"`),
			rolling() + lostAfter("1m", `reconcile = "keep_replacement"`),
			rolling("auto_revert = true") + lostAfter("15s", `reconcile = "keep_replacement"`),
			rolling("canary = 1") + lostAfter("1m", `reconcile = "longest_running"`),
		},
		memory: []int{100, 300},
		count:  []int{1, 2, 3},
	},
	{
		name: "filler", kind: "service",
		jobHCL:   []string{"priority = 20"},
		groupHCL: []string{rolling(), rolling() + block("disconnect", "replace = false")},
		memory:   []int{400, 600},
		count:    []int{0, 2, 4},
	},
	{
		name: "singleton", kind: "service", container: true,
		jobHCL:   []string{"", "priority = 30"},
		groupHCL: []string{rolling() + lostAfter("10s", "replace = false"), rolling() + lostAfter("1m", "replace = false")},
		memory:   []int{100, 400},
		count:    []int{1, 2},
	},
	{
		name: "leased", kind: "service",
		jobHCL:   []string{""},
		groupHCL: []string{rolling() + block("disconnect", fmt.Sprintf("stop_on_client_after = %q", simLeaseLength))},
		memory:   []int{200},
		count:    []int{1, 2},
	},
	{
		name: "probe", kind: "system", container: true,
		jobHCL:   []string{"priority = 90"},
		groupHCL: []string{rolling()},
		memory:   []int{50, 100},
		count:    []int{1},
	},
	{
		name: "once", kind: "batch",
		jobHCL:   []string{"", "priority = 80"},
		groupHCL: []string{rescheduleNever + lostAfter("10s", "replace = false")},
		memory:   []int{100, 500},
		count:    []int{1, 3},
	},
	{
		name: "retried", kind: "batch",
		jobHCL:   []string{"priority = 30"},
		groupHCL: []string{rescheduleTwice + lostAfter("10s", "")},
		memory:   []int{100, 500},
		count:    []int{1, 2},
	},
	{
		name: "sweep", kind: "sysbatch",
		jobHCL:   []string{"priority = 90"},
		groupHCL: []string{lostAfter("10s", "")},
		memory:   []int{50},
		count:    []int{1},
	},
	{
		name: "cron", kind: "batch",
		jobHCL:   []string{periodic("skip"), periodic("allow"), periodic("replace")},
		groupHCL: []string{rescheduleNever + lostAfter("10s", "replace = false")},
		memory:   []int{100},
		count:    []int{1},
	},
}

// block returns an HCL block with one setting on each line.
func block(header string, settings ...string) string {
	return header + " {\n" + strings.Join(settings, "\n") + "\n}\n"
}

// rolling returns the blocks of a service that is rescheduled and rolled out
// quickly. settings are added to its update block.
func rolling(settings ...string) string {
	quick := []string{`min_healthy_time = "1s"`, `healthy_deadline = "20s"`, `progress_deadline = "40s"`, `stagger = "1s"`}
	return rescheduleForever + block("update", append(quick, settings...)...)
}

// lostAfter returns a disconnect block, with one more setting.
func lostAfter(duration, setting string) string {
	return block("disconnect", fmt.Sprintf("lost_after = %q", duration), setting)
}

// periodic returns the block of a job that is due every cronPeriod.
func periodic(overlap string) string {
	return block("periodic", `cron = "*/10 * * * * * *"`, fmt.Sprintf("overlap = %q", overlap), `late_limit = "15s"`)
}

const simJobFile = `job %q {
  type = %q
  %s
  group "g" {
    count = %d
    %s
    task "t" {
      driver       = %q
      kill_timeout = %q
      config { %s = %q }
      resources { memory = %d }
    }
  }
}
`

// specCache holds the spec of each job file that any seed has read, by its text, because reading is slow.
var specCache sync.Map

// randomVersion returns a version of a job. Once the faults are over, it is one that works.
func (s *sim) randomVersion(j simJob) *pb.JobSpec {
	command := pick(s, "x", "x", "x", "y", "y", unhealthyCommand, crashingCommand)
	driver, setting := "raw_exec", "command"
	if j.container {
		driver, setting = "docker", "image"
		command = pick(s, command, command, command, command, command, missingCommand)
	}
	if s.faultsOver {
		command = "cured"
	}
	text := fmt.Sprintf(simJobFile, j.name, j.kind, pick(s, j.jobHCL...), pick(s, j.count...), pick(s, j.groupHCL...),
		driver, simKillTimeout, setting, command, pick(s, j.memory...))

	spec, cached := specCache.Load(text)
	if !cached {
		file, err := hcl.Read("job.hcl", []byte(text), hcl.Inputs{})
		s.must(err)
		spec, _ = specCache.LoadOrStore(text, file.Spec)
	}
	return spec.(*pb.JobSpec)
}
